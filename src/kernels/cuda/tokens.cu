// A block has one row of logits, and each of its teams has every 32nd block of the row's sums.
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/quad.h"
#include "kernels/cuda/team.h"

namespace zerodrift::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kTeams = kThreads / kTeam;
constexpr int kDigitBits = 4;
constexpr int kDigits = 1 << kDigitBits;
constexpr int64_t kLargestVocabulary = int64_t{1} << 21;

struct Shared {
  float blocks[kLargestVocabulary / kRowBlock];  // of the last row sum
  float drawn[kRowBlock];                        // the weights of the block that was drawn
  uint64_t ranks[kTeams];
  int64_t digit_totals[kDigits];
  int64_t tallies[kDigits][kThreads];  // last, since only a filter that selects needs them
};

__device__ int team_id() { return thread_id() / kTeam; }

// One row of logits as a distribution. All threads of the block call each method together, and
// all hold the same state.
class Distribution {
 public:
  __device__ Distribution(const float* logits, const Filter& filter)
      : logits_(logits), filter_(filter), shared_(shared_memory<Shared>()) {
    // Ranks order tempered logits as `>` does, once the NaNs are left out.
    const uint64_t best = highest(
        [&](int64_t j) { return std::isnan(tempered(j)) ? 0 : scalar::rank(tempered(j), j); });
    sums_.maximum = best == 0 ? -math::kInfinity : tempered(scalar::id_of(best)) + 0.0F;
    sums_.weighted = sum([&](int64_t j) {
      const float shifted = tempered(j) - sums_.maximum;
      const float e = math::exp(shifted);
      return e > 0 ? e * shifted : 0.0F;
    });
    sums_.all = sums_.kept = sum([&](int64_t j) { return weight(j); });
    if (filter.truncates() && std::isfinite(sums_.all)) sums_.last_kept = last_kept();
  }

  // Leaves the sums of the kept weights in shared memory. Without truncation they are there.
  __device__ void keep(int64_t always) {
    if (sums_.last_kept != 0) sums_.kept = sum([&](int64_t j) { return kept_weight(j, always); });
  }

  // Only thread 0 gets the token. It is a kept one, so keep(-1) serves its score too.
  __device__ int32_t draw(double uniform) const {
    const scalar::DrawnBlock block =
        scalar::draw_block(filter_.vocabulary, uniform, [&](Range range) {
          return range.size() > kRowBlock ? sums_.kept
                                          : double{shared_.blocks[range.begin / kRowBlock]};
        });
    for (int64_t i = thread_id(); i < block.tokens.size(); i += kThreads) {
      shared_.drawn[i] = kept_weight(block.tokens.begin + i, -1);
    }
    __syncthreads();
    return thread_id() == 0 ? scalar::draw_within(block, shared_.drawn) : 0;
  }

  __device__ TokenScore score(int32_t token) const {
    return scalar::token_score(token, tempered(token), sums_);
  }

 private:
  __device__ float tempered(int64_t j) const { return logits_[j] / filter_.temperature; }
  __device__ float weight(int64_t j) const { return math::exp(tempered(j) - sums_.maximum); }
  __device__ uint64_t rank(int64_t j) const { return scalar::rank(logits_[j], j); }
  __device__ float kept_weight(int64_t j, int64_t always) const {
    return j == always || rank(j) >= sums_.last_kept ? weight(j) : 0.0F;
  }

  template <class Term>
  __device__ double sum(const Term& term) const {
    const int64_t count = ceil_div(filter_.vocabulary, kRowBlock);
    __syncthreads();
    for (int64_t block = team_id(); block < count; block += kTeams) {
      const float value = block_sum(piece(block, kRowBlock, filter_.vocabulary), term);
      if (lane_id() == 0) shared_.blocks[block] = value;
    }
    __syncthreads();
    double total = 0;
    for (int64_t block = 0; block < count; ++block) total += shared_.blocks[block];
    return total;
  }

  // Other barriers part any two calls.
  template <class Key>
  __device__ uint64_t highest(const Key& key) const {
    uint64_t best = 0;
    for (int64_t j = thread_id(); j < filter_.vocabulary; j += kThreads) best = most(best, key(j));
    best = team_fold(best, Larger());
    if (lane_id() == 0) shared_.ranks[team_id()] = best;
    __syncthreads();
    for (const uint64_t other : shared_.ranks) best = most(best, other);
    return best;
  }

  // Totals `measure` by the digit at `shift`, over the ranks from `floor` up that begin with
  // `prefix`. Each thread has tallies of its own, so there are no atomics.
  template <class Measure>
  __device__ void tally(uint64_t floor, uint64_t prefix, int shift, const Measure& measure) const {
    for (auto& tallies : shared_.tallies) tallies[thread_id()] = 0;
    for (int64_t j = thread_id(); j < filter_.vocabulary; j += kThreads) {
      const uint64_t r = rank(j);
      const uint64_t digit = (r ^ prefix) >> shift;
      if (r >= floor && digit < kDigits) shared_.tallies[digit][thread_id()] += measure(j);
    }
    __syncthreads();
    if (team_id() < kDigits) {
      int64_t total = 0;
      for (int i = lane_id(); i < kThreads; i += kTeam) total += shared_.tallies[team_id()][i];
      total = team_sum(total);
      if (lane_id() == 0) shared_.digit_totals[team_id()] = total;
    }
    __syncthreads();
  }

