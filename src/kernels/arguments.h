// The arguments of the kernels in device.h. Tensors live on the device; spans and vectors are
// small host-side descriptions.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/contract.h"
#include "tensor/tensor.h"

namespace zerodrift {

using Indices = std::span<const int32_t>;

// --- Matrices ---

struct Packing {
  Tensor source;  // [outputs, inputs]
  Packed target;
};

// y = x W^T + bias, or backwards x = y W.
struct Product {
  Tensor x;  // [rows, inputs]
  const Packed* weight = nullptr;
  Tensor y;     // [rows, outputs]
  Tensor bias;  // [1, outputs], or absent
};

// One chain of a weight gradient: c = sum over `rows`, last row first, of dy[row]^T x[row].
// A pack's chains add up to its partial, which is then added to the total.
struct Chain {
  Range rows;
  bool resumes = false;      // c starts from `chain` instead of +0
  bool suspends = false;     // the rest of its rows come later: chain = c, and that is all
  bool follows = false;      // an earlier chain began the partial: p = partial + c, else p = c
  bool closes_pack = false;  // total += p, else partial = p
};

struct WeightGradient {
  Tensor dy;  // [rows, outputs], or absent for a column of ones: the column sums of x
  Tensor x;   // [rows, inputs]
  std::vector<Chain> chains;
  // All [outputs, inputs]. The last two carry a pack from call to call, and are absent if no
  // chain needs that.
  Tensor total;
  Tensor partial;
  Tensor chain;
};

// List i is sources[offsets[i] : offsets[i + 1]], and belongs to row targets[i]. Targets differ.
struct RowLists {
  std::vector<int32_t> targets;
  std::vector<int32_t> offsets;
  std::vector<int32_t> sources;
};

// --- Row by row ---

struct Norm {
  Tensor x;
  Tensor gain;  // [1, x.cols], or absent
  float epsilon = 0;
};

enum class Activation : uint8_t { kSilu, kSigmoid };

// (scale * activation(g)) * x. Each column of g gates x.cols / g.cols neighbouring columns of x.
struct GatedActivation {
  Activation activation = Activation::kSilu;
  float scale = 1;
  Tensor g;
  Tensor x;  // absent means ones
};

// Turns coordinates (c, c + pairs) of each head, for c < pairs. The rest pass through.
struct Rotation {
  Tensor table;  // [positions, 2 * pairs]: the cosines, then the sines
  Indices positions;
  int64_t head_dim = 0;
  bool inverse = false;
};

// Removes from each head of y its component along the token's own value vector.
struct ValueComponent {
  static constexpr float kEpsilon = 1e-6F;
  Tensor y;  // [rows, heads * head_dim]
  Tensor v;  // [rows, kv_heads * head_dim]
  int64_t head_dim = 0;
};

// --- Attention ---

struct HeadShape {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;

  constexpr int64_t group() const { return heads / kv_heads; }
  constexpr int64_t page_elements() const { return 2 * kv_heads * head_dim * kPageSize; }
};

// One layer's keys and values, a page to a row, in FP32 or BF16.
struct KvCache {
  Tensor pages;
  HeadShape shape;

  // [kPageSize, head_dim]. Values come first, so a whole vector read at their end stays inside.
  template <class T = float>
  T* values(int64_t page, int64_t kv_head) const {
    return pages.row<T>(page) + 2 * kv_head * shape.head_dim * kPageSize;
  }
  // [head_dim, kPageSize]
  template <class T = float>
  T* keys(int64_t page, int64_t kv_head) const {
    return values<T>(page, kv_head) + shape.head_dim * kPageSize;
  }
};

struct KvSlot {
  int32_t row = 0;
  int32_t page = 0;
  int32_t offset = 0;
};

// Up to kQueryTile consecutive positions of one sequence.
struct QueryTile {
  Range rows;
  int64_t position = 0;            // of the first row
  const int32_t* pages = nullptr;  // entry i holds positions from i * kPageSize
};

// Keys within one page that share their gradient's history.
struct KeySpan {
  Range positions;
  int64_t row = 0;  // of the first key's gradient
  Range tiles;      // those that may see these keys
};

struct Attention {
  Tensor q;  // [rows, heads * head_dim]
  KvCache cache;
  std::span<const QueryTile> tiles;
  float scale = 1;
  int64_t window = 0;  // keys that a query sees, its own included; 0 for all
  Tensor y;            // like q
  Tensor softmax;      // [rows, 2 * heads]: each head's maximum score and 1 / its sum

  Range visible(int64_t position) const {
    return {window > 0 && position >= window ? position - window + 1 : 0, position + 1};
  }
};

struct AttentionGradients {
  Tensor dy;
  std::span<const KeySpan> spans;
  Tensor dq;
  Tensor dk;  // [keys, kv_heads * head_dim]; added to, last tile first
  Tensor dv;
};

// --- Experts ---

enum class RouterScores : uint8_t {
  kSoftmax,            // the chosen experts' shares of a softmax over all
  kSoftmaxOfChosen,    // a softmax over the chosen
  kNormalisedSigmoid,  // mass * s / (sum of s + 1e-9), with s the chosen logits' sigmoids
};

struct Routing {
  RouterScores scores = RouterScores::kSoftmax;
  float mass = 1;
  Tensor logits;               // [tokens, experts]
  Tensor bias;                 // [1, experts] or absent; it steers the choice, not the weights
  std::span<int32_t> experts;  // [tokens, K], best first
  Tensor weights;              // [tokens, K]
};

// out[t] = sum over k < terms, in order, of weights[t, k] * source[rows[t * terms + k]].
struct Combination {
  Tensor source;
  Indices rows;
  int64_t terms = 1;
  Tensor weights;  // absent means ones
};

// --- Tokens ---

// Turns a row of logits into the distribution that is sampled, in the order of the fields.
struct Filter {
  int64_t vocabulary = 0;  // columns from here on are never sampled
  float temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  float min_p = 0;

  bool operator==(const Filter&) const = default;

  constexpr bool truncates() const {
    return (top_k > 0 && top_k < vocabulary) || top_p < 1 || min_p > 0;
  }
};

struct TokenScore {
  int32_t token = 0;
  float logprob = 0;       // under the truncated distribution, which always keeps `token`
  float full_logprob = 0;  // before top-k, top-p and min-p
  float entropy = 0;       // likewise
  // For the backward pass:
  float maximum = 0;
  float log_sum = 0;
  float inverse_sum = 0;
  float inverse_kept_sum = 0;
  uint64_t last_kept = 0;  // the rank() of the least likely token kept

  bool operator==(const TokenScore&) const = default;
};

// The loss's derivatives with respect to a TokenScore.
struct ScoreGradient {
  float logprob = 0;
  float full_logprob = 0;
  float entropy = 0;
};

// --- Optimizer ---

struct AdamTensors {
  Tensor weight;
  Tensor gradient;
  Tensor first_moment;
  Tensor second_moment;
  float decay = 0;  // learning rate * weight decay
};

struct AdamStep {
  float gradient_scale = 1;
  float first_rate = 0;   // 1 - beta1
  float second_keep = 0;  // beta2
  float second_rate = 0;  // 1 - beta2
  float step_size = 0;    // learning rate / (1 - beta1^t)
  float root_scale = 1;   // 1 / sqrt(1 - beta2^t)
  float epsilon = 0;
};

}  // namespace zerodrift
