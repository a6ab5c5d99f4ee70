#include <cmath>

#include "io/options_json.h"
#include "support/errors.h"

namespace zerodrift::test {
namespace {

Options parse(const std::string& text) { return options_from_json(Json::parse(text)); }

TEST(Options, ThatAreUnknownOrOutOfRangeAreRefusedByName) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"learnig_rate": 1})", "did you mean learning_rate"},
      {R"({"top_p": 0})", "top_p is 0, but must be above 0 and at most 1"},
      {R"({"adam_beta2": 1})", "below 1"},
      {R"({"seed": 1.5})", "whole number"},
      {R"({"seed": 1e19})", "whole number"},
      {R"({"seed": null})", "seed is null"},
      {R"({"ignore_eos": 1})", "true or false"},
      {R"({"loss_type": "ppo"})", "one of dapo"},
      {R"({"eos_token_ids": [1, -1]})", "eos_token_ids is -1"},
      {R"({"max_memory": "6 bushels"})", "such as 6GiB"}};
  for (const auto& one : cases) expect_error([&] { parse(one.first); }, {one.second});
  expect_error([] { check_options({.learning_rate = NAN}); }, {"learning_rate is nan"});
}

TEST(Options, ReadSizesInDecimalAndBinaryUnits) {
  EXPECT_EQ(parse(R"({"max_memory": "6GiB"})").max_memory, int64_t{6} << 30);
  EXPECT_EQ(parse(R"({"max_memory": "1.5 GB"})").max_memory, 1'500'000'000);
  EXPECT_EQ(parse(R"({"max_memory": 4096})").max_memory, 4096);
}

TEST(Options, ComeBackFromTheirTextWithEveryBit) {
  const Options given{.seed = (int64_t{1} << 62) + 1, .min_p = 0.1 + 0.2, .threads = 3};
  const Options back = parse(json_line(options_to_json(given)));
  EXPECT_EQ(back.seed, given.seed);
  EXPECT_EQ(back.min_p, given.min_p);
  EXPECT_EQ(back.threads, 3);
  EXPECT_FALSE(result_options(given).contains("threads"));
}

}  // namespace
}  // namespace zerodrift::test
