#include "zerodrift/trainer.h"

#include <utility>

#include "api/policy_state.h"
#include "base/float_mode.h"
#include "train/run.h"

namespace zerodrift {
namespace {

std::string digest_of(const Dataset& dataset) {
  Hasher hasher;
  for (const Tokens& prompt : dataset.prompts) {
    hasher.add(std::ssize(prompt));
    hasher.add(std::as_bytes(std::span(prompt)));
  }
  hasher.add(dataset.digest);
  return hasher.finish().hex();
}

}  // namespace

struct Trainer::State {
  State(const Path& model_folder, Options given, Dataset rows)
      : options(std::move(given)),
        dataset(std::move(rows)),
        engine(std::make_shared<Policy::State>(model_folder, options)),
        data(dataset.prompts, options) {
    const ModelSpec& spec = engine->model.spec();
    check_training_options(options, spec);
    for (size_t row = 0; row < dataset.prompts.size(); ++row) {
      check_prompt(dataset.prompts[row], spec, fmt::format("the prompt of row {}", row));
    }
    total_steps =
        planned_steps(options, data.batches_per_epoch() * RolloutSchedule(options).interval);
    plan = engine->planner.training(options, training_workload(options, data.longest_prompt()));
    plan.enforce(*engine->device);
    engine->load(options, true);
    if (!dataset.tokenizer_folder.empty())
      engine->store->prefer_tokenizer(dataset.tokenizer_folder);
  }

  // `checkpoint` is absent for a new run.
  Outcome run(const Callbacks& callbacks, const std::optional<Path>& checkpoint) {
    const StandardFloatMode mode;
    const std::unique_lock lock(running, std::try_to_lock);
    if (!lock) fail("this trainer is already running");
    if (!callbacks.reward) fail("training needs a reward callback");
    if (has_run && !checkpoint) fail("this trainer has already run; resume it, or build a new one");
    if (!has_run) note_initial_weights();

    const RunRecord record{options,
                           std::filesystem::absolute(engine->folder),
                           initial_digest,
                           digest_of(dataset),
                           data.longest_prompt(),
                           RunLength({{0, total_steps}})};
    const RunSetup setup{*engine->store, options, plan.limits, reference ? &*reference : nullptr,
                         stop};
    const std::shared_ptr<void> afterwards(nullptr, [this](void*) { stop.clear(); });
    try {
      Run run(setup, record, data, callbacks, save_requested);
      checkpoint ? run.resume(*checkpoint) : run.start();
      has_run = true;
      for (const std::string& text : notices()) run.notice(text);
      return run.train();
    } catch (const std::filesystem::filesystem_error& error) {
      fail<RunError>("cannot use {}: {}", error.path1().string(), error.code().message());
    }
  }

  void note_initial_weights() {
    const auto snapshot = engine->store->snapshot();
    initial_digest = snapshot->digest.hex();
    // The copy shares its buffers, so the first update leaves them alone and takes new ones.
    if (options.beta != 0) reference = *snapshot;
  }

  std::vector<std::string> notices() const {
    std::vector<std::string> texts = engine->model.spec().notices;
    if (data.skipped() > 0) {
      texts.push_back(
          fmt::format("{} of {} prompts are longer than max_prompt_length, and are skipped.",
                      data.skipped(), dataset.prompts.size()));
    }
    if (options.device == "cpu" && engine->device->name() == "reference") {
      texts.emplace_back("This CPU has no AVX2 or NEON, so the slow reference kernels run.");
    }
    if (options.lr_scheduler_type == "constant" && options.warmup_steps > 0) {
      texts.emplace_back("The constant schedule has no warm-up; constant_with_warmup does.");
    }
    if (options.router_aux_loss_coef != 0 && engine->model.spec().moe.router.experts == 0) {
      texts.emplace_back("The model has no experts, so router_aux_loss_coef has no effect.");
    }
    if (options.lora_dropout != 0) {
      texts.emplace_back(
          "lora_dropout is treated as 0: with dropout, the learner would score another policy than "
          "the one that sampled.");
    }
    return texts;
  }

  Options options;
  Dataset dataset;
  std::shared_ptr<Policy::State> engine;
  DataOrder data;
  int64_t total_steps = 0;
  MemoryPlan plan;
  std::string initial_digest;
  std::optional<Snapshot> reference;
  bool has_run = false;
  std::mutex running;
  StopFlag stop;
  std::atomic<bool> save_requested = false;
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

void Trainer::request_stop() { state_->stop.request(); }

void Trainer::request_save() { state_->save_requested = true; }

}  // namespace zerodrift
