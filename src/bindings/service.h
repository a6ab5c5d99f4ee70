// The service and its agents, for python/zerodrift/serving and episodes/harness.py.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <memory>

#include "api/engine.h"
#include "base/float_mode.h"
#include "bindings/convert.h"

namespace zerodrift::bindings {

// A Python object as an Agent; _engine.pyi says what it must have.
class PythonAgent : public Agent {
 public:
  // The caller holds the GIL, which each of the other members takes for itself.
  explicit PythonAgent(nb::handle object) : object_(nb::borrow(object)) {}
  ~PythonAgent() override {
    const nb::gil_scoped_acquire held;
    object_.reset();
  }
  PythonAgent(const PythonAgent&) = delete;
  PythonAgent& operator=(const PythonAgent&) = delete;

  std::vector<std::string> play(Service& /*service*/, std::span<const Start> episodes,
                                const std::function<bool()>& cancelled) override {
    const nb::gil_scoped_acquire held;
    nb::list starts;
    for (const auto& [row, episode] : episodes) starts.append(nb::make_tuple(row, episode));
    return nb::cast<std::vector<std::string>>(
        object_.attr("play")(starts, nb::cpp_function([cancelled] { return cancelled(); })));
  }

 private:
  nb::object object_;
};

inline std::shared_ptr<Agent> to_agent(nb::handle object) {
  return object.is_none() ? nullptr : std::make_shared<PythonAgent>(object);
}

inline nb::object play(const Policy& policy, nb::handle object, const std::vector<int64_t>& rows,
                       nb::handle mapping, int64_t first_row) {
  Engine& engine = Engine::of(policy);
  rpc::Sample request{
      group_sampling(to_options(mapping), engine.model.spec(), kFreeStandingBatch, first_row)};
  for (const int64_t row : rows) request.prompts.push_back({row});
  const std::shared_ptr<Agent> agent = to_agent(object);
  return to_python(without_gil([&] {
    return Json(engine.executor->play(std::move(request), agent, [] { return false; }).get());
  }));
}

struct Spellings {
  std::shared_ptr<const std::vector<std::string>> by_token;
};

// The jobs of one server.
class ServiceClient {
 public:
  explicit ServiceClient(const Policy& policy)
      : policy_(policy), service_(Engine::of(policy).executor->service()) {}

  Service& service() const { return service_; }

  JobId submit(std::vector<Tokens> prompts, nb::handle mapping,
               const std::vector<int64_t>& stop_tokens, std::vector<std::string> stop_strings,
               const Spellings& spellings, int64_t alternatives, bool streams,
               std::optional<EpisodeId> episode) const {
    const Options options = to_options(mapping);
    const nb::gil_scoped_release released;
    const StandardFloatMode mode;
    GroupSampling sampling = group_sampling(options, service_.spec(), kFreeStandingBatch);
    sampling.options.alternatives = alternatives;
    for (const int64_t token : stop_tokens) sampling.options.stop_tokens.push_back(token);
    return service_.submit({.prompts = std::move(prompts),
                            .generations = sampling.generations,
                            .options = std::move(sampling.options),
                            .stop_strings = std::move(stop_strings),
                            .spellings = spellings.by_token,
                            .streams = streams,
                            .episode = episode,
                            .inbox = inbox_});
  }

  nb::list take(int64_t milliseconds) const {
    constexpr std::array kFinishes{"", "stop_token", "stop_string", "length", "error"};
    const auto scored = [](const TokenScore& one) {
      return nb::make_tuple(one.token, one.logprob, one.full_logprob);
    };
    const auto wait = [&] { return inbox_->take(std::chrono::milliseconds(milliseconds)); };
    nb::list outputs;
    for (const ChoiceOutput& output : without_gil(wait)) {
      nb::list tokens;
      for (const auto& [token, alternatives] : output.tokens) {
        nb::list others;
        for (const TokenScore& one : alternatives) others.append(scored(one));
        tokens.append(nb::make_tuple(scored(token), others));
      }
      outputs.append(nb::make_tuple(output.job, output.choice, output.version, tokens,
                                    kFinishes.at(static_cast<size_t>(output.finish)),
                                    output.error));
    }
    return outputs;
  }

 private:
  Policy policy_;  // keeps the service alive
  Service& service_;
  std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
};

inline void bind_service(nb::module_& module) {
  nb::class_<Spellings>(module, "Spellings").def("__init__", [](Spellings* self, nb::handle all) {
    std::vector<std::string> texts;
    for (const nb::handle one : all) {
      const auto bytes = nb::cast<nb::bytes>(one);
      texts.emplace_back(bytes.c_str(), bytes.size());
    }
    new (self) Spellings{std::make_shared<const std::vector<std::string>>(std::move(texts))};
  });
  const nb::call_guard<nb::gil_scoped_release> released;
  nb::class_<ServiceClient>(module, "ServiceClient")
      .def(nb::init<const Policy&>())
      .def_prop_ro("max_model_len",
                   [](const ServiceClient& self) { return self.service().longest(); })
      .def(
          "choices", [](const ServiceClient& self) { return self.service().choices(); }, released)
      .def("submit", &ServiceClient::submit, nb::arg("prompts"), nb::arg("options"),
           nb::arg("stop_tokens"), nb::arg("stop_strings"), nb::arg("spellings"),
           nb::arg("alternatives"), nb::arg("streams"), nb::arg("episode").none())
      .def(
          "abort", [](const ServiceClient& self, JobId id) { self.service().abort(id); }, released)
      .def(
          "accept", [](const ServiceClient& self, JobId id) { self.service().accept(id); },
          released)
      .def("take", &ServiceClient::take);
}

}  // namespace zerodrift::bindings
