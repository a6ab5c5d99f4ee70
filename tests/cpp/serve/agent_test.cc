#include "serve/agent.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

#include "api/engine.h"
#include "api/inspect.h"
#include "executor/cluster.h"
#include "sequence/serialise.h"
#include "support/dice.h"
#include "support/errors.h"
#include "support/hooks.h"
#include "support/job.h"

namespace zerodrift::test {
namespace {

// Each episode runs on a thread of its own. What it asks next follows from its last reply: it goes
// on, drops the beginning of its history, or ends. Those of row 2 ask nothing.
class TinyAgent : public Agent {
 public:
  std::vector<std::string> play(Service& service, std::span<const Start> episodes,
                                const std::function<bool()>& /*cancelled*/) override {
    if (batches++ == failing_batch) throw RunError("the harness broke");
    std::vector<std::jthread> threads;
    for (const Start& start : episodes) {
      if (start.row != 2 && !silent) threads.emplace_back([&] { play_one(service, start); });
    }
    return std::vector<std::string>(episodes.size(), "played");
  }

  int64_t prompt_length = 70;
  bool silent = false;
  int64_t failing_batch = -1;
  int64_t batches = 0;

 private:
  void play_one(Service& service, const Start& start) const {
    Tokens history = Dice(start.row).indices(prompt_length, 30);
    const auto inbox = std::make_shared<Inbox>();
    for (int turn = 0; turn < 4; ++turn) {
      std::this_thread::sleep_for(std::chrono::microseconds(std::random_device()() % 500));
      service.submit({.prompts = {history},
                      .options = {.max_tokens = 4, .stop_tokens = {3, 7, 11, 15}},
                      .episode = start.episode,
                      .inbox = inbox});
      std::vector<ChoiceOutput> outputs;
      while (outputs.empty()) outputs = inbox->take(std::chrono::seconds(1));
      service.accept(outputs[0].job);
      for (const ServedToken& one : outputs[0].tokens) history.push_back(one.token.token);
      const int32_t last = history.back();
      if (last % 5 == 0) return;
      if (last % 5 == 1) history.erase(history.begin());
      history.resize(history.size() + last % 3, last);
    }
  }
};

struct AgentJob : Job {
  explicit AgentJob(const Options& given = tiny_options(),
                    Path folder_of_model = tiny_model("qwen3_moe"))
      : Job(given, std::move(folder_of_model)) {
    options.max_model_len = 100;
    dataset.agent = agent;
  }

