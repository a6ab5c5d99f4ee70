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
};

struct MlpSpec {
  int64_t width = 0;  // If a family leaves it 0, it is the config's intermediate_size.
  bool bias = false;
};

struct MoeSpec {
  RouterRule router;
  int64_t width = 0;
  int64_t shared_width = 0;  // 0 without a shared expert
};

// Each kind of mixer and of feed-forward is one alternative here.
using MixerSpec = std::variant<AttentionSpec>;
using FeedForwardSpec = std::variant<MlpSpec, MoeSpec>;

struct LayerSpec {
  MixerSpec mixer;
  FeedForwardSpec feed_forward;

  AttentionSpec& attention() { return std::get<AttentionSpec>(mixer); }
  // Null in a dense layer.
  const MoeSpec* moe() const { return std::get_if<MoeSpec>(&feed_forward); }
};

struct ModelSpec {
  std::string type;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  std::vector<LayerSpec> layers;
  float norm_epsilon = 0;
  bool tied = false;
  bool has_balance_loss = true;
  // The spellings that this family's files come in. A new model is saved in the first.
  std::vector<WeightMap> weight_maps = {{}};
  Quantization quantization;
  PeftTraits peft;

  float embedding_scale = 1;
  float residual_scale = 1;
  float logit_scale = 1;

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
};

}  // namespace zerodrift
