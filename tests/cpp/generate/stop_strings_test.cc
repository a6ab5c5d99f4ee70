#include "generate/stop_strings.h"

#include <algorithm>

#include "api/inspect.h"
#include "executor/cluster.h"
#include "io/options_json.h"
#include "support/errors.h"

namespace zerodrift::test {
namespace {

// Most tokens spell one or two of a few bytes, one of which is no UTF-8. The rest are left out.
Options with_stop_strings(Options options) {
  const std::array<const char*, 7> spellings = {"a", "b", "ab", "c\xff", "bc", "", "ca"};
  for (int32_t token = 0; token < 32; ++token) options.token_texts[token] = spellings[token % 7];
  options.stop_strings = {"aa", "abcab"};
  return options;
}

// The number of tokens up to the one that completes a stop string, or 0 if none does.
size_t tokens_until_stop(const Tokens& tokens, const Options& options) {
  std::string text;
  for (size_t t = 0; t < tokens.size(); ++t) {
    text += options.token_texts.contains(tokens[t]) ? options.token_texts.at(tokens[t]) : "?";
    for (const std::string& stop : options.stop_strings) {
      if (text.find(stop) != std::string::npos) return t + 1;
    }
  }
  return 0;
}

TEST(StopStringMatch, RunsAcrossTokensAndEndsInsideOneButIsBrokenByAnUnlistedToken) {
  Options options{.stop_strings = {"</end>"}};
  options.token_texts = {{1, "x<"}, {2, "/"}, {3, "en"}, {4, "d>y"}, {5, ""}, {6, "a</end>b"}};
  const StopStrings stops = StopStrings::of(options);
  const auto matches = [&](const Tokens& tokens) {
    std::string tail;
    std::string marks;
    for (const int32_t token : tokens) marks += stops.completed_by(token, tail) ? '!' : '.';
    return marks;
  };
  EXPECT_EQ(matches({1, 2, 3, 4}), "...!");
  EXPECT_EQ(matches({4, 4, 1, 1, 2, 5, 3, 4}), ".......!");
  EXPECT_EQ(matches({6}), "!");
  EXPECT_EQ(matches({1, 2, 9, 3, 4}), ".....");
  EXPECT_EQ(matches({2, 3, 4}), "...");
}

TEST(StopStringsInSampling, CutEachCompletionAtItsFirstMatchUnderAnyBatching) {
  Options options = tiny_options();
  options.num_generations = 8;
  const Policy policy(tiny_model("qwen3_moe"));
  const std::vector<Tokens> prompts = tiny_dataset().prompts;
  Rollout expected = policy.generate(prompts, options);
  options = with_stop_strings(options);
  int cut = 0;
  int at_the_limit = 0;
  int whole = 0;
  for (Group& group : expected.groups) {
    for (Completion& one : group.completions) {
      const size_t size = tokens_until_stop(one.tokens, options);
      ++(size == 0 ? whole : size == 12 ? at_the_limit : cut);
      if (size == 0) continue;
      one.tokens.resize(size);
      one.logprobs.resize(size);
      one.finished = true;
    }
  }
  ASSERT_GT(std::min({cut, at_the_limit, whole}), 0);
  for (const int64_t running : {1, 5, 48}) {
    options.max_running_sequences = running;
    options.micro_batch_tokens = 32 * running;
    EXPECT_TRUE(policy.generate(prompts, options) == expected) << running;
  }
}

TEST(StopStringsInTraining, HaveOneAnswerOnRanksAndAcrossAResumeAndAreReplayed) {
  const Job unbroken(with_stop_strings(tiny_options()));
  EXPECT_NE(unbroken.train().weights_digest, Job().train().weights_digest);
  EXPECT_EQ(verify_run({unbroken.folder.path(), {{"max_running_sequences", 2}}}), 3);

  Job job(unbroken.options);
  job.options.stop_after_steps = 1;
  train_on({2, 2}, job);
  job.options.stop_after_steps.reset();
  job.options.token_texts[0] = "z";
  expect_error([&] { job.resume(); }, {"spells stop_strings with other tokens"});
  job.options.token_texts = unbroken.options.token_texts;
  train_on({3, 1, 2, 2}, job, true);
  EXPECT_EQ(portable_record(job), portable_record(unbroken));
}

TEST(StopStringsInTraining, NeedATextAndTheTokensSpellings) {
  Job job(with_stop_strings(tiny_options()));
  job.options.stop_strings = {"a", ""};
  expect_error([&] { job.train(); }, {"stop_strings", "empty"});
  job.options.stop_strings = {"a"};
  job.options.token_texts.clear();
  expect_error([&] { job.train(); }, {"token_texts"});
}

TEST(TokenTexts, AreStoredInHexadecimalAndRefusedIfDamaged) {
  Options options;
  options.token_texts = {{3, ""},
                         {12, std::string("\0\xff"
                                          "a",
                                          3)}};
  const Json stored = token_texts_to_json(options);
  EXPECT_EQ(stored.dump(), R"({"12":"00ff61","3":""})");
  EXPECT_EQ(options_from_json({{kTokenTexts, stored}}).token_texts, options.token_texts);
  for (const char* damaged : {"[]", R"({"x": "61"})", R"({"1": "6"})", R"({"1": "6z"})",
                              R"({"1": 5})", R"({"4000000000": "61"})"}) {
    expect_error([&] { options_from_json({{kTokenTexts, Json::parse(damaged)}}); },
                 {"token_texts"});
  }
}

}  // namespace
}  // namespace zerodrift::test
