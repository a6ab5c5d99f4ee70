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

// What a matmul rounds its operands to.
constexpr Precision operand_precision(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::kPortable ? Precision::kFloat32 : Precision::kBfloat16;
}

// Between two tensors of one type and size.
struct Copy {
  Tensor from;
  Tensor to;
};

// --- Matrices ---

// Rows of a plain matrix. A piece of one begins at a multiple of kRowStep, and ends at another or
// with the matrix.
struct Packing {
  static constexpr int64_t kRowStep = 64;

  Tensor source;  // [rows, inputs]
  Packed target;
  int64_t first_row = 0;
};

// y = x W^T + bias, or backwards x = y W.
struct Product {
  Tensor x;  // [rows, inputs]
  const Packed* weight = nullptr;
  Tensor y;     // [rows, outputs]
  Tensor bias;  // [1, outputs], or absent
  // The rounded product is added to y, and the sum rounded. Forward only, and y must not overlap x.
  // See Device::adds_products().
  bool adds = false;
};

// A Product for each expert, on its own rows of x and y.
struct GroupedProduct {
  Tensor x;
  std::vector<const Packed*> weights;
  Tensor y;
  std::vector<Tensor> biases;  // empty if there are none
  bool adds = false;
};

// One chain of a weight gradient: c = sum over `rows`, last row first, of dy[row]^T x[row].
// A pack's chains add up to its partial, which is then added to the total.
struct Chain {
  Range rows;
  bool resumes = false;      // c starts from `chain` instead of +0
  bool suspends = false;     // the rest of its rows come later: chain = c, and that is all
  bool follows = false;      // an earlier chain began the partial: p = partial + c, else p = c
  bool closes_pack = false;  // total += p, else partial = p
  int32_t waiting = 0;       // so many of the last rows of waiting_dy and waiting_x come first

  constexpr int64_t terms() const { return waiting + rows.size(); }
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
  // On tensor cores, the rows that an earlier call had after its last whole instruction. Both have
  // kMmaDepth rows, or are absent.
  Tensor waiting_dy;
  Tensor waiting_x;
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
  bool gain_from_one = false;  // the factor is 1 + gain
  float fixed_gain = 1;        // the factor where `gain` is absent
};

enum class Activation : uint8_t {
  kSilu,
  kSigmoid,
  kGelu,  // in its tanh form
  kTanh,  // tanh(sharpness * g)
  // m * sigmoid(sharpness * m), with m = min(g, limit). It gates 1 + x clamped to +-limit, one
  // column to a column.
  kClampedSilu,
};

// scale * activation(g)
struct Gate {
  Activation activation = Activation::kSilu;
  float scale = 1;
  float sharpness = 1;
  float limit = 0;
};

// gate(g) * x. Each column of g gates x.cols / g.cols neighbouring columns of x.
struct GatedActivation {
  Gate gate;
  Tensor g;
  Tensor x;  // absent means ones
};

// `width` neighbouring columns of every row.
struct ColumnCopy {
  Tensor from;
  int64_t from_column = 0;
  Tensor to;
  int64_t to_column = 0;
  int64_t width = 0;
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

// One more term in each head's softmax, which has no value. `y` and `softmax` are an Attention's.
struct Sinks {
  Tensor logits;  // [1, heads]
  Tensor y;
  Tensor softmax;
};

// --- Recurrences ---

// One or more consecutive rows of a sequence, and the state that they carry forward. The scans of
// one call are independent of each other.
struct Scan {
  Range rows;
  Tensor before;
  Tensor after;     // absent if it is not wanted; it may be `before`
  Tensor gradient;  // going back, it comes in as that of `after` and leaves as that of `before`
};

// Causal and depthwise: y[t] = sum over j of weight[j] * x[t - (taps - 1) + j]. A state is the
// last taps - 1 rows of x.
struct Convolution {
  static constexpr int64_t kMostTaps = 16;

