#pragma once

#include <cstdint>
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

// `rotated` coordinates of each head turn. Covers the default, linear, llama3 and yarn types.
RopeSpec read_rope(const ConfigReader& config, int64_t rotated, double default_theta);

}  // namespace zerodrift
