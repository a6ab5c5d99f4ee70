#include "kernels/op_table.h"

#include <bit>
#include <cmath>

#include "kernels/op_cases.h"

namespace zerodrift::test {
namespace {

// A case again, with operands that BF16 dot products take.
template <void (*kBody)(Trial&)>
void in_bfloat16(Trial& t) {
  t.rounded = true;
  kBody(t);
}

}  // namespace

std::span<const OpCase> op_cases() {
  static const std::vector<OpCase> kCases = {
      {"memory", ops::memory, 5},
      {"convert", ops::convert, 6},
      {"lookup", ops::lookup, 12},
      {"linear", ops::linear, 28, true, true},
      {"grouped_linear", ops::grouped_linear, 10, true, true},
      {"linear_backward", ops::linear_backward, 28, true, true},
      {"quantized_products", ops::quantized_products, 15, true, true},
      {"weight_gradient", ops::weight_gradient, 27, true, true},
      {"extreme_products", ops::extreme_products, 8, false, true},
      {"linear_in_bfloat16", in_bfloat16<ops::linear>, 14},
      {"grouped_linear_in_bfloat16", in_bfloat16<ops::grouped_linear>, 5},
      {"quantized_products_in_bfloat16", in_bfloat16<ops::quantized_products>, 15},
      {"added_products", ops::added_products, 14},
      {"added_products_in_bfloat16", in_bfloat16<ops::added_products>, 14},
      {"shared_inputs", in_bfloat16<ops::shared_inputs>, 6},
      {"edge_terms", ops::edge_terms, 36, false},
      {"denormal_sums", ops::denormal_sums, 10},
      {"add", ops::add, 20},
      {"copy_columns", ops::copy_columns, 6},
      {"rms_norm", ops::rms_norm, 22},
      {"gated_activation", ops::gated_activation, 30},
      {"rotate", ops::rotate, 14},
      {"remove_value_component", ops::remove_value_component, 14},
      {"attend_sequences", ops::attend_sequences, 28, true, true},
      {"attend_groups", ops::attend_groups, 14, true, true},
      {"attend_sequences_in_bfloat16", in_bfloat16<ops::attend_sequences>, 14},
      {"attend_groups_in_bfloat16", in_bfloat16<ops::attend_groups>, 7},
      {"denormal_scores", ops::denormal_scores, 3},
      {"sinks", ops::sinks, 8},
      {"convolve", ops::convolve, 12},
      {"decay", ops::decay, 4},
      {"delta_rule", ops::delta_rule, 14},
      {"route", ops::route, 21},
      {"route_in_groups", ops::route_in_groups, 12},
      {"softmax_mean", ops::softmax_mean, 6},
      {"combine", ops::combine, 14},
      {"add_rows", ops::add_rows, 6},
      {"tokens", ops::tokens, 90},
      {"tokens_not_finite", ops::tokens_not_finite, 9, false},
      {"leaves", ops::leaves, 3},
      {"adamw", ops::adamw, 4},
      {"adamw_overflowing", ops::adamw_overflowing, 3, false},
  };
  return kCases;
}

std::vector<Arithmetic> OpCase::arithmetics() const {
  if (!multiplies) return {Arithmetic::kPortable};
  return {Arithmetic::kPortable, Arithmetic::kHopper, Arithmetic::kAmpere};
}

std::vector<Result> OpCase::run(Device& device, int64_t variant) const {
  Trial trial(device, variant);
  body(trial);
  return trial.finish();
}

std::string first_difference(std::span<const Result> expected, std::span<const Result> actual) {
  if (expected.size() != actual.size()) return "the number of results differs";
  for (size_t r = 0; r < expected.size(); ++r) {
    const auto& [name, values] = expected[r];
    if (values.size() != actual[r].values.size()) return name + " has the wrong size";
    for (size_t i = 0; i < values.size(); ++i) {
      const double other = actual[r].values[i];
      if (std::bit_cast<uint64_t>(values[i]) == std::bit_cast<uint64_t>(other)) continue;
      if (std::isnan(values[i]) && std::isnan(other)) continue;
      return fmt::format("result {}, {}, element {}: expected {:a}, got {:a}", r, name, i,
                         values[i], other);
    }
  }
  return "";
}

}  // namespace zerodrift::test
