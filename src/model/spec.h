// An architecture as data: what its config.json comes to.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/rope.h"
#include "ops/attention.h"
#include "ops/experts.h"

namespace zerodrift {

struct Network;
class Scope;

struct LayerSpec {
  AttentionRule attention;
  bool sparse = false;
  bool rotary = true;
};

enum class QkNorm : uint8_t { kNone, kPerHead, kWhole };

struct MoeSpec {
  RouterRule router;
  int64_t width = 0;
  int64_t shared_width = 0;  // 0 without a shared expert
  bool has_balance_loss = true;
};

// One way in which files name a layer's router and routed experts, after "model.layers.N.".
struct ExpertNames {
  enum class Form : uint8_t {
    kSeparate,  // a tensor per expert, with {} for its number
    kStacked,   // [experts, outputs, inputs]
    kFused,     // stacked, and each expert's up rows follow its gate rows in `gate`
  };
  Form form;
  std::string router;
  std::string gate;
  std::string up;
  std::string down;
};

struct ModelSpec {
  std::string type;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  HeadShape heads;
  std::vector<LayerSpec> layers;
  RopeSpec rope;
  float norm_epsilon = 0;
  QkNorm qk_norm = QkNorm::kNone;
  bool tied = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  int64_t mlp_width = 0;
  MoeSpec moe;
  std::vector<ExpertNames> expert_names;  // the first is what a new model is saved as

  float embedding_scale = 1;
  float residual_scale = 1;
  float logit_scale = 1;

  // As in transformers, looking this token up gives its embedding no gradient.
  int32_t padding_token = -1;
  std::vector<int64_t> eos_tokens;
  double initial_deviation = 0;
  std::vector<std::string> notices;

  Network (*build)(const ModelSpec&, const Scope&) = nullptr;
};

}  // namespace zerodrift
