#include "policy/runtime.h"

#include <algorithm>

#include "kernels/mma.h"

namespace zerodrift {

Precision precision_of(const std::string& dtype) {
  if (dtype == "float32") return Precision::kFloat32;
  if (dtype == "bfloat16") return Precision::kBfloat16;
  fail("dtype is '{}', but must be float32 or bfloat16", dtype);
}

Arithmetic arithmetic_of(const std::string& name) {
  for (const Arithmetic arithmetic : kMmaArithmetics) {
    if (name == name_of(arithmetic)) return arithmetic;
  }
  ZD_CHECK(name == name_of(Arithmetic::kPortable));
  return Arithmetic::kPortable;
}

Filter token_filter(const Options& options, const ModelSpec& spec) {
  const int64_t vocabulary =
      std::min(options.valid_vocab_size.value_or(spec.vocabulary), spec.vocabulary);
  if (options.temperature == 0) return {.vocabulary = vocabulary, .top_k = 1};
  if (options.temperature < 1e-20) {
    fail("temperature is {}, which overflows the logits; 0 picks the likeliest token",
         options.temperature);
  }
  return {vocabulary, static_cast<float>(options.temperature), options.top_k, options.top_p,
          static_cast<float>(options.min_p.value_or(0))};
}

void check_prompt(Indices prompt, const ModelSpec& spec, const std::string& what) {
  if (prompt.empty()) fail("{} has no tokens", what);
  for (const int32_t token : prompt) {
    if (token < 0 || token >= spec.vocabulary) {
      fail("{} holds the token {}, but the model's ids run from 0 to {}", what, token,
           spec.vocabulary - 1);
    }
  }
}

}  // namespace zerodrift