  Tensor x;
  Tensor weight;  // [taps, x.cols]
  std::span<const Scan> scans;

  int64_t history() const { return weight.rows() - 1; }
  // Counted from the first row of the state.
  const float* input(const Scan& scan, int64_t row) const {
    return row < history() ? scan.before.data() + row * x.cols()
                           : x.row(scan.rows.begin + row - history());
  }
};

// exp(-exp(log_rate) * softplus(x + bias)): the share of a state that outlasts a row.
struct Decay {
  Tensor x;         // [rows, heads]
  Tensor log_rate;  // [1, heads], like the next
  Tensor bias;
};

// The gated delta rule. Each head has a state S of [key_dim, value_dim], and each row does
//   error = v - decay * S^T k;   S = decay * S + k (beta * error)^T;   y = S^T q.
struct DeltaRule {
  static constexpr int64_t kWidestHead = kChainLength;
  // The backward pass keeps a state for every so many rows. That changes no bit.
  static constexpr int64_t kInterval = kQueryTile;

  Tensor q;  // [rows, heads * key_dim], like k
  Tensor k;
  Tensor v;     // [rows, heads * value_dim]
  Tensor beta;  // [rows, heads], like decay
  Tensor decay;
  std::span<const Scan> scans;

  int64_t heads() const { return beta.cols(); }
  int64_t key_dim() const { return k.cols() / heads(); }
  int64_t value_dim() const { return v.cols() / heads(); }
  // Where the state is kept that `row` starts from, a whole number of intervals into its scan.
  static constexpr int64_t kept_index(int64_t row) { return row / kInterval - 1; }
};

struct DeltaRuleGradients {
  Tensor dy;
  Tensor dq;
  Tensor dk;
  Tensor dv;
  Tensor dbeta;
  Tensor ddecay;
  // Working memory, which holds nothing of use afterwards:
  Tensor kept;         // [rows / kInterval, a state's size]
  Tensor errors;       // like v
  Tensor decay_terms;  // like k
};

// --- Experts ---

enum class RouterScores : uint8_t {
  kSoftmax,            // the chosen experts' shares of a softmax over all
  kSoftmaxOfChosen,    // a softmax over the chosen
  kNormalisedSigmoid,  // mass * s / (sum of s + epsilon), with s the chosen logits' sigmoids
  kSigmoid,            // mass * s
};

struct Routing {
  RouterScores scores = RouterScores::kSoftmax;
  float mass = 1;
  Tensor logits;               // [tokens, experts]
  Tensor bias;                 // [1, experts] or absent; it steers the choice, not the weights
  std::span<int32_t> experts;  // [tokens, K], best first
  Tensor weights;              // [tokens, K]
  Tensor ranking;              // like logits, or absent; it makes the choice in their place
  double epsilon = 1e-9;

  const Tensor& ranks_by() const { return ranking ? ranking : logits; }
};

constexpr bool is_sigmoid(RouterScores scores) {
  return scores == RouterScores::kNormalisedSigmoid || scores == RouterScores::kSigmoid;
}

// Neighbouring experts form a group, which ranks by the sum of its two best experts.
struct ExpertGroups {
  static constexpr int64_t kMost = 64;
  int64_t count = 1;
  int64_t kept = 1;
};

// A slot is one of a token's K choices. These are the slots in a stable sort by expert, as kInt32
// columns that stay on the device.
struct SortedSlots {
  Tensor sorted_row;  // by slot
  Tensor token;       // by sorted row
  Tensor offsets;     // expert e has the sorted rows from offsets[e] to offsets[e + 1]
};

// out[t] = sum over k < terms, in order, of weights[t, k] * source[rows[t * terms + k]].
struct Combination {
  Tensor source;
  Indices rows;
  int64_t terms = 1;
  Tensor weights;               // absent means ones
  bool rows_on_device = false;  // `rows` lies in a tensor; only combine() takes that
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
