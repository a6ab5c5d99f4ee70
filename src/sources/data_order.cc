#include "sources/data_order.h"

#include <utility>

#include "base/integers.h"
#include "base/random.h"
#include "learn/losses/supervised.h"

namespace zerodrift {

DataOrder::DataOrder(std::vector<int64_t> rows, const Options& options)
    : rows_(std::move(rows)),
      seed_(options.seed),
      shuffle_(options.shuffle_dataset),
      batch_size_(options.prompts_per_step * options.rollout_slices),
      batches_per_epoch_(is_supervised(options) ? ceil_div(size(), batch_size_)
                                                : size() / batch_size_) {}

std::vector<int64_t> DataOrder::batch(int64_t index, int64_t attempt) {
  constexpr int64_t kStreamsPerAttempt = int64_t{1} << 48;
  if (!shuffle_) index += attempt;
  const int64_t stream = index / batches_per_epoch_ + attempt * kStreamsPerAttempt;
  if (shuffle_ && stream != shuffled_stream_) {
    shuffled_ = Random(seed_, Purpose::kDataOrder).permutation(size(), stream);
    shuffled_stream_ = stream;
  }
  const Range places = piece(index % batches_per_epoch_, batch_size_, size());
  std::vector<int64_t> rows;
  for (int64_t place = places.begin; place < places.end; ++place) {
    rows.push_back(rows_[shuffle_ ? shuffled_[place] : place]);
  }
  return rows;
}

}  // namespace zerodrift
