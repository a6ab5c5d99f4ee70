// zerodrift._engine; python/zerodrift/_engine.pyi is its manual.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "api/engine.h"
#include "api/inspect.h"
#include "base/progress.h"
#include "base/text.h"
#include "bindings/convert.h"
#include "bindings/environment.h"
#include "bindings/hooks.h"
#include "bindings/service.h"
#include "comm/communicator.h"
#include "io/options_json.h"
#include "model/storage.h"
#include "model/untrained_token.h"
#include "sequence/serialise.h"
#include "zerodrift/numeric_reward.h"
#include "zerodrift/trainer.h"

namespace zerodrift::bindings {
namespace {

using namespace nb::literals;  // NOLINT(google-build-using-namespace)

// Python gets arrays that own their memory, so none can outlive the update and dangle. They are
// copied in when the callback returns.
struct PythonWeights {
  WeightEditor& live() const {
    if (editor == nullptr) fail("these weights belong to an update that has ended");
    return *editor;
  }

  nb::object get(const std::string& name) {
    if (!arrays.contains(name.c_str())) {
      const std::span<float> values = live().tensor(name);
      arrays[name.c_str()] =
          to_array(live().shape(name), std::vector(values.begin(), values.end()));
    }
    return arrays[name.c_str()];
  }

  void set(const std::string& name, nb::handle values) {
    const nb::object array =
        nb::module_::import_("numpy").attr("array")(values, "dtype"_a = "float32", "order"_a = "C");
    if (const auto shape = nb::cast<Shape>(array.attr("shape")); shape != live().shape(name)) {
      fail("{} has shape {}, not {}", name, format_shape(live().shape(name)), format_shape(shape));
    }
    arrays[name.c_str()] = array;
  }

  void copy_in() const {
    for (const auto [name, values] : arrays) {
      const auto array = nb::cast<nb::ndarray<const float, nb::c_contig>>(values);
      const std::span<float> target = live().tensor(nb::cast<std::string>(name));
      ZD_CHECK(array.size() == target.size());
      std::copy_n(array.data(), target.size(), target.begin());
    }
  }

