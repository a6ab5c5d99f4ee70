// verify and diff on runs of episodes, and the stored run that every release must open.
#include <gtest/gtest.h>

#include "api/inspect.h"
#include "support/environment.h"
#include "support/errors.h"
#include "support/hooks.h"

namespace zerodrift::test {
namespace {

TEST(EpisodeReplay, NeedsNoEnvironmentFromTheStartOrFromACheckpoint) {
  for (int kind = 0; kind < 4; ++kind) {
    SCOPED_TRACE(kind);
    EpisodeJob job(episode_options(), tiny_model("qwen3_moe"), kind == 0 ? 0 : 6);
    job.options.max_steps = 4;
    job.options.stop_after_steps = 1;
    job.options.rollout_ahead = kind % 2;
    job.options.dynamic_sampling = kind / 2 % 2 == 1;
    job.options.rollout_interval = kind == 3 ? 2 : 1;
    if (job.options.dynamic_sampling) job.callbacks.reward = patchy_reward;
    job.train();
    job.options.stop_after_steps.reset();
    job.resume();
    EXPECT_EQ(verify_run({job.folder.path(), {{"max_running_sequences", 2}}}), 4);
    EXPECT_EQ(verify_run({job.folder.path(), {}, {}, job.folder / "checkpoint-1"}), 3);
  }
}

// Verifies the job's run, with the first line of step 2 that has a turn after feedback changed.
void verify_edited(const Job& job, const std::function<void(Json& line, size_t fed)>& change) {
  const TempFolder copy(job.folder.path());
  std::string text;
  bool edited = false;
  for (Json& line : job.lines("rollouts.jsonl")) {
    const Tokens mask = line.value("completion_mask", Tokens());
    if (!edited && line["batch"] == 1 && !mask.empty() && mask.back() == 1) {
      change(line, std::ranges::find(mask, 0) - mask.begin());
      edited = true;
    }
    text += line.dump() + "\n";
  }
  put_file(copy / "rollouts.jsonl", text);
  verify_run({copy.path()});
}

TEST(EpisodeReplay, FailsOnAnEditedFedTokenMaskOrPrompt) {
  const EpisodeJob job;
  job.train();
  const auto expect_failure = [&](const auto& change, const std::vector<std::string>& words) {
    expect_error<RunError>([&] { verify_edited(job, change); }, words);
  };
  const auto other = [](Json& token) { token = (token.get<int>() + 1) % kTinyVocabulary; };
  expect_failure([&](Json& line, size_t fed) { other(line["completion_ids"][fed]); },
                 {"samples part", "step 2"});
  expect_failure([](Json& line, size_t fed) { line["completion_ids"][fed] = 999; }, {"999"});
  expect_failure([](Json& line, size_t fed) { line["completion_mask"][fed] = 1; },
                 {"part", "step 2"});
  expect_failure([&](Json& line, size_t) { other(line["prompt_ids"].back()); }, {"part", "step 2"});
  expect_error(
      [&] { verify_edited(job, [&](Json& line, size_t) { other(line["prompt_ids"][0]); }); },
      {"rollouts.jsonl", "begins differently"});
}

TEST(EpisodeReplay, DiffSaysWhetherAToolOrAnObservationPartedFirst) {
  const EpisodeJob job;
  job.train();
  const auto parting = [&](const std::function<void(TinyEnvironment&)>& change) {
    const EpisodeJob other;
    change(*other.environment);
    other.train();
    const Json result = diff_runs(job.folder.path(), other.folder.path());
    EXPECT_EQ(diff_runs(other.folder.path(), job.folder.path())["what"], result["what"]);
    return result["what"].dump() + " at " + result["step"].dump();
  };
  EXPECT_EQ(parting([](TinyEnvironment& other) { other.delay_seed = 1; }), "null at null");
  for (const auto spoil :
       {+[](Tokens& fed) { fed.back() = (fed.back() + 1) % kTinyVocabulary; },
        +[](Tokens& fed) { fed.pop_back(); }, +[](Tokens& fed) { fed.clear(); }}) {
    const auto change = [&](TinyEnvironment& other) {
      other.answer = [&](const Turn&, Feedback feedback, const auto& reply) {
        if (other.batch() == 1 && feedback.tokens.size() > 1) spoil(feedback.tokens);
        reply(std::move(feedback));
      };
    };
    EXPECT_EQ(parting(change), "\"tools\" at 2");
  }
  const auto observe = [](TinyEnvironment& other) {
    other.after_reset = [&](std::vector<Tokens>& prompts) {
      Tokens& longest = *std::ranges::max_element(prompts, {}, &Tokens::size);
      if (other.batch() == 2) longest.back() = (longest.back() + 1) % kTinyVocabulary;
    };
  };
  EXPECT_EQ(parting(observe), "\"prompts\" at 3");
}

// The stored run has made one update, and holds a rewarded batch with own prompts and transcripts.
// Its files are never written again.
TEST(EpisodeFormatOne, ResumesWithItsBatchInFlightToThePinnedDigest) {
  const Path stored = Path(ZERODRIFT_SOURCE_DIR) / "tests/data/format-1-episodes";
  EpisodeJob job({.max_steps = 3,
                  .prompts_per_step = 2,
                  .num_generations = 2,
                  .max_completion_length = 10,
                  .eos_token_ids = {3, 7, 11, 15, 19, 23, 27, 31, 35},
                  .learning_rate = 1e-2,
                  .rollout_ahead = 1,
                  .threads = 1},
                 stored / "../format-1/model", 3);
  std::filesystem::copy(stored, job.folder.path(), std::filesystem::copy_options::recursive);
  EXPECT_EQ(verify_run({job.folder.path(), {}, job.model}), 1);
  EXPECT_EQ(job.resume().weights_digest, "29a0dc4ae5e453b884f66dbeaf8e33e5");
  EXPECT_EQ(job.environment->resets.size(), 2);  // for the batches after the stored one
  EXPECT_EQ(verify_run({job.folder.path(), {}, job.model}), 3);
  EXPECT_EQ(verify_run({job.folder.path(), {}, job.model, stored / "checkpoint-1"}), 2);
}

}  // namespace
}  // namespace zerodrift::test
