#include "model/rope.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "base/scalar_math.h"

namespace zerodrift {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Given a pair's index and frequency, the share of it that is slowed by the scaling factor.
using Blend = std::function<double(int64_t, double)>;

// Long wavelengths are slowed, short ones kept, and those between are mixed.
Blend llama3_blend(const ConfigReader& rope, double context) {
  const double low = rope.positive("low_freq_factor");
  const double high = rope.positive("high_freq_factor");
  if (high <= low) rope.refuse("high_freq_factor must be above low_freq_factor");
  return [=](int64_t, double frequency) {
    return 1 - std::clamp((context * frequency / kTurn - low) / (high - low), 0.0, 1.0);
  };
}

// Likewise, but linear in the pair's index.
Blend yarn_blend(const ConfigReader& rope, double context, double theta, double rotated) {
  const auto pair_with_turns = [&](const char* key, double usual) {
    const double given = rope.number(key, 0);
    return rotated * math::log(context / (kTurn * (given > 0 ? given : usual))) /
           (2 * math::log(theta));
  };
  double low = pair_with_turns("beta_fast", 32);
  double high = pair_with_turns("beta_slow", 1);
  if (rope.flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, rotated - 1);
  if (low == high) high += 0.001;
  return [=](int64_t pair, double) {
    return std::clamp((static_cast<double>(pair) - low) / (high - low), 0.0, 1.0);
  };
}

std::string rope_type(const ConfigReader& rope) {
  return rope.text("rope_type", rope.text("type", "default"));
}

double yarn_growth(double factor, double scale) {
  return factor <= 1 ? 1.0 : 0.1 * scale * math::log(factor) + 1;
}

double yarn_magnitude(const ConfigReader& rope, double factor) {
  const auto grown = [&](double scale) { return yarn_growth(factor, scale); };
  const double scale = rope.number("mscale", 0);
  const double scale_all = rope.number("mscale_all_dim", 0);
  return rope.positive("attention_factor",
                       scale != 0 && scale_all != 0 ? grown(scale) / grown(scale_all) : grown(1));
}

}  // namespace

std::vector<float> RopeSpec::table(int64_t positions) const {
  const int64_t pairs = std::ssize(frequencies);
  std::vector<float> rows(positions * 2 * pairs);
  for (int64_t position = 0; position < positions; ++position) {
    for (int64_t c = 0; c < pairs; ++c) {
      const auto [sin, cos] = math::sincos(static_cast<float>(position) * frequencies[c]);
      rows[2 * position * pairs + c] = static_cast<float>(magnitude * cos);
      rows[(2 * position + 1) * pairs + c] = static_cast<float>(magnitude * sin);
    }
  }
  return rows;
}

ConfigReader rope_section(const ConfigReader& config) {
  // transformers 4 wrote rope_scaling and a top-level rope_theta; 5 writes rope_parameters.
  const bool scaled = !config.section("rope_scaling").keys().empty();
  return config.section(scaled ? "rope_scaling" : "rope_parameters");
}

double read_score_growth(const ConfigReader& config) {
  const ConfigReader rope = rope_section(config);
  const double scale = rope.number("mscale_all_dim", 0);
  if (rope_type(rope) == "default" || scale == 0) return 1;
  const double growth = yarn_growth(rope.positive("factor"), scale);
  return growth * growth;
}

RopeSpec read_rope(const ConfigReader& config, int64_t head_dim, double default_theta,
                   std::optional<double> default_share) {
  const ConfigReader rope = rope_section(config);
  const char* share_key = "partial_rotary_factor";
  if (!default_share) {
    config.support_only(share_key, {"1"});
    rope.support_only(share_key, {"1"});
  }
  const double share =
      rope.positive(share_key, config.positive(share_key, default_share.value_or(1)));
  const auto rotated = static_cast<int64_t>(static_cast<double>(head_dim) * std::min(share, 2.0));
  if (rotated < 2 || rotated > head_dim || rotated % 2 != 0) {
    config.refuse(
        fmt::format("{} is {}, but must turn an even number of the {} coordinates (head_dim)",
                    share_key, share, head_dim));
  }
  rope.support_only("full_attention", {});
  rope.support_only("sliding_attention", {});
  return read_rope_section(
      config, rope, rotated,
      config.section("rope_parameters")
          .positive("rope_theta", config.positive("rope_theta", default_theta)));
}

RopeSpec read_rope_section(const ConfigReader& config, const ConfigReader& rope, int64_t rotated,
                           double default_theta) {
  const double theta = rope.positive("rope_theta", default_theta);
  if (theta <= 1) config.refuse(fmt::format("rope_theta is {}, but must be above 1", theta));
  const std::string type = rope_type(rope);
  const auto context = [&] {
    const char* key = "original_max_position_embeddings";
    if (config.has(key)) return config.positive(key);
    return rope.has(key) ? rope.positive(key) : config.positive("max_position_embeddings");
  };

  RopeSpec spec;
  double factor = 1;
  Blend blend = [](int64_t, double) { return 1.0; };
  if (type == "linear" || type == "llama3") {
    factor = rope.positive("factor");
    if (type == "llama3") blend = llama3_blend(rope, context());
  } else if (type == "yarn") {
    factor = rope.has("factor") ? rope.positive("factor")
                                : config.positive("max_position_embeddings") / context();
    blend = yarn_blend(rope, context(), theta, static_cast<double>(rotated));
    spec.magnitude = yarn_magnitude(rope, factor);
  } else if (type != "default") {
    rope.refuse(fmt::format(
        "the RoPE type '{}' is not supported; it must be default, linear, llama3 or yarn", type));
  }
  for (int64_t pair = 0; pair < rotated / 2; ++pair) {
    // Each step is rounded to FP32 as transformers rounds it.
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(rotated);
    const double plain = 1.0F / static_cast<float>(math::pow(theta, exponent));
    const double slowed = blend(pair, plain);
    spec.frequencies.push_back(static_cast<float>(plain * (1 - slowed) + plain / factor * slowed));
  }
  return spec;
}

}  // namespace zerodrift
