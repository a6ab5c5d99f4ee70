#include "learn/gate.h"

#include <bit>
#include <cmath>

namespace zerodrift {

Drift check_logprobs(std::span<const Group> sampled, std::span<const GroupScores> scored,
                     int64_t version) {
  Statistic max(Fold::kMax);
  Statistic mean(Fold::kMean);
  for (size_t g = 0; g < sampled.size(); ++g) {
    for (size_t c = 0; c < sampled[g].completions.size(); ++c) {
      const Completion& completion = sampled[g].completions[c];
      for (size_t t = 0; t < completion.tokens.size(); ++t) {
        const float sampler = completion.logprobs[t];
        const float learner = scored[g][c][t].logprob;
        if (std::bit_cast<uint32_t>(sampler) != std::bit_cast<uint32_t>(learner)) {
          fail<DriftError>(
              "sampler and learner disagree under version {}: group {} (row {}), completion {}, "
              "position {} (token {}) has log-prob {} from the sampler and {} from the learner; "
              "nothing was committed",
              version, g, sampled[g].row, c, t, completion.tokens[t], sampler, learner);
        }
        max.add(std::abs(double{sampler} - learner));
        mean.add(std::abs(double{sampler} - learner));
      }
    }
  }
  return {max.value(), mean.value()};
}

void check_ratios(const Lesson& lesson, const Options& options) {
  if (lesson.trained_tokens == 0) return;
  const double least = lesson.metrics.at("ratio/min");
  const double most = lesson.metrics.at("ratio/max");
  // In cispo, epsilon_high is the cap itself, and may be below 1.
  const double clipped =
      options.loss_type == "cispo" ? 0 : lesson.metrics.at("clip_ratio/region_mean");
  if (least != 1 || most != 1 || clipped != 0) {
    fail<DriftError>(
        "an on-policy update has ratios from {} to {} and clips {} of its tokens; nothing was "
        "committed",
        least, most, clipped);
  }
}

}  // namespace zerodrift
