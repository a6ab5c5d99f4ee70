#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "model/config_reader.h"

namespace zerodrift {

// Rotary position embedding: pair c turns by position * frequencies[c].
struct RopeSpec {
  std::vector<float> frequencies;
  double magnitude = 1;  // multiplies both cosine and sine

  // The rows of Rotation::table. Angles are rounded to FP32, as they were when models were trained.
  std::vector<float> table(int64_t positions) const;
};

// The part of the config that describes a model's one RoPE.
ConfigReader rope_section(const ConfigReader& config);

// The RoPE of a model that has one. Only a family that gives a `default_share` may leave part of
// the `head_dim` coordinates unturned, by partial_rotary_factor.
RopeSpec read_rope(const ConfigReader& config, int64_t head_dim, double default_theta,
                   std::optional<double> default_share = {});

// The RoPE that `rope`, a part of `config`, describes for `rotated` coordinates. Covers the
// default, linear, llama3 and yarn types.
RopeSpec read_rope_section(const ConfigReader& config, const ConfigReader& rope, int64_t rotated,
                           double default_theta);

// What DeepSeek's attention multiplies its scale by under a stretched RoPE.
double read_score_growth(const ConfigReader& config);

}  // namespace zerodrift
