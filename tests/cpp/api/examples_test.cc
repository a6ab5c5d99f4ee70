// A supervised run through the public interface: its data, its logs, verify, diff and evaluate.
#include <gmock/gmock.h>

#include "api/inspect.h"
#include "executor/cluster.h"
#include "support/errors.h"

namespace zerodrift::test {
namespace {

using testing::HasSubstr;

class Examples : public testing::Test {
 protected:
  void expect_refusal(const std::function<void(Job&)>& change,
                      const std::vector<std::string>& words) const {
    Job job(job_.options);
    change(job);
    expect_error([&] { job.train(); }, words);
  }

  Job job_{supervised_options()};
};

TEST_F(Examples, WithoutALabelAreSkippedAndCountedAndAnEpochKeepsItsLastRows) {
  job_.options.max_steps = -1;
  job_.options.num_train_epochs = 1;
  job_.options.prompts_per_step = 2;
  job_.options.shuffle_dataset = false;
  job_.dataset.examples = {
      {{4, 5, 6}, {true, false, true}},  {{4, 5}, {true, false}}, {},
      {{7, 8, 9}, {false, true, false}}, {{3}, {true}},           {{8, 1}, {true, true}}};
  EXPECT_EQ(job_.train().step, 2);
  EXPECT_THAT(job_.notices, HasSubstr("3 of 6 rows have no token to learn from"));
  EXPECT_EQ(job_.column("examples.jsonl", "step").dump(), "[1,1,2]");
  EXPECT_EQ(job_.column("examples.jsonl", "row").dump(), "[0,3,5]");
  EXPECT_EQ(job_.column("examples.jsonl", "input_ids").dump(), "[[4,5,6],[7,8,9],[8,1]]");
  EXPECT_EQ(job_.column("examples.jsonl", "labels").dump(),
            "[[-100,-100,6],[-100,8,-100],[-100,1]]");
  EXPECT_EQ(job_.column("metrics.jsonl", "num_tokens").dump(), "[6,8]");
}

TEST_F(Examples, ThatCannotBeTrainedOnAreRefused) {
  expect_refusal([](Job& job) { job.dataset.examples = {{{4, 5}, {true, false}}}; },
                 {"none of the 1 examples has a label"});
  expect_refusal([](Job& job) { job.dataset.examples[3].is_label.pop_back(); },
                 {"row 3 has 2 tokens", "1 entries"});
  expect_refusal([](Job& job) { job.dataset.examples[1].tokens[9] = 37; }, {"row 1", "token 37"});
  expect_refusal([](Job& job) { job.dataset = tiny_dataset(); }, {"examples, not prompts"});
  expect_refusal([](Job& job) { job.options.loss_type = "dapo"; }, {"need loss_type nll or dft"});
}

TEST_F(Examples, GoWithNoOptionOrCallbackOfGrpo) {
  expect_refusal([](Job& job) { job.options.beta = 0.5; }, {"beta is 0.5", "supervised"});
  expect_refusal([](Job& job) { job.options.max_running_sequences = 2; },
                 {"max_running_sequences"});
  expect_refusal([](Job& job) { job.callbacks.reward = tiny_reward; }, {"no reward"});
  expect_refusal(
      [](Job& job) {
        job.callbacks.hooks.loss_func.call = [](const LossInput&) { return LossOutput(); };
      },
      {"no hook"});
}

TEST_F(Examples, CannotChangeALabelOrThePacksOnAResume) {
  job_.options.stop_after_steps = 1;
  job_.train();
  job_.options.pack_tokens = 9;
  expect_error([&] { job_.resume(); }, {"pack_tokens was null and is now 9"});
  job_.options.pack_tokens.reset();
  job_.dataset.examples[0].is_label[2] = false;
  expect_error([&] { job_.resume(); }, {"the dataset"});
}

TEST_F(Examples, AreLoggedOnceWhenARunGoesBackToAnEarlierCheckpoint) {
  job_.options.save_steps = 1;
  job_.train();
  const std::string expected = job_.record();
  job_.resume(job_.folder / "checkpoint-1");
  EXPECT_EQ(job_.record(), expected);
  EXPECT_THAT(job_.notices, testing::Not(HasSubstr("missing or cut short")));
}

TEST_F(Examples, VerifyReplaysFromTheLogAloneAndNamesWhatIsWrongWithIt) {
  job_.options.save_steps = 1;
  job_.options.pack_tokens = 30;
  job_.train();
  const Path run = job_.folder.path();
  EXPECT_EQ(verify_run({run, {{"threads", 2}, {"micro_batch_tokens", 32}}}), 3);
  EXPECT_EQ(verify_run({run, {}, {}, run / "checkpoint-1"}), 2);

  using Log = std::vector<Json>;
  const auto verify_with = [&, log = job_.lines("examples.jsonl")](void (*change)(Log&)) {
    Log lines = log;
    change(lines);
    std::string text;
    for (const Json& line : lines) text += line.dump() + "\n";
    put_file(run / "examples.jsonl", text);
    return [&] { verify_run({run}); };
  };
  expect_error<RunError>(verify_with([](Log& l) { l.erase(l.begin() + 5); }),
                         {"weights part", "step 2"});
  expect_error<RunError>(verify_with([](Log& l) { l.resize(8); }), {"examples.jsonl", "step 3"});
  expect_error(verify_with([](Log& l) { l[0]["labels"].erase(0); }), {"damaged", "step 1"});
  expect_error(verify_with([](Log& l) { l[0].erase("input_ids"); }), {"damaged"});
  expect_error(verify_with([](Log& l) { l[0]["input_ids"][0] = 1 << 30; }), {"1073741824"});
  expect_error(verify_with([](Log& l) { l[4]["step"] = 1; }), {"more or longer examples"});
}

TEST_F(Examples, DiffSaysWhetherTheDataOrOnlyTheWeightsParted) {
  job_.options.shuffle_dataset = false;
  job_.train();
  const auto parting = [&](const std::function<void(Job&)>& change) {
    Job other(job_.options);
    change(other);
    other.train();
    const Json result = diff_runs(job_.folder.path(), other.folder.path());
    return result["what"].dump() + " at " + result["step"].dump();
  };
  EXPECT_EQ(parting([](Job& job) { job.dataset.examples[6].is_label[1] = false; }),
            R"("examples" at 2)");
  EXPECT_EQ(parting([](Job& job) { job.options.loss_type = "dft"; }), R"("weights" at 1)");
  // A row that is skipped moves the others' numbers, and changes nothing else.
  EXPECT_EQ(parting([](Job& job) { job.dataset.examples.emplace(job.dataset.examples.begin()); }),
            "null at null");
  const Job grpo;
  grpo.train();
  EXPECT_EQ(diff_runs(grpo.folder.path(), job_.folder.path())["what"], "examples");
}

TEST_F(Examples, EvaluateGivesTheFirstStepsFiguresForItsRows) {
  job_.options.prompts_per_step = 10;
  job_.options.shuffle_dataset = false;
  for (const char* loss_type : {"nll", "dft"}) {
    Job job(job_.options);
    job.options.loss_type = loss_type;
    job.train();
    const auto figures = Policy(job.model).evaluate(job.dataset.examples, job.options);
    const Json step = job.lines("metrics.jsonl")[0];
    for (const char* name : {"loss", "entropy", "mean_token_accuracy"}) {
      EXPECT_EQ(figures.at(name), step[name].get<double>()) << loss_type << " " << name;
    }
  }
}

// There are more rows than it scores at once.
TEST_F(Examples, EvaluateDependsOnNoBatchingAndNoRanks) {
  std::vector<int64_t> lengths(70, 3);
  lengths[0] = lengths[69] = 80;
  std::vector<Example> rows = tiny_examples(lengths).examples;
  const Policy policy(job_.model);
  const auto expected = policy.evaluate(rows, job_.options);
  double labels = 0;
  double loss = 0;
  for (const Example& row : rows) {
    const auto own = policy.evaluate({&row, 1}, job_.options);
    labels += own.at("num_labels");
    loss += own.at("num_labels") * own.at("loss");
  }
  EXPECT_EQ(expected.at("num_labels"), labels);
  EXPECT_NEAR(expected.at("loss"), loss / labels, 1e-12);

  rows.insert(rows.begin() + 9, 5, Example());
  job_.options.micro_batch_tokens = 32;
  job_.options.pack_tokens = 16;
  EXPECT_EQ(policy.evaluate(rows, job_.options), expected);
  const auto on_ranks = [&](int) {
    const Trainer trainer(job_.model, Split{4, 2}.applied_to(job_.options), job_.dataset);
    EXPECT_EQ(trainer.policy().evaluate(rows, job_.options), expected);
  };
  EXPECT_EQ(run_ranks(4, on_ranks), "");
  expect_error([&] { policy.evaluate({}, job_.options); }, {"none of the 0 examples"});
}

}  // namespace
}  // namespace zerodrift::test
