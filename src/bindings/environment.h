#pragma once

#include <nanobind/stl/vector.h>

#include <memory>

#include "bindings/convert.h"
#include "zerodrift/environment.h"

namespace zerodrift::bindings {

// A Python object as an Environment; _engine.pyi says what it must have.
class PythonEnvironment : public Environment {
 public:
  // The caller holds the GIL, which each of the other members takes for itself.
  explicit PythonEnvironment(nb::handle object)
      : object_(nb::borrow(object)),
        observation_length_(nb::cast<int64_t>(object.attr("max_observation_length"))) {}
  ~PythonEnvironment() override {
    const nb::gil_scoped_acquire held;
    object_.reset();
  }
  PythonEnvironment(const PythonEnvironment&) = delete;
  PythonEnvironment& operator=(const PythonEnvironment&) = delete;

  int64_t max_observation_length() const override { return observation_length_; }

  std::vector<Tokens> reset(std::span<const EpisodeStart> episodes) override {
    const nb::gil_scoped_acquire held;
    nb::list starts;
    for (const auto& [row, group_seed] : episodes) starts.append(nb::make_tuple(row, group_seed));
    return nb::cast<std::vector<Tokens>>(object_.attr("reset")(starts));
  }

  void step(std::span<const Turn> turns, const Reply& reply) override {
    const nb::gil_scoped_acquire held;
    nb::list ended;
    for (const auto& [episode, tokens, room] : turns)
      ended.append(nb::make_tuple(episode, tokens, room));
    object_.attr("step")(ended, nb::cpp_function([reply](int64_t episode, Tokens tokens,
                                                         nb::handle transcript, nb::handle error) {
                           reply({episode, std::move(tokens), to_text(transcript), to_text(error)});
                         }));
  }

 private:
  nb::object object_;
  int64_t observation_length_;
};

inline std::shared_ptr<Environment> to_environment(nb::handle object) {
  return object.is_none() ? nullptr : std::make_shared<PythonEnvironment>(object);
}

}  // namespace zerodrift::bindings
