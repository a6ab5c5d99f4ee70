// Tiny random models. Their sizes are odd, so that every tile has a ragged edge, and no weight is
// 0 or 1, so that none can be dropped unnoticed. Pinned digests depend on all of this.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "io/files.h"

namespace zerodrift::test {

inline constexpr std::array kArchitectures = {
    "granitemoe", "grug_moe",  "llama",    "mistral",     "mixtral",       "olmoe",
    "qwen2",      "qwen2_moe", "qwen3",    "qwen3_moe",   "qwen3_5_text",  "qwen3_5_moe_text",
    "qwen3_next", "gpt_oss",   "glm4_moe", "deepseek_v3", "glm4_moe_lite", "gemma3_text"};

inline constexpr int64_t kTinyVocabulary = 37;
inline constexpr int32_t kTinyEos = 2;

// A config.json that turns on all that the architecture has, with a window of 11 where it has one.
// `changes` is a JSON object whose keys replace the config's; null removes a key.
std::string tiny_config(const std::string& architecture, const std::string& changes = "{}");

bool has_balance_loss(const std::string& architecture);

// A folder with that model. It is written once, and shared by all tests: copy it to change it.
Path tiny_model(const std::string& architecture, const std::string& changes = "{}");

}  // namespace zerodrift::test
