// verify and diff.
#include <sstream>

#include "api/inspect.h"
#include "support/errors.h"
#include "support/job.h"

namespace zerodrift::test {
namespace {

using Lines = std::vector<Json>;

// A run of three steps, with six lines of rollouts to each.
class Recorded : public testing::Test {
 protected:
  Recorded() {
    job_.options.save_steps = 1;
    job_.train();
  }

  std::function<void()> verify_with(const char* log, const std::function<void(Lines&)>& change) {
    return [=, this] {
      const TempFolder copy(job_.folder.path());
      Lines lines;
      std::istringstream in(read_file(copy / log));
      for (std::string line; std::getline(in, line);) lines.push_back(Json::parse(line));
      change(lines);
      std::string text;
      for (const Json& line : lines) text += line.dump() + "\n";
      put_file(copy / log, text);
      verify_run({copy.path()});
    };
  }

  Json diff_with(const std::function<void(Job&)>& change) {
    Job other(job_.options);
    change(other);
    other.train();
    return diff_runs(job_.folder.path(), other.folder.path());
  }

  Job job_;
};

TEST_F(Recorded, VerifyConfirmsEveryStepUnderAnotherLayoutAndFromACheckpoint) {
  const Json layout = {
      {"threads", 3}, {"gradient_checkpointing", true}, {"micro_batch_tokens", 32}};
  EXPECT_EQ(verify_run({job_.folder.path(), layout}), 3);
  EXPECT_EQ(verify_run({job_.folder.path(), {}, {}, job_.folder / "checkpoint-1"}), 2);
  expect_error([&] { verify_run({job_.folder.path(), {{"seed", 1}}}); }, {"seed"});
  expect_error([&] { verify_run({job_.folder.path(), {}, job_.folder / "final"}); },
               {"began from"});
}

TEST_F(Recorded, VerifyNamesTheFirstStepThatDiffers) {
  expect_error<RunError>(
      verify_with("metrics.jsonl", [](Lines& l) { l[1]["weights_digest"] = "0"; }),
      {"weights part", "step 2"});
  expect_error<RunError>(verify_with("rollouts.jsonl", [](Lines& l) { l[7]["reward"] = 5; }),
                         {"weights part", "step 2"});
  expect_error<RunError>(verify_with("rollouts.jsonl", [](Lines& l) { l[16]["logprobs"][0] = -9; }),
                         {"samples part", "step 3", "completion 1 of group 1", "log-probs"});
}

TEST_F(Recorded, VerifyReportsLogsThatAreDamagedOrCutShort) {
  const auto with_prompt = [&](const Tokens& prompt) {
    return verify_with("rollouts.jsonl", [=](Lines& l) { l[6]["prompt_ids"] = prompt; });
  };
  expect_error(with_prompt({1 << 30}), {"rollouts.jsonl", "1073741824"});
  expect_error(with_prompt({}), {"rollouts.jsonl", "no tokens"});
  expect_error(with_prompt(Tokens(999)), {"rollouts.jsonl", "999 tokens"});
  expect_error(verify_with("rollouts.jsonl", [](Lines& l) { l[3].erase("row"); }), {"damaged"});
  for (const size_t kept : {12, 15}) {
    expect_error<RunError>(verify_with("rollouts.jsonl", [=](Lines& l) { l.resize(kept); }),
                           {"rollouts.jsonl", "step 3"});
  }
}

TEST(Verify, ReplaysAnExtendedAsynchronousRunWithAKlTermAndWeightedRewards) {
  Job job;
  job.options.lr_scheduler_type = "cosine";
  job.options.beta = 0.2;
  job.options.reward_weights = {-0.3};
  job.options.rollout_slices = 2;
  job.options.rollout_ahead = 1;
  job.train();
  job.options.max_steps = 6;
  job.resume();
  EXPECT_EQ(verify_run({job.folder.path()}), 6);
  EXPECT_EQ(verify_run({job.folder.path(), {}, {}, job.folder / "checkpoint-3"}), 3);
}

TEST_F(Recorded, DiffFindsNothingBetweenLayouts) {
  const Json result = diff_with([](Job& job) { job.options.max_running_sequences = 1; });
  EXPECT_EQ(result["steps_compared"], 3);
  EXPECT_TRUE(result["step"].is_null());
  EXPECT_TRUE(result["options"].empty());
}

TEST_F(Recorded, DiffSaysWhenAndWhatPartedFirst) {
  const auto parting = [&](const std::function<void(Job&)>& change) {
    const Json result = diff_with(change);
    return result["what"].get<std::string>() + " at " + result["step"].dump();
  };
  EXPECT_EQ(parting([](Job& job) { job.options.shuffle_dataset = false; }), "prompts at 1");
  EXPECT_EQ(parting([](Job& job) { job.options.temperature = 0.9; }), "samples at 1");
  EXPECT_EQ(parting([](Job& job) { job.options.lr_scheduler_type = "linear"; }), "weights at 2");
  EXPECT_EQ(parting([&](Job& job) { job.model = job_.folder / "final"; }), "weights at 0");
  EXPECT_EQ(parting([](Job& job) {
              job.callbacks.reward = [](const Rollout& rollout, int64_t step) {
                Scores scores = tiny_reward(rollout, step);
                if (step == 2) scores.rewards[0].values[4].reset();
                return scores;
              };
            }),
            "rewards at 3");
}

TEST_F(Recorded, DiffListsOnlyTheTensorsThatDiffer) {
  const Json result = diff_with([](Job& job) { job.options.weight_decay_all = true; });
  EXPECT_EQ(result["checkpoint_step"], 1);
  EXPECT_EQ(result["options"].dump(), R"({"weight_decay_all":[false,true]})");
  EXPECT_EQ(result["tensors"].size(), 2 * 4 + 1);
  for (const Json& name : result["tensors"]) {
    EXPECT_TRUE(name.get<std::string>().ends_with("norm.weight")) << name.dump();
  }
}

}  // namespace
}  // namespace zerodrift::test
