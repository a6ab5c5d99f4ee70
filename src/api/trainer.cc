#include "zerodrift/trainer.h"

#include <utility>

#include "api/engine.h"
#include "base/float_mode.h"
#include "executor/agreement.h"
#include "sources/rollouts/user_hooks.h"
#include "sources/training_data.h"
#include "train/run.h"

namespace zerodrift {
namespace {

std::string digest_of(const Dataset& dataset) {
  Hasher hasher;
  for (const Tokens& prompt : dataset.prompts) {
    hasher.add(std::ssize(prompt));
    hasher.add(std::as_bytes(std::span(prompt)));
  }
  for (const auto& [tokens, is_label] : dataset.examples) {
    hasher.add(std::ssize(tokens));
    hasher.add(std::as_bytes(std::span(tokens)));
    const std::vector<uint8_t> bytes(is_label.begin(), is_label.end());
    hasher.add(std::as_bytes(std::span(bytes)));
  }
  hasher.add(dataset.digest);
  if (dataset.environment) hasher.add(std::string("episodes"));
  if (dataset.agent) hasher.add(std::string("agent"));
  return hasher.finish().hex();
}

}  // namespace

struct Trainer::State {
  State(const Path& model_folder, const Options& options, Dataset rows)
      : dataset(std::move(rows)), data_digest(digest_of(dataset)) {
    const std::shared_ptr<Communicator> ranks = world();
    const ProcessGroup all(*ranks, {0, ranks->size()});
    ranks->set_timeout(Options().rank_timeout);  // until the options have been checked
    check_ranks_agree(all, options, data_digest);
    agree(all, [&] {
      engine = std::make_shared<Policy::State>(
          model_folder, dataset.agent ? with_service(options) : options, ranks);
      ranks->set_timeout(options.rank_timeout);
      check_and_plan();
    });
    engine->load();
    if (!dataset.tokenizer_folder.empty()) {
      engine->store->companions().prefer_tokenizer(dataset.tokenizer_folder);
    }
  }

  // All that can be checked before any weight is read.
  void check_and_plan() {
    const Options& options = engine->options;
    data = make_training_data(dataset, options, engine->model);
    total_steps = planned_steps(options, data->steps_per_epoch());
    engine->plan_training(dataset.agent
                              ? agent_workload(options)
                              : training_workload(options, data->longest(), observation_length()));
  }

  std::optional<int64_t> observation_length() const {
    if (!dataset.environment) return std::nullopt;
    return dataset.environment->max_observation_length();
  }

  // `checkpoint` is absent for a new run.
  Outcome run(const Callbacks& callbacks, const std::optional<Path>& checkpoint) {
    const StandardFloatMode mode;
    const std::unique_lock lock(running, std::try_to_lock);
    if (!lock) fail("this trainer is already running");
    const std::shared_ptr<void> afterwards(nullptr, [this](void*) {
      engine->stop.clear();
      finish_requested = false;
    });
    return engine->executor->together("train", [&] { return lead(callbacks, checkpoint); });
  }

  // Rank 0's part.
  Outcome lead(const Callbacks& callbacks, const std::optional<Path>& checkpoint) {
    const std::vector<std::string> notices = data->check(callbacks, total_steps);
    if (has_run && !checkpoint) fail("this trainer has already run; resume it, or build a new one");
    if (!has_run) initial_digest = engine->store->digest().hex();
    Executor& executor = *engine->executor;
    Outcome outcome;
    try {
      executor.begin_run(!has_run);
      outcome = train(callbacks, checkpoint, notices);
    } catch (...) {
      executor.end_run();
      throw;
    }
    executor.end_run();
    return outcome;
  }

  Outcome train(const Callbacks& callbacks, const std::optional<Path>& checkpoint,
                std::span<const std::string> notices) {
    const Options& options = engine->options;
    const RunRecord record{options,
                           std::filesystem::absolute(engine->folder),
                           defining_config(engine->model),
                           initial_digest,
                           data_digest,
                           dataset.description,
                           data->longest(),
                           RunLength({{0, total_steps}}),
                           kNumericsVersion,
                           hook_names(callbacks.hooks),
                           std::nullopt,
                           observation_length(),
                           dataset.agent ? std::optional(served_length(options)) : std::nullopt};
    const auto make_source = [&](int64_t steps) {
      return data->make_source(*engine->executor, callbacks, steps, engine->stop);
    };
    try {
      Run run({*engine->executor, options, make_source, data->steps_per_epoch(), callbacks,
               engine->stop, save_requested, finish_requested},
              record);
      checkpoint ? run.resume(*checkpoint) : run.start();
      has_run = true;
      for (const std::string& text : engine_notices()) run.notice(text);
      for (const std::string& text : notices) run.notice(text);
      return run.train();
    } catch (const std::filesystem::filesystem_error& error) {
      fail<RunError>("cannot use {}: {}", error.path1().string(), error.code().message());
    }
  }

  std::vector<std::string> engine_notices() const {
    const Options& options = engine->options;
    std::vector<std::string> texts = engine->model.spec().notices;
    if (options.device == "cpu" && engine->device->name() == "reference") {
      texts.emplace_back("This CPU has no AVX2 or NEON, so the slow reference kernels run.");
    }
    if (options.device == "cuda" && options.dtype == "bfloat16" &&
        !engine->device->uses_tensor_cores()) {
      texts.emplace_back(
          "arithmetic portable leaves the GPU's tensor cores idle; arithmetic native is faster.");
    }
    if (options.lr_scheduler_type == "constant" && options.warmup_steps > 0) {
      texts.emplace_back("The constant schedule has no warm-up; constant_with_warmup does.");
    }
    if (options.router_aux_loss_coef != 0 && engine->model.spec().experts() == 0) {
      texts.emplace_back("The model has no experts, so router_aux_loss_coef has no effect.");
    }
    if (options.lora_dropout != 0) {
      texts.emplace_back(
          "lora_dropout is treated as 0: the model that learns must be the one that is sampled "
          "from, evaluated and saved.");
    }
    return texts;
  }

  Dataset dataset;
  std::string data_digest;
  std::shared_ptr<Policy::State> engine;
  std::unique_ptr<TrainingData> data;
  int64_t total_steps = 0;
  std::string initial_digest;
  bool has_run = false;
  std::mutex running;
  std::atomic<bool> save_requested = false;
  std::atomic<bool> finish_requested = false;
};

Trainer::Trainer(const std::filesystem::path& model_folder, const Options& options,
                 Dataset dataset) {
  const StandardFloatMode mode;
  state_ = std::make_unique<State>(model_folder, options, std::move(dataset));
}

Trainer::~Trainer() = default;

Policy Trainer::policy() const { return Policy(state_->engine); }

int64_t Trainer::total_steps() const { return state_->total_steps; }

Outcome Trainer::train(const Callbacks& callbacks) { return state_->run(callbacks, std::nullopt); }

Outcome Trainer::resume(const Callbacks& callbacks, const std::filesystem::path& checkpoint) {
  return state_->run(callbacks, checkpoint);
}

std::string Trainer::together(const std::function<std::string()>& lead) {
  // What was asked of another rank holds for this call only. Rank 0's calls may nest.
  const std::shared_ptr<void> afterwards(nullptr, [engine = state_->engine](void*) {
    if (engine->communicator->rank() != 0) engine->stop.clear();
  });
  return state_->engine->executor->together("together", lead);
}

void Trainer::request_stop() { state_->engine->stop.request(); }

void Trainer::request_finish() {
  state_->finish_requested = true;
  request_stop();
}

void Trainer::request_save() { state_->save_requested = true; }

}  // namespace zerodrift
