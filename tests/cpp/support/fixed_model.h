// Models whose outputs a test dictates.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "support/models.h"
#include "support/rig.h"

namespace zerodrift::test {

// Makes every row of the residual stream all ones, so that `matrix` gives `outputs` whatever the
// tokens. The model must be untied, without biases and with a negligible norm epsilon.
inline void fix_outputs(Rig& rig, const std::string& matrix, const std::vector<float>& outputs) {
  rig.edit([&](WeightEditor& editor) {
    for (const std::string& name : editor.names()) {
      const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
      if (has("embed_tokens") || has("norm")) std::ranges::fill(editor.tensor(name), 1);
      if (has("o_proj") || has("down_proj") || name == matrix) {
        std::ranges::fill(editor.tensor(name), 0);
      }
    }
    for (size_t row = 0; row < outputs.size(); ++row) {
      editor.tensor(matrix)[row * editor.shape(matrix)[1]] = outputs[row];
    }
  });
}

// A dense model with these logits at every position, and no EOS.
class FixedRig : public Rig {
 public:
  explicit FixedRig(const std::vector<float>& logits)
      : Rig(tiny_model(
            "mistral",
            fmt::format(R"({{"vocab_size": {}, "rms_norm_eps": 1e-30, "eos_token_id": null}})",
                        logits.size()))) {
    set_logits(logits);
  }

  void set_logits(const std::vector<float>& logits) {
    fix_outputs(*this, "lm_head.weight", logits);
  }

  // The loss's derivative with respect to a logit, summed over positions.
  float logit_gradient(const Learned& learned, int64_t token) const {
    return learned.gradients[model.head()][token * model.spec().hidden];
  }
};

}  // namespace zerodrift::test
