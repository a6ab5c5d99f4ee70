#pragma once

#include <cstdint>
#include <vector>

#include "zerodrift/options.h"

namespace zerodrift {

// Which rows make up each batch. That depends on the batch's number alone, so a run has no data
// position to remember.
class DataOrder {
 public:
  // An epoch's incomplete last batch is kept in supervised training, and dropped in GRPO, as in
  // TRL.
  DataOrder(std::vector<int64_t> rows, const Options& options);

  int64_t size() const { return std::ssize(rows_); }
  int64_t batch_size() const { return batch_size_; }
  int64_t batches_per_epoch() const { return batches_per_epoch_; }

  // Dynamic sampling's later tries come from shuffles of their own, or without shuffling from the
  // batches that follow. So every batch's first try is the same as without it.
  std::vector<int64_t> batch(int64_t index, int64_t attempt = 0);

 private:
  std::vector<int64_t> rows_;
  int64_t seed_;
  bool shuffle_;
  int64_t batch_size_;
  int64_t batches_per_epoch_;
  int64_t shuffled_stream_ = -1;
  std::vector<int64_t> shuffled_;
};

}  // namespace zerodrift
