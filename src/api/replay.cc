// verify: a run is made again from its logs, and held against them.
#include "api/engine.h"
#include "api/inspect.h"
#include "api/parting.h"
#include "api/recorded_agent.h"
#include "api/recorded_environment.h"
#include "base/float_mode.h"
#include "io/options_json.h"
#include "learn/losses/supervised.h"
#include "model/adapter_config.h"
#include "model/adapter_files.h"
#include "sources/rollouts/rollout_source.h"
#include "sources/training_data.h"
#include "train/checkpoint.h"
#include "train/logs.h"
#include "train/run_folder.h"

namespace zerodrift {
namespace {

// The recorded options, under the caller's layout. The logged sums are already weighted.
Options replay_options(const RunRecord& record, const Json& layout) {
  Json values = result_options(record.options);
  for (const auto& [name, value] : layout.items()) {
    if (values.contains(name)) fail("{} defines the result, so verify takes it from the run", name);
    values[name] = value;
  }
  if (record.options.multi_objective_aggregation == "sum_then_normalize")
    values.erase("reward_weights");
  Options options = options_from_json(values);
  options.token_texts = record.options.token_texts;
  options.max_model_len = record.agent_length;
  return record.agent_length ? with_service(options) : options;
}

// None if the log holds only a part of the batch, as it may after a kill.
std::vector<TrajectoryGroup> logged_prompts(const RolloutLogReader& logs, int64_t batch,
                                            const Workload& work, const ModelSpec& spec) {
  std::vector<TrajectoryGroup> groups = logs.batch(batch).groups;
  if (std::ssize(groups) != work.sampled_groups) return {};
  if (work.episodes && std::ssize(groups.back().trajectories) != work.generations) return {};
  for (TrajectoryGroup& group : groups) {
    if (work.agent) {  // the service checks each request
      group = {group.row};
      continue;
    }
    const std::string what = fmt::format("the prompt of row {} in {}", group.row, kRolloutsLog);
    for (const Trajectory& one : group.trajectories) {
      const Tokens prompt = whole_prompt(group, one);
      check_prompt(prompt, spec, what);
      if (std::ssize(prompt) > work.prompt_length) {
        fail("{} has {} tokens, but run.json says that the longest has {}", what, prompt.size(),
             work.prompt_length);
      }
    }
    if (group.prompt.empty()) fail("{} begins differently from line to line", what);
    group.trajectories.clear();
  }
  return groups;
}

// Stand-ins for the run's hooks, which return what those did. The prompts need none.
Hooks logged_hooks(const RolloutLogReader& logs, const RunRecord& record) {
  const std::string name = "as the logs have it";
  Hooks hooks;
  if (record.hooks.contains("advantage_func")) {
    hooks.advantage_func = {name, [&logs, schedule = RolloutSchedule(record.options)](
                                      const Rollout&, std::span<const ScoredGroup> scored) {
                              return logs.batch(schedule.batch_of(scored[0].step)).advantages;
                            }};
  }
  if (record.hooks.contains("loss_func")) {
    hooks.loss_func = {name, [&logs](const LossInput& input) {
                         std::optional<LossOutput> logged = logs.loss(input.step);
                         if (!logged)
                           fail<RunError>("{} has no line for step {}", kLossesLog, input.step + 1);
                         return std::move(*logged);
                       }};
  }
  return hooks;
}

RolloutTask logged_task(const RolloutLogReader& logs, const RunRecord& record, const Workload& work,
                        const ModelSpec& spec) {
  const auto prompts = [&](const PromptRequest& request) {
    return logged_prompts(logs, request.batch, work, spec);
  };
  const auto reward = [&logs, schedule = RolloutSchedule(record.options)](
                          const SampledGroups& rollout, int64_t step) {
    const LoggedBatch logged = logs.batch(schedule.batch_of(step));
    if (rollout.groups.empty())
      fail<RunError>("rollouts.jsonl lacks rollouts of step {}", step + 1);
    if (const auto parting = compare_groups(rollout.groups, logged.groups)) {
      fail<RunError>("the replay's {} part from the run's at step {}: {}", parting->what, step + 1,
                     parting->detail);
    }
    if (!logged.by_function.rewards.empty()) return logged.by_function;
    return Scores{{{"recorded", logged.rewards}}};
  };
  const auto places = [&logs](int64_t batch) {
    LoggedBatch logged = logs.batch(batch);
    if (!logged.places.empty() && logged.places.size() != logged.groups.size())
      fail("{} is damaged in batch {}", kRolloutsLog, batch);
    return std::move(logged.places);
  };
  RolloutTask task{prompts, reward, logged_hooks(logs, record)};
  if (record.options.dynamic_sampling) task.places = places;
  if (const std::optional<int64_t> length = record.observation_length) {
    task.environment = [&logs, most = *length](int64_t batch) {
      return std::make_shared<RecordedEnvironment>(logs.batch(batch).groups, most);
    };
  }
  if (work.agent) {
    task.agent = [&logs](int64_t batch) {
      return std::make_shared<RecordedAgent>(logs.batch(batch).groups);
    };
  }
  task.replays = true;
  return task;
}

std::vector<TrajectoryGroup> logged_examples(const ExampleLogReader& log, int64_t step,
                                             const Workload& work, const ModelSpec& spec) {
  std::vector<TrajectoryGroup> groups = log.batch(step);
  if (groups.empty()) fail<RunError>("{} lacks the examples of step {}", kExamplesLog, step + 1);
  check_scorable(groups, spec, {.vocabulary = spec.vocabulary});
  for (const TrajectoryGroup& group : groups) {
    if (std::ssize(groups) > work.groups || count_tokens({&group, 1}) > work.group_rows()) {
      fail("{} has more or longer examples in step {} than run.json allows", kExamplesLog,
           step + 1);
    }
  }
  return groups;
}

// The checkpoint that the run was forked from, which must still be the same.
Checkpoint open_parent(const Parent& parent) {
  if (!std::filesystem::exists(parent.checkpoint)) {
    fail("the run was forked from {}, which is gone; verify it from a checkpoint of its own",
         parent.checkpoint.string());
  }
  Checkpoint checkpoint = Checkpoint::open(parent.checkpoint);
  if (checkpoint.digest() != parent.weights_digest) {
    fail("the run was forked from weights with the digest {}, but {} now has {}",
         parent.weights_digest, parent.checkpoint.string(), checkpoint.digest());
  }
  return checkpoint;
}

}  // namespace

int64_t verify_run(const Replay& replay) {
  const StandardFloatMode mode;
  const RunRecord record = RunRecord::read(replay.run_folder);
  const Options options = replay_options(record, replay.options);
  const StepDigests digests = read_digests(replay.run_folder);
  const RolloutLogReader logs(replay.run_folder);
  const ExampleLogReader examples(replay.run_folder);
  if (digests.empty()) fail("'{}' has no steps to verify", replay.run_folder.string());
  if (const int64_t last = digests.rbegin()->first; last > record.length.total()) {
    fail("{} has a step {}, but run.json ends the run at step {}", kMetricsLog, last,
         record.length.total());
  }
  std::optional<Checkpoint> checkpoint;
  if (!replay.checkpoint.empty()) checkpoint = Checkpoint::open(replay.checkpoint);

  // An adapter's checkpoint names a base that may have moved too.
  const bool moved = !replay.model_folder.empty() && checkpoint && holds_adapter(replay.checkpoint);
  const bool needs_original = !checkpoint || options.beta != 0 || moved;
  const Path original = replay.model_folder.empty() ? record.model_folder : replay.model_folder;
  Engine engine(needs_original ? original : replay.checkpoint, options);
  record.check_arithmetic(defining_config(engine.model));
  check_training_options(options, engine.model);
  const Workload work = record.agent_length ? agent_workload(options)
                                            : training_workload(options, record.longest_prompt,
                                                                record.observation_length);
  engine.plan_training(work);
  engine.load();
  PolicyStore& policy = *engine.store;
  if (needs_original && policy.digest().hex() != record.initial_digest) {
    fail("the run began from weights with the digest {}, but {} has {}", record.initial_digest,
         original.string(), policy.digest().hex());
  }

  Executor& executor = *engine.executor;
  executor.begin_run(true);
  const ModelSpec& spec = engine.model.spec();
  std::unique_ptr<BatchSource> source;
  RolloutSource* rollouts = nullptr;
  if (is_supervised(options)) {
    source = std::make_unique<ExampleSource>(
        [&](int64_t step) { return logged_examples(examples, step, work, spec); });
  } else {
    auto made =
        std::make_unique<RolloutSource>(executor, options, logged_task(logs, record, work, spec),
                                        record.length.total(), engine.stop);
    rollouts = made.get();
    source = std::move(made);
  }
  TrainingLoop loop(executor, *source, options, record.length, record.inherited_steps());
  if (checkpoint) {
    checkpoint->load(loop);
    if (rollouts != nullptr) rollouts->forget_rewards();
  } else if (record.parent) {
    open_parent(*record.parent).fork(executor);
  }
  const int64_t first = loop.steps_done();
  const auto confirm = [&](int64_t step, const std::string& digest) {
    const auto recorded = digests.find(step);
    if (recorded == digests.end()) fail<RunError>("metrics.jsonl has no line for step {}", step);
    if (recorded->second != digest) {
      fail<RunError>(
          "the replay's weights part from the run's at step {}: the digest is {}, and the "
          "run recorded {}",
          step, digest, recorded->second);
    }
  };
  if (first > 0) confirm(first, policy.digest().hex());
  while (loop.steps_done() < digests.rbegin()->first) {
    const StepResult result = loop.step();
    confirm(result.step, result.weights_digest);
    call_out(replay.on_step, result.step, result.weights_digest);
  }
  return loop.steps_done() - first;
}

}  // namespace zerodrift
