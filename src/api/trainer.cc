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

template <>
struct WireFields<Outcome> {
  static auto of(auto& outcome) {
    return std::tie(outcome.step, outcome.stopped, outcome.weights_digest);
  }
};

struct Trainer::State {
  State(const Path& model_folder, Options given, Dataset rows)
      : options(std::move(given)), dataset(std::move(rows)), data_digest(digest_of(dataset)) {
    const std::shared_ptr<Communicator> ranks = world();
    if (!ranks) {
      make_plan(model_folder, 0, 1, 1);
      load({});
      return;
    }
    const int rank = ranks->rank();
    const Team all(*ranks, {0, ranks->size()});
    check_ranks_agree(all, options, data_digest);
    std::optional<RankLayout> layout;
    agree(all, [&] {
      layout.emplace(make_plan(model_folder, rank, ranks->size(), ranks->local_size()));
    });
    check_models_agree(all, engine->model);
    const WorkLimits limits = common_limits(all, *layout, plan.limits, plan.activations);
    agree(all, [&] {
      load({[&](ParameterId id) { return layout->owner(id) == rank; },
            [&](ParameterId id) { return layout->keeps(rank, id); }});
    });
    engine->job = std::make_unique<Job>(ranks, *layout, *engine->store, options, limits,
                                        std::bind_front(&Engine::plan_sampling, engine.get()));
  }

  // All that can be checked before any weight is read.
  RankLayout make_plan(const Path& model_folder, int rank, int ranks, int local_ranks) {
    engine = std::make_shared<Policy::State>(model_folder, options, local_ranks);
    const ModelSpec& spec = engine->model.spec();
    check_training_options(options, spec);
    for (size_t row = 0; row < dataset.prompts.size(); ++row) {
      check_prompt(dataset.prompts[row], spec, fmt::format("the prompt of row {}", row));
    }
    data = std::make_unique<DataOrder>(dataset.prompts, options);
    total_steps =
        planned_steps(options, data->batches_per_epoch() * RolloutSchedule(options).interval);
    RankLayout layout(engine->model, options, ranks);
    plan = engine->planner.training(options, training_workload(options, data->longest_prompt()),
                                    layout, rank);
    plan.enforce(*engine->device);
    return layout;
  }

  void load(const Placement& placement) {
    engine->load(options, true, placement);
    if (!dataset.tokenizer_folder.empty())
      engine->store->prefer_tokenizer(dataset.tokenizer_folder);
  }

  // `checkpoint` is absent for a new run.
  Outcome run(const Callbacks& callbacks, const std::optional<Path>& checkpoint) {
    const StandardFloatMode mode;
    const std::unique_lock lock(running, std::try_to_lock);
    if (!lock) fail("this trainer is already running");
    return engine->together("train", [&] { return lead(callbacks, checkpoint); });
  }

  Outcome lead(const Callbacks& callbacks, const std::optional<Path>& checkpoint) {
    if (!callbacks.reward) fail("training needs a reward callback");
    if (has_run && !checkpoint) fail("this trainer has already run; resume it, or build a new one");
    if (!has_run) note_initial_weights();
    Job* job = engine->job.get();
    if (job != nullptr) job->director.begin_run(callbacks.on_notice);

    const RunRecord record{options,
                           std::filesystem::absolute(engine->folder),
                           defining_config(engine->model),
                           initial_digest,
                           data_digest,
                           dataset.description,
                           data->longest_prompt(),
                           RunLength({{0, total_steps}})};
    const RunSetup setup{*engine->store, options,
                         plan.limits,    reference ? &*reference : nullptr,
                         stop,           job != nullptr ? &job->director : nullptr};
    const std::shared_ptr<void> afterwards(nullptr, [this](void*) { stop.clear(); });
    try {
      Run run(setup, record, *data, callbacks, save_requested);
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
    if (options.beta != 0 && !engine->job) reference = *snapshot;
  }

  std::vector<std::string> notices() const {
    std::vector<std::string> texts = engine->model.spec().notices;
    if (data->skipped() > 0) {
      texts.push_back(
          fmt::format("{} of {} prompts are longer than max_prompt_length, and are skipped.",
                      data->skipped(), dataset.prompts.size()));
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
  std::string data_digest;
  std::shared_ptr<Policy::State> engine;
  std::unique_ptr<DataOrder> data;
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

std::string Trainer::together(const std::function<std::string()>& lead) {
  return state_->engine->together("together", lead);
}

void Trainer::request_stop() { state_->stop.request(); }

void Trainer::request_save() { state_->save_requested = true; }

}  // namespace zerodrift
