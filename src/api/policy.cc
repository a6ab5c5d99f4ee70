#include "zerodrift/policy.h"

#include <utility>

#include "api/engine.h"
#include "base/float_mode.h"
#include "io/options_json.h"
#include "learn/losses/supervised.h"
#include "policy/editor.h"
#include "policy/model_files.h"
#include "sources/examples/example_data.h"
#include "sources/examples/example_source.h"

namespace zerodrift {
namespace {

rpc::Sample sample_request(std::span<const Tokens> prompts, const Options& options,
                           const ModelSpec& spec, int64_t first_row) {
  check_options(options);
  rpc::Sample request{.sampling = group_sampling(options, spec, kFreeStandingBatch, first_row),
                      .outside = overrides_of(options)};
  for (const Tokens& prompt : prompts) {
    const int64_t row = first_row + std::ssize(request.prompts);
    check_prompt(prompt, spec, fmt::format("prompt {}", row));
    request.prompts.push_back({row, prompt});
  }
  return request;
}

}  // namespace

Policy::Policy(std::shared_ptr<State> state) : state_(std::move(state)) {}

Policy::Policy(const std::filesystem::path& folder, const Options& options) {
  const StandardFloatMode mode;
  state_ = std::make_shared<State>(folder, options);
  state_->plan_inference();
  state_->load();
}

int64_t Policy::version() const { return state_->store->version(); }

std::string Policy::weights_digest() const { return state_->store->digest().hex(); }

Rollout Policy::generate(std::span<const Tokens> prompts, const Options& options,
                         int64_t first_row) const {
  const StandardFloatMode mode;
  rpc::Sample request = sample_request(prompts, options, state_->model.spec(), first_row);
  Executor& executor = *state_->executor;
  return to_rollout(
      executor.together("generate", [&] { return executor.sample(std::move(request)).get(); }));
}

Rollout Policy::play(Environment& environment, std::span<const Tokens> prompts,
                     const Options& options, int64_t first_row) const {
  const StandardFloatMode mode;
  rpc::Sample request = sample_request(prompts, options, state_->model.spec(), first_row);
  const std::shared_ptr<Environment> borrowed(&environment, [](Environment*) {});
  Executor& executor = *state_->executor;
  return to_rollout(
      executor.together("play", [&] { return executor.play(std::move(request), borrowed).get(); }));
}

std::vector<Group> Policy::score(std::vector<Group> groups, const Options& options) const {
  const StandardFloatMode mode;
  check_options(options);
  const ModelSpec& spec = state_->model.spec();
  const rpc::Score request{.filter = token_filter(options, spec),
                           .groups = to_trajectories(groups),
                           .outside = overrides_of(options)};
  check_scorable(request.groups, spec, request.filter);
  Executor& executor = *state_->executor;
  const auto scores = executor.together("score", [&] { return executor.score(request); });
  for (size_t g = 0; g < groups.size(); ++g) {
    for (size_t c = 0; c < scores[g].size(); ++c) {
      std::vector<float>& logprobs = groups[g].completions[c].logprobs;
      logprobs.clear();
      for (const TokenScore& token : scores[g][c]) logprobs.push_back(token.logprob);
    }
  }
  return groups;
}

std::map<std::string, double> Policy::evaluate(std::span<const Example> examples,
                                               const Options& options) const {
  // Few enough that their scores stay small beside the plan's allowance.
  constexpr int64_t kExamplesAtOnce = 64;
  const StandardFloatMode mode;
  check_options(options);
  const ModelSpec& spec = state_->model.spec();
  const std::vector<int64_t> rows = labelled_rows(examples, spec);
  Executor& executor = *state_->executor;
  Metrics metrics;
  for (int64_t i = 0; i * kExamplesAtOnce < std::ssize(rows); ++i) {
    const Range part = piece(i, kExamplesAtOnce, std::ssize(rows));
    rpc::Score request{.outside = overrides_of(options)};
    for (const int64_t row : std::span(rows).subspan(part.begin, part.size())) {
      request.groups.push_back(to_group(examples[row], row));
    }
    const SupervisedLoss loss(options, spec, request.groups);
    request.filter = loss.filter();
    loss.measure_labels(executor.together("score", [&] { return executor.score(request); }),
                        metrics);
    metrics.declare("num_labels", Fold::kSum).add(static_cast<double>(loss.trained_tokens()));
  }
  return metrics.values();
}

void Policy::apply_weight_update(int64_t version,
                                 const std::function<void(WeightEditor&)>& callback) {
  const StandardFloatMode mode;
  state_->executor->apply_weight_update(version, [&](const MasterWeights& master) {
    CopyOnWriteEditor editor(*state_->store, master);
    callback(editor);
    return editor.prepare();
  });
}

void Policy::save(const std::filesystem::path& folder, const std::string& dtype, bool merge) const {
  const bool bfloat16 = precision_of(dtype) == Precision::kBfloat16;
  state_->executor->together("save", [&] {
    save_policy(*state_->store, folder, bfloat16, merge);
    return true;
  });
}

}  // namespace zerodrift