  std::shared_ptr<TinyAgent> agent = std::make_shared<TinyAgent>();
};

TEST(ConcurrencyAgent, TrainsToOneRecordOnAnyLayoutAndIsVerifiedWithoutTheAgent) {
  for (const int64_t ahead : {0, 1}) {
    Options options = tiny_options();
    options.rollout_ahead = ahead;
    const AgentJob plain(options);
    plain.train();
    EXPECT_EQ(verify_run({plain.folder.path()}), 3);
    const std::string log = read_file(plain.folder / "rollouts.jsonl");
    for (const char* seen : {"agent/later_trajectories", "completion_mask", "\"prompt_ids\":[]"}) {
      EXPECT_NE(log.find(seen), std::string::npos) << seen;
    }

    AgentJob cramped(options);
    cramped.options.max_running_sequences = 2;
    cramped.options.micro_batch_tokens = 32;
    cramped.options.threads = 2;
    cramped.agent->failing_batch = 2;
    expect_error<RunError>([&] { cramped.train(); }, {"the harness broke"});
    cramped.options.max_model_len = 150;
    cramped.resume();
    EXPECT_EQ(cramped.record(), plain.record());
    EXPECT_EQ(verify_run({cramped.folder.path()}), 3);

    const AgentJob spread(options);
    train_on({2, 2}, spread);
    EXPECT_EQ(portable_record(spread), portable_record(plain));
  }
}

TEST(AgentRun, GoesWithEveryObjectiveAndStaysInItsPlan) {
  for (int64_t seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Options options = with_adapters(tiny_options(), dice.flip());
    options.loss_type = dice.pick({"dapo", "grpo", "dr_grpo"});
    options.beta = dice.pick({0.0, 0.1});
    options.dynamic_sampling = dice.flip();
    options.rollout_interval = dice.pick({1, 2});
    options.pack_tokens = dice.pick<std::optional<int64_t>>({{}, 5000});
    options.micro_batch_tokens = dice.pick<std::optional<int64_t>>({{}, 64});
    options.max_running_sequences = 1;
    AgentJob job(options, tiny_model(dice.pick({"qwen3_moe", "qwen3_5_moe_text", "gpt_oss"})));
    if (dice.flip()) job.callbacks.hooks.loss_func = tiny_loss_func();
    if (dice.flip()) job.callbacks.hooks.advantage_func = tiny_advantage_func();
    Trainer trainer(job.model, job.options, job.dataset);
    trainer.train(job.callbacks);
    const Engine& engine = Engine::of(trainer.policy());
    EXPECT_LE(engine.device->memory_use().peak, engine.plan.tensor_peak);
    EXPECT_EQ(verify_run({job.folder.path()}), 3);
  }
}

TEST(AgentRun, ALaterTrajectoryIsTrainedWithItsEpisodesAdvantage) {
  AgentJob job;
  job.options.max_steps = 1;
  job.options.prompts_per_step = 4;
  std::multiset<std::pair<std::vector<double>, double>> trained;
  job.callbacks.hooks.loss_func = {"watching", [&](const LossInput& input) {
                                     for (size_t i = 0; i < input.mask.size(); ++i) {
                                       trained.emplace(input.old_logprobs[i],
                                                       input.advantages[i].back());
                                     }
                                     return LossOutput{0, input.mask};
                                   }};
  job.train();
  std::multiset<std::pair<std::vector<double>, double>> logged;
  size_t later = 0;
  for (const Json& line : job.lines("rollouts.jsonl")) {
    std::vector<Trajectory> all = read_trajectory(line, Spelling::kLog).later;
    later += all.size();
    if (!line["completion_ids"].empty()) all.push_back(read_trajectory(line, Spelling::kLog));
    for (const Trajectory& one : all) {
      logged.emplace(std::vector<double>(one.logprobs.begin(), one.logprobs.end()),
                     line["advantage"].get<double>());
    }
  }
  EXPECT_GT(later, 0);
  EXPECT_EQ(trained, logged);
}

TEST(AgentRun, VerifyFindsAChangedTokenOrSeedOfALaterTrajectory) {
  const AgentJob job;
  job.train();
  const std::vector<Json> lines = job.lines("rollouts.jsonl");
  for (const char* place : {"/completion_ids/0", "/agent~1requests/0/seed"}) {
    std::string text;
    for (Json line : lines) {
      if (line.contains("agent/later_trajectories")) {
        Json& value = line["agent/later_trajectories"][0][Json::json_pointer(place)];
        value = (value.get<int64_t>() + 1) % 30;
      }
      text += line.dump() + "\n";
    }
    put_file(job.folder / "rollouts.jsonl", text);
    expect_error<RunError>([&] { verify_run({job.folder.path()}); }, {"later trajectories"});
  }
}

TEST(AgentRun, WithNoRequestAtAllStopsResumably) {
  const AgentJob plain;
  const AgentJob job;
  job.agent->silent = true;
  expect_error<RunError>([&] { job.train(); }, {"no episode of step 1 got a reply"});
  job.agent->silent = false;
  EXPECT_EQ(job.resume().weights_digest, plain.train().weights_digest);
}

// The stored run has made one update, and holds a rewarded batch with later trajectories. Its files
// are never written again.
TEST(AgentFormatOne, ResumesWithItsBatchInFlightToThePinnedDigest) {
  const Path stored = Path(ZERODRIFT_SOURCE_DIR) / "tests/data/format-1-agent";
  AgentJob job({.max_steps = 3,
                .prompts_per_step = 2,
                .num_generations = 3,
                .learning_rate = 1e-2,
                .rollout_ahead = 1,
                .threads = 1},
               stored / "../format-1/model");
  job.agent->prompt_length = 3;
  std::filesystem::copy(stored, job.folder.path(), std::filesystem::copy_options::recursive);
  EXPECT_EQ(verify_run({job.folder.path(), {}, job.model}), 1);
  EXPECT_EQ(job.resume().weights_digest, "e2b5929572ab26c815953f262b867a8c");
  EXPECT_EQ(job.agent->batches, 2);  // those after the stored one
  EXPECT_EQ(verify_run({job.folder.path(), {}, job.model}), 3);
}

}  // namespace
}  // namespace zerodrift::test