  WeightEditor* editor = nullptr;
  nb::dict arrays;
};

void update_from_python(Policy& policy, int64_t version, nb::handle callback) {
  const nb::gil_scoped_release released;
  policy.apply_weight_update(version, [&](WeightEditor& editor) {
    const nb::gil_scoped_acquire held;
    const nb::object object = nb::cast(PythonWeights{&editor, {}});
    auto& weights = nb::cast<PythonWeights&>(object);
    const std::shared_ptr<void> afterwards(nullptr, [&](void*) { weights.editor = nullptr; });
    callback(object);
    weights.copy_in();
  });
}

// Consecutive pairs with one prompt become a group, so that it is computed once.
std::vector<std::vector<float>> score_pairs(const Policy& policy,
                                            const std::vector<std::pair<Tokens, Tokens>>& pairs,
                                            nb::handle mapping) {
  constexpr size_t kLargestGroup = 8;
  const Options options = to_options(mapping);
  const nb::gil_scoped_release released;
  std::vector<Group> groups;
  for (const auto& [prompt, completion] : pairs) {
    if (groups.empty() || groups.back().prompt != prompt ||
        groups.back().completions.size() == kLargestGroup) {
      groups.push_back({0, prompt, {}});
    }
    groups.back().completions.push_back({completion, {}, false});
  }
  std::vector<std::vector<float>> logprobs;
  for (const Group& group : policy.score(std::move(groups), options)) {
    for (const Completion& completion : group.completions) logprobs.push_back(completion.logprobs);
  }
  return logprobs;
}

Scores to_scores(nb::handle returned) {
  Scores scores;
  for (const auto [name, values] : nb::cast<nb::dict>(returned["rewards"])) {
    scores.rewards.push_back(
        {nb::cast<std::string>(name), nb::cast<std::vector<std::optional<double>>>(values)});
  }
  for (const nb::handle note : returned.attr("get")("notes", nb::list())) {
    scores.notes.push_back(json_line(to_json(note)));
  }
  scores.metrics =
      nb::cast<std::map<std::string, double>>(returned.attr("get")("metrics", nb::dict()));
  return scores;
}

nb::object train(Trainer& trainer, nb::handle reward, nb::handle on_step, nb::handle on_notice,
                 nb::handle on_start, nb::handle on_save, nb::handle resume, nb::handle hooks,
                 nb::handle best_step, bool end_with_best) {
  const auto call = [](nb::handle function, const Json& argument) {
    const nb::gil_scoped_acquire held;
    function(to_python(argument));
  };
  Callbacks callbacks{.reward =
                          [&](const Rollout& rollout, int64_t step) {
                            const Json json = to_trajectories(rollout);
                            const nb::gil_scoped_acquire held;
                            return to_scores(reward(to_python(json), step));
                          },
                      .on_start = [&](int64_t step) { call(on_start, step); },
                      .on_step = [&](const std::string& line) { call(on_step, Json::parse(line)); },
                      .on_save = [&](const Path& folder) { call(on_save, folder.string()); },
                      .on_notice = [&](const std::string& text) { call(on_notice, text); },
                      .end_with_best = end_with_best,
                      .hooks = to_hooks(hooks)};
  if (reward.is_none()) callbacks.reward = nullptr;
  if (!best_step.is_none()) {
    callbacks.best_step = [&] {
      const nb::gil_scoped_acquire held;
      return nb::cast<std::optional<int64_t>>(best_step());
    };
  }
  const bool fresh = resume.is(Py_False);
  const Path checkpoint = nb::isinstance<nb::bool_>(resume) ? Path() : nb::cast<Path>(resume);
  const Outcome outcome = without_gil(
      [&] { return fresh ? trainer.train(callbacks) : trainer.resume(callbacks, checkpoint); });
  return to_python({{"step", outcome.step},
                    {"stopped", outcome.stopped},
                    {"weights_digest", outcome.weights_digest}});
}

nb::object together(Trainer& trainer, nb::handle lead) {
  const std::string result = without_gil([&] {
    return trainer.together([&] {
      const nb::gil_scoped_acquire held;
      return json_line(to_json(lead()));
    });
  });
  return to_python(Json::parse(result));
}

void bind_policy(nb::module_& module) {
  nb::class_<PythonWeights>(module, "Weights")
      .def("keys", [](const PythonWeights& weights) { return weights.live().names(); })
      .def("__iter__",
           [](const PythonWeights& weights) { return nb::iter(nb::cast(weights.live().names())); })
      .def("__len__", [](const PythonWeights& weights) { return weights.live().names().size(); })
      .def("items",
           [](PythonWeights& weights) {
             nb::list items;
             for (const std::string& name : weights.live().names())
               items.append(nb::make_tuple(name, weights.get(name)));
             return items;
           })
      .def("__getitem__", &PythonWeights::get)
      .def("__setitem__", &PythonWeights::set);

  const nb::call_guard<nb::gil_scoped_release> released;
  nb::class_<Policy>(module, "Policy")
      .def(
          "__init__",
          [](Policy* self, const Path& folder, nb::handle mapping) {
            const Options options = to_options(mapping);
            without_gil([&] { new (self) Policy(folder, options); });
          },
          "folder"_a, "options"_a)
      .def_prop_ro("version",
                   [](const Policy& self) { return without_gil([&] { return self.version(); }); })
      .def_prop_ro(
          "weights_digest",
          [](const Policy& self) { return without_gil([&] { return self.weights_digest(); }); })
      .def(
          "generate",
          [](const Policy& self, const std::vector<Tokens>& prompts, nb::handle mapping,
             int64_t first_row, nb::handle given) {
            const Options options = to_options(mapping);
            const std::shared_ptr<Environment> environment = to_environment(given);
            return to_python(without_gil([&] {
              return Json(to_trajectories(environment
                                              ? self.play(*environment, prompts, options, first_row)
                                              : self.generate(prompts, options, first_row)));
            }));
          },
          "prompts"_a, "options"_a, "first_row"_a = 0, "environment"_a = nb::none())
      .def("play", &play, "agent"_a, "rows"_a, "options"_a, "first_row"_a)
      .def(
          "route_margins",
          [](const Policy& self, const Tokens& tokens) {
            const StandardFloatMode mode;
            return Engine::of(self).executor->route_margins(tokens);
          },
          "tokens"_a, released)
      .def("score", &score_pairs, "pairs"_a, "options"_a)
      .def(
          "evaluate",
          [](const Policy& self, nb::handle pairs, nb::handle mapping) {
            const Options options = to_options(mapping);
            const std::vector<Example> examples = to_examples(pairs);
            return without_gil([&] { return self.evaluate(examples, options); });
          },
          "examples"_a, "options"_a)
      .def("apply_weight_update", &update_from_python, "version"_a, "callback"_a)
      .def("save", &Policy::save, "folder"_a, "dtype"_a = "float32", "merge"_a = false, released);
}

void bind_trainer(nb::module_& module) {
  nb::class_<Trainer>(module, "Trainer")
      .def(
          "__init__",
          [](Trainer* self, const Path& folder, nb::handle mapping,
             const std::vector<Tokens>& prompts, const std::string& digest, const Path& tokenizer,
             const std::map<std::string, std::string>& description, nb::handle examples,
             nb::handle environment, nb::handle agent) {
            const Options options = to_options(mapping);
            Dataset dataset{prompts,
                            digest,
                            tokenizer,
                            description,
                            to_examples(examples),
                            to_environment(environment),
                            to_agent(agent)};
            without_gil([&] { new (self) Trainer(folder, options, std::move(dataset)); });
          },
          "model_folder"_a, "options"_a, "prompts"_a, "dataset_digest"_a = "",
          "tokenizer_folder"_a = "", "description"_a = nb::dict(), "examples"_a = nb::list(),
          "environment"_a = nb::none(), "agent"_a = nb::none())
      .def_prop_ro("policy", &Trainer::policy)
      .def_prop_ro("total_steps", &Trainer::total_steps)
      .def("train", &train, "reward"_a.none(), "on_step"_a, "on_notice"_a, "on_start"_a,
           "on_save"_a, "resume"_a = false, "hooks"_a = nb::dict(), "best_step"_a = nb::none(),
           "end_with_best"_a = true)
      .def("together", &together, "lead"_a)
      .def("request_stop", &Trainer::request_stop)
      .def(
          "request_stop_for",
          [](Trainer& trainer, int signal) { Engine::of(trainer.policy()).stop.request(signal); },
          "signal"_a)
      .def_prop_ro(
          "stop_signal",
          [](const Trainer& trainer) { return Engine::of(trainer.policy()).stop.signal(); })
      .def("request_finish", &Trainer::request_finish)
      .def("request_save", &Trainer::request_save);
}

nb::object plan(const Path& folder, nb::handle mapping, int64_t prompt_length, int64_t ranks,
                std::optional<int64_t> observation_length, bool agent, nb::handle mapping_assumed) {
  const Json given = to_json(mapping_assumed);
  StepAssumptions assumed;
  if (given.contains("step_tokens")) assumed.step_tokens = given["step_tokens"].get<int64_t>();
  assumed.ranks_per_host = given.value("ranks_per_host", assumed.ranks_per_host);
  assumed.host_gb_per_s = given.value("host_gb_per_s", assumed.host_gb_per_s);
  assumed.network_gb_per_s = given.value("network_gb_per_s", assumed.network_gb_per_s);
  assumed.tflops = given.value("tflops", assumed.tflops);
  nb::object described = to_python(describe_plan(folder, to_options(mapping), prompt_length, ranks,
                                                 observation_length, agent, assumed));
  // The parts come as pairs, to keep their order.
  described["parts"] = nb::module_::import_("builtins").attr("dict")(described["parts"]);
  return described;
}

int64_t verify(const Path& run, nb::handle mapping, nb::handle on_step, const Path& model,
               const Path& checkpoint) {
  const Replay replay{run, to_json(mapping), model, checkpoint,
                      [&](int64_t step, const std::string& digest) {
                        const nb::gil_scoped_acquire held;
                        on_step(step, digest);
                      }};
  return without_gil([&] { return verify_run(replay); });
}

nb::object activities() {
  Json all = Json::array();
  for (const ActivityReport& one : running_activities()) {
    all.push_back({{"name", one.name},
                   {"unit", one.unit},
                   {"done", one.done},
                   {"total", one.total},
                   {"tokens", one.tokens},
                   {"seconds", one.seconds}});
  }
  return to_python(all);
}

}  // namespace

NB_MODULE(_engine, module) {
  // Daemon threads and tracebacks may hold objects at exit; that is no leak worth a warning.
  nb::set_leak_warnings(false);
  const nb::exception<InputError> input_error(module, "InputError", PyExc_ValueError);
  const nb::exception<RunError> run_error(module, "RunError", PyExc_RuntimeError);
  const nb::exception<DriftError> drift_error(module, "DriftError", run_error);
  module.attr("NUMERICS_VERSION") = kNumericsVersion;

  bind_policy(module);
  bind_trainer(module);
  bind_service(module);
  module.def("option_schema", [] { return to_python(option_schema()); });
  module.def("check_options", [](nb::handle mapping) { to_options(mapping); }, "options"_a);
  module.def(
      "max_memory_bytes", [](nb::handle mapping) { return to_options(mapping).max_memory; },
      "options"_a);
  module.def("numeric_match", &numeric_match, "completion"_a, "answer"_a);
  module.def(
      "create_model",
      [](const Path& folder, nb::handle config, int64_t seed) {
        const std::string text = json_line(to_json(config));
        without_gil([&] { create_model(folder, text, seed); });
      },
      "folder"_a, "config"_a, "seed"_a);
  module.def("is_untrained_token", &is_untrained_token, "model_folder"_a, "token"_a,
             nb::call_guard<nb::gil_scoped_release>());
  module.def("plan", &plan, "model_folder"_a, "options"_a, "prompt_length"_a, "ranks"_a = 1,
             "observation_length"_a = nb::none(), "agent"_a = false, "assumed"_a = nb::dict());
  module.def("activities", &activities);
  module.def("launched_rank", &launched_rank);
  module.def("launched_ranks", &launched_ranks);
  module.def("verify", &verify, "run_folder"_a, "options"_a, "on_step"_a, "model_folder"_a = "",
             "checkpoint"_a = "");
  module.def(
      "diff",
      [](const Path& first, const Path& second) { return to_python(diff_runs(first, second)); },
      "first_run"_a, "second_run"_a);
}

}  // namespace zerodrift::bindings
