#pragma once

#include <nanobind/stl/vector.h>

#include "bindings/convert.h"
#include "sources/rollouts/batch.h"
#include "zerodrift/hooks.h"

namespace zerodrift::bindings {

// From a mapping of a hook's kind to its name and its function, which must outlive the result. The
// caller holds the GIL, and each hook takes it again.
inline Hooks to_hooks(nb::handle given) {
  const auto to_arrays = [](const PerToken& all) {
    nb::list arrays;
    for (const std::vector<double>& one : all) arrays.append(to_array({std::ssize(one)}, one));
    return arrays;
  };
  const auto from_arrays = [](nb::handle arrays) {
    PerToken all;
    for (const nb::handle one : arrays) {
      const auto array = nb::cast<nb::ndarray<const double, nb::ndim<1>, nb::c_contig>>(one);
      all.emplace_back(array.data(), array.data() + array.size());
    }
    return all;
  };
  Hooks hooks;
  for (const auto [key, pair] : nb::cast<nb::dict>(given)) {
    const std::string kind = to_text(key);
    const std::string name = to_text(pair[0]);
    const nb::handle function = nb::object(pair[1]);
    if (kind == "select_prompts") {
      hooks.select_prompts = {
          name, [=](int64_t step, int64_t count, std::span<const ScoredGroup> history) {
            const nb::gil_scoped_acquire held;
            nb::list groups;
            for (const ScoredGroup& group : history) groups.append(to_python(group));
            return nb::cast<std::vector<int64_t>>(function(step, count, groups));
          }};
    } else if (kind == "advantage_func") {
      hooks.advantage_func = {
          name, [=](const Rollout& rollout, std::span<const ScoredGroup> scored) {
            const nb::gil_scoped_acquire held;
            return from_arrays(function(to_python(to_trajectories(rollout)),
                                        to_python(std::vector(scored.begin(), scored.end()))));
          }};
    } else {
      ZD_CHECK(kind == "loss_func");
      hooks.loss_func = {name, [=](const LossInput& input) {
                           const nb::gil_scoped_acquire held;
                           nb::dict arrays;
                           arrays["logprobs"] = to_arrays(input.logprobs);
                           arrays["old_logprobs"] = to_arrays(input.old_logprobs);
                           arrays["ref_logprobs"] = input.ref_logprobs.empty()
                                                        ? nb::none()
                                                        : nb::object(to_arrays(input.ref_logprobs));
                           arrays["advantages"] = to_arrays(input.advantages);
                           arrays["mask"] = to_arrays(input.mask);
                           const nb::object result = function(input.step, arrays);
                           return LossOutput{nb::cast<double>(result[0]), from_arrays(result[1])};
                         }};
    }
  }
  return hooks;
}

}  // namespace zerodrift::bindings
