// What goes on while an episode waits for its feedback, and in how much memory.
#include <gtest/gtest.h>

#include <future>
#include <latch>

#include "api/inspect.h"
#include "executor/cluster.h"
#include "support/environment.h"
#include "support/errors.h"
#include "support/hooked_device.h"

namespace zerodrift::test {
namespace {

// Withholds the first reply to episode 0 of a batch, until release().
class WithheldReply {
 public:
  WithheldReply(TinyEnvironment& environment, int64_t batch) {
    environment.answer = [&, batch](const Turn& turn, Feedback feedback, const auto& reply) {
      if (environment.batch() != batch || turn.episode != 0 || taken_) return reply(feedback);
      taken_ = true;
      send_ = std::bind_front(reply, std::move(feedback));
      held_.count_down();
    };
  }

  void wait_until_held() const { held_.wait(); }
  void release() const { send_(); }

 private:
  bool taken_ = false;
  std::function<void()> send_;
  std::latch held_{1};
};

// Calls `before` and `after` around the first step's pass under the KL reference.
void around_the_learner(Job& job, const std::function<void()>& before,
                        const std::function<void()>& after) {
  job.options.rollout_ahead = 1;
  job.options.beta = 0.1;
  job.callbacks.hooks.advantage_func = {
      "before", [before](const Rollout&, std::span<const ScoredGroup> scored) {
        if (scored[0].step == 0) before();
        return PerToken(scored.size() * scored[0].rewards.size(), {1.0});
      }};
  job.callbacks.hooks.loss_func = {"after", [after](const LossInput& input) {
                                     if (input.step == 0) after();
                                     return LossOutput{0, input.mask};
                                   }};
}

TEST(ConcurrencyOfEpisodes, OneWaitsWhileAllTheOthersPlayToTheirEnd) {
  Options options = episode_options();
  options.max_steps = 1;
  options.max_running_sequences = 1;
  const EpisodeJob prompt(options);
  prompt.train();
  for (const Split& split : {Split{1}, Split{2, 2}, Split{3, 1, 2}}) {
    const EpisodeJob job(options);
    std::function<void()> send_withheld;
    int64_t ended = 0;
    job.environment->answer = [&](const Turn& turn, const Feedback& feedback, const auto& reply) {
      if (turn.episode == 0 && ended < 5) {
        send_withheld = std::bind_front(reply, feedback);
        return;
      }
      reply(feedback);
      if (feedback.tokens.empty() || std::ssize(feedback.tokens) == turn.room) ++ended;
      if (ended == 5 && send_withheld) std::exchange(send_withheld, nullptr)();
    };
    train_on(split, job);
    EXPECT_EQ(ended, 6);
    EXPECT_EQ(portable_record(job), portable_record(prompt)) << split.name();
  }
}

TEST(ConcurrencyOfEpisodes, TheLearnerWorksWhileAReplyIsWithheld) {
  EpisodeJob prompt;
  around_the_learner(prompt, [] {}, [] {});
  prompt.train();
  const int64_t planned = describe_plan(prompt.model, prompt.options, 9, 1, 6)["peak_bytes"];
  for (const auto& [split, max_memory] : {std::pair<Split, std::optional<int64_t>>({1}, {}),
                                          {{1}, planned},
                                          {{1}, planned - 50'000},
                                          {{2, 1, 1}, {}},
                                          {{4, 2, 2, 2}, {}}}) {
    EpisodeJob job;
    job.options.max_memory = max_memory;
    WithheldReply withheld(*job.environment, 1);
    around_the_learner(job, [&] { withheld.wait_until_held(); }, [&] { withheld.release(); });
    train_on(split, job);
    EXPECT_EQ(portable_record(job), portable_record(prompt)) << split.name();
    for (const Json& line : job.lines("rollouts.jsonl"))
      EXPECT_EQ(line["policy_version"], std::max(line["batch"].get<int>() - 1, 0));
  }
}

TEST(ConcurrencyOfEpisodes, TheLearnerWorksWhileTheEnvironmentsStepHasNotReturned) {
  EpisodeJob job;
  std::latch entered(1);
  std::latch learned(1);
  job.environment->answer = [&](const Turn&, Feedback feedback, const auto& reply) {
    if (job.environment->batch() == 1 && !entered.try_wait()) {
      entered.count_down();
      learned.wait();
    }
    reply(std::move(feedback));
  };
  around_the_learner(job, [&] { entered.wait(); }, [&] { learned.count_down(); });
  EXPECT_EQ(job.train().step, 3);
}

TEST(ConcurrencyOfEpisodes, AToolMayUseThePolicyInOneProcess) {
  const EpisodeJob plain;
  const EpisodeJob job;
  Trainer trainer(job.model, job.options, job.dataset);
  job.environment->answer = [&](const Turn& turn, Feedback feedback, const auto& reply) {
    if (turn.episode == 0) {
      const Rollout rollout = trainer.policy().generate({&turn.tokens, 1}, job.options);
      EXPECT_TRUE(trainer.policy().score(rollout.groups, job.options) == rollout.groups);
    }
    reply(std::move(feedback));
  };
  EXPECT_EQ(trainer.train(job.callbacks).weights_digest, plain.train().weights_digest);
}

// The episodes keep their memory until the tool has answered, so it must not wait for that.
TEST(ConcurrencyOfEpisodes, AToolsCallFitsInBesideThemOrIsRefused) {
  EpisodeJob job;
  job.options.max_steps = 1;
  job.options.max_memory =
      describe_plan(job.model, job.options, 9, 1, 6)["peak_bytes"].get<int64_t>();
  Trainer trainer(job.model, job.options, job.dataset);
  Options call = job.options;
  call.num_generations = 24;
  int64_t answered = 0;
  job.environment->answer = [&](const Turn& turn, const Feedback&, const auto&) {
    // Each call needs more than the last, until one cannot fit.
    for (;; call.max_completion_length *= 2) {
      trainer.policy().generate({&turn.tokens, 1}, call);
      ++answered;
    }
  };
  expect_error([&] { trainer.train(job.callbacks); }, {"max_memory", "episodes that wait"});
  EXPECT_GT(answered, 0);
}

TEST(ConcurrencyOfEpisodes, AToolThatUsesThePolicyAmongRanksIsRefusedOnAnyThread) {
  for (const Split& split : {Split{2}, Split{2, 1, 1}}) {
    const EpisodeJob job;
    const auto body = [&](int rank) {
      Trainer trainer(job.model, split.applied_to(job.options), job.dataset);
      if (rank == 0) {
        job.environment->answer = [&](const Turn& turn, const Feedback&, const auto&) {
          std::async(std::launch::async, [&] {
            trainer.policy().generate({&turn.tokens, 1}, job.options);
          }).get();
        };
      }
      expect_error([&] { trainer.train(job.callbacks); }, {"cannot be used while it plays"});
    };
    EXPECT_EQ(run_ranks(split.ranks, body), "");
  }
}

TEST(ConcurrencyOfEpisodes, AnEditOfTheWeightsWhileOneWaitsMixesNoVersions) {
  Rig rig(tiny_model("qwen3_moe"), episode_options());
  const std::vector<Tokens> prompts = tiny_dataset({5, 9}).prompts;
  const auto environment = std::make_shared<TinyEnvironment>(prompts, 6);
  const SampledGroups expected = play_on(rig, environment, prompts);
  WithheldReply withheld(*environment, 1);
  auto played = std::async(std::launch::async, [&] { return play_on(rig, environment, prompts); });
  withheld.wait_until_held();
  rig.edit([](WeightEditor& weights) { weights.tensor("model.norm.weight")[0] += 1; });
  withheld.release();
  EXPECT_TRUE(played.get() == expected);
  EXPECT_FALSE(play_on(rig, environment, prompts).groups == expected.groups);
}

// The rows that go through the model if none does so twice. An episode's last turn's last token,
// and any feedback after it, never do.
int64_t rows_needed(const SampledGroups& played) {
  int64_t rows = 0;
  for (const TrajectoryGroup& group : played.groups) {
    rows += std::ssize(group.prompt);
    for (const Trajectory& one : group.trajectories)
      rows += std::ssize(one.own_prompt) + one.targets().back();
  }
  return rows;
}

TEST(Episodes, KeepTheirStateWhileTheyWaitAndLoseNoBitIfItIsEvicted) {
  for (const char* architecture : {"qwen3_moe", "mistral", "grug_moe", "qwen3_5_moe_text"}) {
    SCOPED_TRACE(architecture);
    const auto device = std::make_shared<HookedDevice>();
    Rig rig(tiny_model(architecture), episode_options(), device);
    const std::vector<Tokens> prompts = tiny_dataset({5, 70}).prompts;
    const auto environment = std::make_shared<TinyEnvironment>(prompts, 20);
    int64_t stored = 0;
    device->after_store_kv = [&](std::span<const KvSlot> slots, const KvCache&) {
      stored += std::ssize(slots);
    };
    const SampledGroups expected = play_on(rig, environment, prompts);
    const int64_t attending = std::ranges::count_if(
        rig.model.spec().layers,
        [](const LayerSpec& layer) { return std::holds_alternative<AttentionSpec>(layer.mixer); });
    EXPECT_EQ(stored, attending * rows_needed(expected));

    // No reply is sent until every episode that goes on has a turn waiting.
    std::vector<Feedback> due;
    size_t playing = 0;
    environment->answer = [&](const Turn& turn, const Feedback& feedback, const auto& reply) {
      if (!feedback.tokens.empty() && std::ssize(feedback.tokens) < turn.room) {
        due.push_back(feedback);
      } else {
        --playing;
        reply(feedback);
      }
      if (due.size() == playing) std::ranges::for_each(std::exchange(due, {}), reply);
    };
    const auto rows_again = [&](int64_t parked, int64_t pages) {
      rig.limits.running_sequences = 2;
      rig.limits.parked_sequences = parked;
      rig.limits.kv_pages = pages;
      playing = 6;
      stored = 0;
      EXPECT_TRUE(play_on(rig, environment, prompts) == expected);
      return stored / attending - rows_needed(expected);
    };
    EXPECT_EQ(rows_again(4, kRoomy.kv_pages), 0);
    EXPECT_GT(rows_again(0, kRoomy.kv_pages), 0);
    EXPECT_GT(rows_again(4, 3), 0);
  }
}

// A batch of the longest episodes is learned from while another waits, with its cache allocated.
TEST(ConcurrencyOfEpisodes, LearningBesideThemStaysWithinThePlanUnderEverTighterLimits) {
  const Path model = tiny_model("qwen3_moe", R"({"hidden_size": 48, "head_dim": 16})");
  const std::vector<Tokens> prompts = tiny_dataset({60, 60}).prompts;
  Options options = episode_options();
  options.max_completion_length = 70;
  options.rollout_ahead = 1;
  const Workload work = training_workload(options, 60, 10);
  const Rig unplanned(model, options);
  const MemoryPlan roomy =
      Planner(unplanned.model, *unplanned.device, options).training(options, work);
  std::optional<SampledGroups> expected;
  for (const int64_t percent : {100, 80, 60, 45, 30}) {
    SCOPED_TRACE(percent);
    options.max_memory =
        roomy.peak() - (roomy.activations + roomy.sampling) * (100 - percent) / 100;
    Rig rig(model, options);
    rig.plan = Planner(rig.model, *rig.device, options).training(options, work);
    rig.plan.enforce(*rig.device);
    rig.store.budget().set_capacity(rig.plan.limit - rig.plan.untracked());
    rig.executor.begin_run(true);

    const auto environment = std::make_shared<TinyEnvironment>(prompts, 10);
    WithheldReply withheld(*environment, 0);
    auto played =
        std::async(std::launch::async, [&] { return play_on(rig, environment, prompts); });
    const Trajectory longest{
        .tokens = Tokens(70, 5), .logprobs = std::vector(70, -3.0F), .own_prompt = Tokens(10, 6)};
    const TrajectoryGroup group{0, prompts[0], {longest, longest, longest}};
    withheld.wait_until_held();
    rig.executor.forward_backward({{group, group}, {{1, 0, -1}, {1, 0, -1}}});
    withheld.release();
    const SampledGroups episodes = played.get();
    if (!expected) expected = episodes;
    EXPECT_TRUE(episodes == expected);
    EXPECT_LE(rig.device->memory_use().peak, rig.plan.tensor_peak);
  }
}

}  // namespace
}  // namespace zerodrift::test