  // The rank at which the measures, counted from the best down to `floor`, first reach
  // wanted(their total). It is found a digit at a time, with no sort.
  template <class Measure, class Wanted>
  __device__ uint64_t select(uint64_t floor, const Measure& measure, const Wanted& wanted) const {
    uint64_t found = 0;
    int64_t left = 0;
    for (int shift = 64 - kDigitBits; shift >= 0; shift -= kDigitBits) {
      int digit = kDigits - 1;
      // A rank ends in the complement of its id, whose high digits are the same for all.
      if (shift >= 32 || (filter_.vocabulary - 1) >> shift != 0) {
        tally(floor, found, shift, measure);
        if (shift == 64 - kDigitBits) {
          for (const int64_t total : shared_.digit_totals) left += total;
          left = wanted(left);
        }
        for (; digit > 0 && shared_.digit_totals[digit] < left; --digit) {
          left -= shared_.digit_totals[digit];
        }
      }
      found |= static_cast<uint64_t>(digit) << shift;
    }
    return found;
  }

  __device__ uint64_t last_kept() const {
    uint64_t last = 0;
    if (filter_.top_k > 0 && filter_.top_k < filter_.vocabulary) {
      last = select(last, [](int64_t) { return 1; }, [&](int64_t) { return filter_.top_k; });
    }
    if (filter_.top_p < 1) {
      last = select(
          last, [&](int64_t j) { return scalar::mass(weight(j)); },
          [&](int64_t total) { return scalar::top_p_mass(filter_, total); });
    }
    if (filter_.min_p == 0) return last;
    return ~highest(
        [&](int64_t j) { return rank(j) >= last && weight(j) >= filter_.min_p ? ~rank(j) : 0; });
  }

  const float* logits_;
  Filter filter_;
  Shared& shared_;
  scalar::SoftmaxSums sums_;
};

// Scores tokens[row], or draws a token with uniforms[row]. The other is null.
__global__ void __launch_bounds__(kThreads)
    score_kernel(const float* logits, int64_t cols, Filter filter, const int32_t* tokens,
                 const double* uniforms, TokenScore* scores) {
  const int64_t row = block_id();
  Distribution distribution(logits + row * cols, filter);
  distribution.keep(tokens != nullptr ? tokens[row] : -1);
  const int32_t token = tokens != nullptr ? tokens[row] : distribution.draw(uniforms[row]);
  if (thread_id() == 0) scores[row] = distribution.score(token);
}

void score_rows(const Tensor& logits, const Filter& filter, const int32_t* tokens,
                const double* uniforms, std::span<TokenScore> scores) {
  if (filter.vocabulary > kLargestVocabulary) {
    fail("the vocabulary has {} tokens, but device 'cuda' takes at most {}", filter.vocabulary,
         kLargestVocabulary);
  }
  const Array<TokenScore> results(logits.rows());
  const size_t bytes = filter.truncates() ? sizeof(Shared) : offsetof(Shared, tallies);
  launch(score_kernel, {logits.rows(), kThreads, bytes}, logits.data(), logits.cols(), filter,
         tokens, uniforms, results.data());
  tokens != nullptr ? results.read(scores) : results.read_later(scores);
}

// A block has a piece of a row, and a thread has several quads of it.
constexpr int64_t kBackwardPiece = 4096;

__global__ void score_backward_kernel(float* logits, int64_t cols, Filter filter,
                                      const TokenScore* scores, const ScoreGradient* gradients) {
  const int64_t pieces = ceil_div(cols, kBackwardPiece);
  const int64_t r = block_id() / pieces;
  const Range part = piece(block_id() % pieces, kBackwardPiece, cols);
  float* row = logits + r * cols;
  const TokenScore score = scores[r];
  const scalar::LogitTerms terms = scalar::logit_terms(filter, score, gradients[r]);
  for (int64_t first = part.begin + 4 * thread_id(); first < part.end; first += 4 * kBlockThreads) {
    Quad quad = load(row + first, cols - first);
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const int64_t j = first + e;
      const bool kept = j == score.token || scalar::rank(quad[e], j) >= score.last_kept;
      const float value =
          scalar::logit_gradient(terms, quad[e] / filter.temperature - score.maximum, kept);
      quad[e] = j >= filter.vocabulary ? 0.0F : j == score.token ? value + terms.target : value;
    }
    store(quad, row + first, cols - first);
  }
}

}  // namespace

void CudaDevice::sample(const Tensor& logits, const Filter& filter,
                        std::span<const double> uniforms, std::span<TokenScore> scores) {
  score_rows(logits, filter, nullptr, Array<double>(uniforms).data(), scores);
}

void CudaDevice::score(const Tensor& logits, const Filter& filter, Indices tokens,
                       std::span<TokenScore> scores) {
  score_rows(logits, filter, Array<int32_t>(tokens).data(), nullptr, scores);
}

void CudaDevice::score_backward(const Tensor& logits, const Filter& filter,
                                std::span<const TokenScore> scores,
                                std::span<const ScoreGradient> gradients) {
  launch(score_backward_kernel,
         {logits.rows() * ceil_div(logits.cols(), kBackwardPiece), kBlockThreads}, logits.data(),
         logits.cols(), filter, Array<TokenScore>(scores).data(),
         Array<ScoreGradient>(gradients).data());
}

}  // namespace zerodrift::gpu
