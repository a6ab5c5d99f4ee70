#include "kernels/cpu/blocks.h"

#include <algorithm>
#include <functional>

namespace zerodrift {
namespace {

// In multiply-adds. Fetching a weight from memory costs about as much as using it for this many
// rows.
constexpr int64_t kFetchRows = 16;
constexpr int64_t kLeastSharedWork = int64_t{1} << 19;
constexpr int64_t kTaskWork = int64_t{1} << 25;
// Few rows gain nothing from wide blocks, so their tasks can be small enough to even out the
// threads.
constexpr int64_t kThinTaskWork = int64_t{1} << 20;
constexpr int64_t kMostTasksPerThread = 8;

}  // namespace

BlockPlan::BlockPlan(std::span<const ProductSize> products, const BlockRule& rule) {
  struct Strip {
    size_t product;
    Range rows;
    int64_t steps;
    int64_t step_work;
  };
  std::vector<Strip> strips;
  int64_t total = 0;
  for (size_t index = 0; index < products.size(); ++index) {
    const auto [rows, cols, depth, left] = products[index];
    if (rows == 0) continue;
    const int64_t height = round_up(ceil_div(rows, ceil_div(rows, rule.max_rows)), rule.row_step);
    for (int64_t i = 0; i * height < rows; ++i) {
      const Range range = piece(i, height, rows);
      strips.push_back({index, range, ceil_div(cols, rule.col_step),
                        (range.size() + kFetchRows) * rule.col_step * (depth + 1)});
      total += strips.back().steps * strips.back().step_work;
    }
  }

  // Strips that read the same rows become neighbours, on the thread that the row-wise kernels give
  // those rows to.
  std::ranges::stable_sort(strips, std::less(), [&](const Strip& strip) {
    const ProductSize& p = products[strip.product];
    return p.left != nullptr ? p.left + strip.rows.begin * p.depth : nullptr;
  });

  const bool thin =
      std::ranges::all_of(products, [](const ProductSize& p) { return p.rows <= kThinRows; });
  const int64_t per_thread = std::clamp<int64_t>(
      total / (thin ? kThinTaskWork : kTaskWork) / rule.threads, 1, kMostTasksPerThread);
  const int64_t tasks =
      total < kLeastSharedWork || rule.threads == 1 ? 1 : per_thread * rule.threads;
  const int64_t share = ceil_div(total, tasks);
  int64_t room = share;
  for (const Strip& strip : strips) {
    for (int64_t step = 0; step < strip.steps;) {
      const int64_t fitting = (room + strip.step_work / 2) / strip.step_work;
      const int64_t taken = std::clamp<int64_t>(fitting, 1, strip.steps - step);
      add(strip.product, strip.rows, {step, step + taken}, rule.col_step,
          products[strip.product].cols);
      step += taken;
      room -= taken * strip.step_work;
      if (2 * room < strip.step_work) {
        starts_.push_back(blocks_.size());
        room += share;
      }
    }
  }
  if (starts_.back() != blocks_.size()) starts_.push_back(blocks_.size());
}

void BlockPlan::add(size_t product, Range rows, Range steps, int64_t col_step, int64_t cols) {
  const int64_t count = ceil_div(steps.size() * col_step, kBlockColumns);
  for (int64_t i = 0; i < count; ++i) {
    const auto edge = [&](int64_t at) {
      return std::min(cols, (steps.begin + steps.size() * at / count) * col_step);
    };
    blocks_.push_back({product, rows, {edge(i), edge(i + 1)}});
  }
}

}  // namespace zerodrift
