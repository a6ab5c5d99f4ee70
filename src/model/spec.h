// An architecture as data: what its config.json comes to.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "model/adapter.h"
#include "model/quantization.h"
#include "model/rope.h"
#include "model/weight_map.h"
#include "ops/attention.h"
#include "ops/experts.h"

namespace zerodrift {

struct Network;
class Scope;

enum class QkNorm : uint8_t { kNone, kPerHead, kWhole };

struct AttentionSpec {
  HeadShape heads;
  AttentionRule rule;
  // Null in a layer without positions. Layers that share one share its table.
  std::shared_ptr<const RopeSpec> rope;
  QkNorm qk_norm = QkNorm::kNone;
  bool qkv_bias = false;
  bool output_bias = false;
  bool output_gate = false;  // each head of q_proj is twice as wide, and its second half is a gate
  bool sinks = false;
};

// DeepSeek's multi-head latent attention.
struct LatentAttentionSpec {
  int64_t heads = 0;
  int64_t query_rank = 0;  // 0 if the queries are projected in one step
  int64_t kv_rank = 0;
  int64_t plain_dim = 0;  // the part of a query or key that RoPE does not turn
  int64_t value_dim = 0;
  float scale = 1;
  std::shared_ptr<const RopeSpec> rope;
  bool interleaved = false;  // RoPE pairs neighbouring coordinates
  bool bias = false;
};

struct GatedDeltaNetSpec {
  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  int64_t taps = 0;     // of the convolution
  bool packed = false;  // two input projections laid out by key head, and not four
};

struct MlpSpec {
  int64_t width = 0;  // If a family leaves it 0, it is the config's intermediate_size.
  bool bias = false;
  Gate gate;
};

struct MoeSpec {
  RouterRule router;
  int64_t width = 0;
  int64_t shared_width = 0;  // 0 without a shared expert
  bool shared_gate = true;   // a sigmoid of the input scales the shared expert
  bool bias = false;         // on the router and the routed experts
  Gate gate;                 // of the routed experts
};

// Each kind of mixer and of feed-forward is one alternative here.
using MixerSpec = std::variant<AttentionSpec, LatentAttentionSpec, GatedDeltaNetSpec>;
using FeedForwardSpec = std::variant<MlpSpec, MoeSpec>;

struct LayerSpec {
  MixerSpec mixer;
  FeedForwardSpec feed_forward;

  AttentionSpec& attention() { return std::get<AttentionSpec>(mixer); }
  // Null in a layer without positions.
  const RopeSpec* rope() const {
    if (const auto* plain = std::get_if<AttentionSpec>(&mixer)) return plain->rope.get();
    const auto* latent = std::get_if<LatentAttentionSpec>(&mixer);
    return latent != nullptr ? latent->rope.get() : nullptr;
  }
  // Null in a dense layer.
  const MoeSpec* moe() const { return std::get_if<MoeSpec>(&feed_forward); }
};

struct ModelSpec {
  std::string type;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  std::vector<LayerSpec> layers;
  float norm_epsilon = 0;
  bool gains_from_one = false;  // a norm multiplies by 1 + its weight
  bool output_norms = false;    // mixers and feed-forwards have a norm after them too
  bool tied = false;
  bool has_balance_loss = true;
  // The spellings that this family's files come in. A new model is saved in the first.
  std::vector<WeightMap> weight_maps = {{}};
  Quantization quantization;
  PeftTraits peft;

  float embedding_scale = 1;
  float residual_scale = 1;
  float logit_scale = 1;
  float logit_cap = 0;  // if above 0, logits become cap * tanh(logit / cap)

  // As in transformers, looking this token up gives its embedding no gradient.
  int32_t padding_token = -1;
  std::vector<int64_t> eos_tokens;
  double initial_deviation = 0;
  std::vector<std::string> notices;

  Network (*build)(const ModelSpec&, const Scope&) = nullptr;

  // The most routed experts in any layer; 0 in a dense model.
  int64_t experts() const {
    int64_t most = 0;
    for (const LayerSpec& layer : layers) {
      if (layer.moe() != nullptr) most = std::max(most, layer.moe()->router.experts);
    }
    return most;
  }
  // The most that a token uses in any layer.
  int64_t active_experts() const {
    int64_t most = 0;
    for (const LayerSpec& layer : layers) {
      if (layer.moe() != nullptr) most = std::max(most, layer.moe()->router.active);
    }
    return most;
  }
};

}  // namespace zerodrift
