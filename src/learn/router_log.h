#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "learn/micro_batch.h"

namespace zerodrift {

// What the routers did. All sums are of integers, so they have no order.
struct RouterTotals {
  static constexpr double kUnit = 0x1p28;
  static constexpr double kFineUnit = 0x1p42;

  std::vector<std::vector<int64_t>> load;  // tokens by layer, then expert; empty for a dense layer
  int64_t decisions = 0;                   // tokens times sparse layers
  int64_t entropy = 0;                     // times kUnit
  int64_t balance_loss = 0;                // summed over packs, times kFineUnit
  int64_t packs = 0;

  void merge(const RouterTotals& other);
};

// Watches the routers of one micro-batch, and adds the balance loss's gradient. That loss is
// E * sum over e of (share of choices that went to e) * (mean probability of e), pooled over a
// pack's sequences and the sparse layers.
class RouterLog : public RouterObserver {
 public:
  // `balance_weight` multiplies each pack's balance loss.
  RouterLog(const ModelSpec& spec, const MicroBatch& batch, double balance_weight);

  // Says where the next observation is made. Recomputed layers are not counted again.
  void expect(int64_t layer, const Chunk& chunk, bool recomputing);
  void observe(const Pass& pass, const Var& logits, const Assignment& assignment) override;

  const RouterTotals& totals() const { return totals_; }

 private:
  void count(const Pass& pass, const Tensor& logits, const Assignment& assignment);
  Tensor balance_gradient(const Pass& pass, const Tensor& logits, int64_t active,
                          const Chunk& chunk);

  const MicroBatch& batch_;
  double balance_weight_;
  // By pack, then expert. A prompt counts once for each of its sequences.
  std::map<int32_t, std::vector<int64_t>> choices_;
  RouterTotals totals_;
  int64_t layer_ = 0;
  const Chunk* chunk_ = nullptr;
  bool recomputing_ = false;
};

}  // namespace zerodrift
