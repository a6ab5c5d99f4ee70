#include "learn/router_log.h"

#include <cmath>
#include <numeric>

namespace zerodrift {
namespace {

// A value that is not finite shows in the log-probs, and stops the run there.
int64_t in_units(double value, double unit) {
  // NOLINTNEXTLINE(bugprone-incorrect-roundings): the values are not negative, and ties may go up.
  return std::isfinite(value) ? static_cast<int64_t>(value * unit + 0.5) : 0;
}

}  // namespace

void RouterTotals::merge(const RouterTotals& other) {
  load.resize(std::max(load.size(), other.load.size()));
  for (size_t layer = 0; layer < other.load.size(); ++layer) {
    load[layer].resize(other.load[layer].size());
    for (size_t e = 0; e < load[layer].size(); ++e) load[layer][e] += other.load[layer][e];
  }
  decisions += other.decisions;
  entropy += other.entropy;
  balance_loss += other.balance_loss;
  packs += other.packs;
}

RouterLog::RouterLog(const ModelSpec& spec, const MicroBatch& batch, double balance_weight)
    : batch_(batch), balance_weight_(balance_weight) {
  for (const RowRun& run : batch.pack_rows) choices_[run.pack].resize(spec.experts());
  totals_.packs = std::ssize(batch.pack_rows);
  for (const LayerSpec& layer : spec.layers) {
    totals_.load.emplace_back(layer.moe() != nullptr ? layer.moe()->router.experts : 0);
  }
}

void RouterLog::expect(int64_t layer, const Chunk& chunk, bool recomputing) {
  layer_ = layer;
  chunk_ = &chunk;
  recomputing_ = recomputing;
}

void RouterLog::observe(const Pass& pass, const Var& logits, const Assignment& assignment) {
  if (!recomputing_) count(pass, logits.value, assignment);
  if (pass.tape == nullptr || balance_weight_ == 0) return;
  // By the time the tape runs, every layer's choices have been counted.
  pass.tape->record([this, pass, logits, active = assignment.active, chunk = chunk_] {
    pass.add_gradient(logits.gradient, balance_gradient(pass, logits.value, active, *chunk));
  });
}

void RouterLog::count(const Pass& pass, const Tensor& logits, const Assignment& assignment) {
  const int64_t active = assignment.active;
  for (const RowRun& run : chunk_->runs) {
    const Range rows = run.rows;
    std::vector<int64_t>& choices = choices_[run.pack];
    for (int64_t slot = rows.begin * active; slot < rows.end * active; ++slot) {
      const int32_t expert = assignment.experts[slot];
      ++totals_.load[layer_][expert];
      choices[expert] += batch_.copies[chunk_->range.begin + slot / active];
    }
  }
  std::vector<TokenScore> scores(logits.rows());
  pass.device.score(logits, {.vocabulary = logits.cols()}, std::vector<int32_t>(logits.rows()),
                    scores);
  for (const TokenScore& score : scores)
    totals_.entropy += in_units(score.entropy, RouterTotals::kUnit);
  totals_.decisions += logits.rows();
}

Tensor RouterLog::balance_gradient(const Pass& pass, const Tensor& logits, int64_t active,
                                   const Chunk& chunk) {
  const int64_t experts = logits.cols();
  // A row's part of the loss is the mean of these under its router's softmax.
  std::vector<float> parts(logits.size());
  for (const RowRun& run : chunk.runs) {
    const std::vector<int64_t>& choices = choices_[run.pack];
    const int64_t rows = std::reduce(choices.begin(), choices.end()) / active;
    const auto decisions = static_cast<double>(rows);
    const double scale = static_cast<double>(experts) / (decisions * decisions);
    for (int64_t row = run.rows.begin; row < run.rows.end; ++row) {
      for (int64_t e = 0; e < experts; ++e) {
        const int64_t weight = choices[e] * batch_.copies[chunk.range.begin + row];
        parts[row * experts + e] = static_cast<float>(scale * static_cast<double>(weight));
      }
    }
  }
  const Tensor means = pass.device.empty(logits.rows(), 1);
  Tensor gradient = pass.device.empty_like(logits);
  pass.device.softmax_mean(logits, pass.device.from_host(parts, experts), means, gradient);
  pass.device.add({}, static_cast<float>(balance_weight_), gradient, gradient, Precision::kFloat32);
  for (const float mean : pass.device.to_host(means)) {
    totals_.balance_loss += in_units(mean, RouterTotals::kFineUnit);
  }
  return gradient;
}

}  // namespace zerodrift
