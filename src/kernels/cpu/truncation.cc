#include "kernels/cpu/truncation.h"

#include <algorithm>
#include <functional>

#include "kernels/scalar.h"

namespace zerodrift {
namespace {

using Ranks = std::vector<uint64_t>;

// Moves the `count` best to the front, the worst of them last, and drops the rest.
void keep_best(Ranks& ranks, int64_t count) {
  std::nth_element(ranks.begin(), ranks.begin() + count - 1, ranks.end(), std::greater());
  ranks.resize(count);
}

void collect_top_k(const Filter& filter, const float* logits, Ranks& ranks) {
  float bar = -math::kInfinity;
  for (int64_t j = 0; j < filter.vocabulary; ++j) {
    if (logits[j] < bar) continue;
    ranks.push_back(scalar::rank(logits[j], j));
    if (std::ssize(ranks) == 2 * filter.top_k + 64) {
      keep_best(ranks, filter.top_k);
      bar = logits[scalar::id_of(ranks.back())];
    }
  }
  keep_best(ranks, filter.top_k);
}

// Keeps the fewest best that hold `wanted`, by bisection.
void keep_mass(Ranks& ranks, const float* weights, int64_t wanted) {
  auto low = ranks.begin();
  auto high = ranks.end();
  while (high - low > 1) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high, std::greater());
    int64_t held = 0;
    for (auto it = low; it != middle; ++it) held += scalar::mass(weights[scalar::id_of(*it)]);
    if (held >= wanted) {
      high = middle;
    } else {
      wanted -= held;
      low = middle;
    }
  }
  ranks.erase(high, ranks.end());
}

}  // namespace

uint64_t find_last_kept(const Filter& filter, const float* logits, const float* weights,
                        Ranks& ranks) {
  ranks.clear();
  int64_t total = 0;
  if (filter.top_k > 0 && filter.top_k < filter.vocabulary) {
    collect_top_k(filter, logits, ranks);
    for (const uint64_t rank : ranks) total += scalar::mass(weights[scalar::id_of(rank)]);
  } else {
    for (int64_t j = 0; j < filter.vocabulary; ++j) total += scalar::mass(weights[j]);
    // Tokens lighter than this hold less between them than top-p drops, so none is kept.
    const int64_t lightest = (total - scalar::top_p_mass(filter, total)) / filter.vocabulary / 2;
    for (int64_t j = 0; j < filter.vocabulary; ++j) {
      const bool possible =
          filter.top_p < 1 ? scalar::mass(weights[j]) >= lightest : weights[j] >= filter.min_p;
      if (possible) ranks.push_back(scalar::rank(logits[j], j));
    }
  }
  if (filter.top_p < 1) keep_mass(ranks, weights, scalar::top_p_mass(filter, total));
  uint64_t last = ~uint64_t{0};
  for (const uint64_t rank : ranks) {
    if (weights[scalar::id_of(rank)] >= filter.min_p) last = std::min(last, rank);
  }
  return last;
}

}  // namespace zerodrift
