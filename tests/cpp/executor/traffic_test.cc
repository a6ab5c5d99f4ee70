// What ranks send, against docs/evidence/traffic.md and the plan's estimate.
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <future>
#include <mutex>
#include <numeric>
#include <set>

#include "api/inspect.h"
#include "executor/cluster.h"
#include "support/errors.h"

namespace zerodrift::test {
namespace {

// Every token visits every expert, so that nothing is left to the router's choice.
TEST(RanksTraffic, FollowsTheFormulas) {
  constexpr int64_t kLayers = 2;
  constexpr int64_t kExperts = 4;
  constexpr int64_t kHidden = 19;
  constexpr int64_t kPrompt = 6;
  const Path folder =
      tiny_model("mixtral", R"({"num_local_experts": 4, "num_experts_per_tok": 4})");
  const Model model = Model::read(folder);
  int64_t experts = 0;
  int64_t others = 0;
  for (const Parameter& p : model.parameters()) (p.expert >= 0 ? experts : others) += p.size();
  const int64_t embedding = kTinyVocabulary * kHidden;
  const int64_t head = embedding + kHidden;

  for (const Split& split : {Split{2, 1, 0, 1}, Split{4, 2, 0, 2}, Split{6, 2, 2, 2},
                             Split{4, 2, 2, 1}, Split{8, 4, 4, 4}}) {
    SCOPED_TRACE(split.name());
    Job job(tiny_options(), folder);
    job.options.max_steps = 1;
    job.options.prompts_per_step = 4;
    job.options.ignore_eos = true;
    job.options.gradient_checkpointing = true;
    job.dataset = tiny_dataset({kPrompt, kPrompt, kPrompt, kPrompt});
    const RankLayout layout(model, split.applied_to(job.options), split.ranks);
    const int64_t learners = layout.learners().size();
    int64_t looked_up = 0;
    job.callbacks.reward = [&](const Rollout& rollout, int64_t step) {
      for (int64_t g = 0; g < std::ssize(rollout.groups); ++g) {
        const Group& group = rollout.groups[g];
        std::set<int32_t> distinct(group.prompt.begin(), group.prompt.end());
        for (const Completion& one : group.completions) {
          distinct.insert(one.tokens.begin(), one.tokens.end() - 1);
        }
        if (g % learners != layout.owner(model.embedding())) looked_up += std::ssize(distinct);
      }
      return tiny_reward(rollout, step);
    };
    Json metrics;
    job.callbacks.on_step = [&](const std::string& line) { metrics = Json::parse(line); };
    train_on(split, job);

    const int64_t team = layout.learner_parallel();
    const int64_t samplers = layout.samplers().size();
    const int64_t sampler_team = layout.sampler_parallel();
    const int64_t waves = job.options.prompts_per_step / learners;
    const int64_t gathered = (learners - 1) * others + (learners / team - 1) * experts;
    const bool separate = split.sampler_ranks > 0;
    const int64_t rows =
        job.options.prompts_per_step *
        (kPrompt + job.options.num_generations * (job.options.max_completion_length - 1));
    const int64_t trip = 4 * rows * kLayers * kExperts * kHidden;
    const auto sent = [&](const std::string& what) {
      return metrics.at("bytes_sent/" + what).get<int64_t>();
    };
    const int64_t reused = (learners - 1) * (waves * head + (waves - 1) * embedding);
    EXPECT_EQ(sent("weights"), separate ? 4 * (2 * waves * gathered - reused) : 0);
    EXPECT_EQ(sent("gradients"),
              4 * waves * ((learners - 1) * (others - embedding) + (learners - team) * experts) +
                  4 * looked_up * kHidden);
    EXPECT_EQ(sent("tokens"),
              6 * trip * (team - 1) / team + 2 * trip * (sampler_team - 1) / sampler_team);
    EXPECT_EQ(sent("publication"),
              4 * (separate ? samplers * others + samplers / sampler_team * experts : gathered));
  }
}

TEST(RanksTraffic, InBfloat16HalvesAllThatIsRoundedAndNoGradient) {
  const Path folder =
      tiny_model("mixtral", R"({"num_local_experts": 4, "num_experts_per_tok": 4})");
  const auto traffic = [&](const char* dtype) {
    Job job(tiny_options(), folder);
    job.options.max_steps = 1;
    job.options.ignore_eos = true;
    job.options.gradient_checkpointing = true;
    job.options.dtype = dtype;
    Json metrics;
    job.callbacks.on_step = [&](const std::string& line) { metrics = Json::parse(line); };
    train_on({4, 2, 2, 2}, job);
    return metrics;
  };
  const Json wide = traffic("float32");
  const Json narrow = traffic("bfloat16");
  // Of a row's eight trips, two carry gradients.
  EXPECT_EQ(8 * narrow["bytes_sent/tokens"].get<int64_t>(),
            5 * wide["bytes_sent/tokens"].get<int64_t>());
  int64_t saved = 0;
  const Model model = Model::read(folder);
  for (const Parameter& p : model.parameters()) {
    if (p.role == Role::kMatrix) saved += 2 * p.size() * (p.expert >= 0 ? 1 : 2);
  }
  EXPECT_EQ(narrow["bytes_sent/publication"],
            wide["bytes_sent/publication"].get<int64_t>() - saved);
  EXPECT_LT(narrow["bytes_sent/weights"], 0.6 * wide["bytes_sent/weights"].get<double>());
}

// A step in which all that the estimate assumes is true: every token visits every expert, and every
// group is as long as it may be and holds the whole vocabulary.
class RanksEstimate : public testing::Test {
 protected:
  static constexpr std::array kKinds = {"weights", "gradients", "tokens", "publication"};

  RanksEstimate() { use("mixtral"); }

  void use(const char* architecture) {
    model_ = tiny_model(architecture, R"({"num_local_experts": 5, "num_experts_per_tok": 5})");
    options_ = tiny_options();
    options_.max_steps = 1;
    options_.save_steps = 0;
    options_.prompts_per_step = 7;
    options_.max_completion_length = 4;
    options_.ignore_eos = true;
    options_.pack_tokens = 60;  // two groups
  }

  Json estimate(const Split& split, const StepAssumptions& assumed = {}) const {
    return describe_plan(model_, split.applied_to(options_), kTinyVocabulary, split.ranks, {},
                         false, assumed)["step"];
  }

  // The job's first step.
  Json measure(const Split& split, const Tampering& tampering = {}) {
    Job job(options_, model_);
    Tokens all(kTinyVocabulary);
    std::iota(all.begin(), all.end(), 0);
    job.dataset = tiny_dataset(std::vector<int64_t>(7, kTinyVocabulary));
    // Samplers would run a common beginning only once.
    for (Tokens& prompt : job.dataset.prompts) {
      std::ranges::rotate(all, all.begin() + 1);
      prompt = all;
    }
    train_on(split, job, false, tampering);
    notices_ = job.notices;
    return job.lines("metrics.jsonl").at(0);
  }

  void expect_equal(const std::vector<Split>& splits) {
    for (const Split& split : splits) {
      const Json traffic = estimate(split, {.ranks_per_host = split.ranks})["traffic"];
      const Json metrics = measure(split);
      for (const std::string kind : kKinds) {
        EXPECT_EQ(metrics["bytes_sent/" + kind], traffic[kind]["bytes_inside_hosts"])
            << kind << " on " << split.name();
        EXPECT_EQ(traffic[kind]["bytes_between_hosts"], 0);
      }
    }
  }

  // Whether rank 0, of a team of two, is sending a pack's rows to the other's three experts.
  static bool sends_rows(const Exchange& call) {
    return call.rank == 0 && call.channel == Channel::kMain && !call.sends.empty() &&
           call.sends[0].bytes.size() == sizeof(float) * 19 * 2 * 46 * 3;
  }

  Path model_;
  Options options_;
  std::string notices_;
};

TEST_F(RanksEstimate, EqualsTheCountersWithPacksAndWithout) {
  for (const auto pack_tokens : {std::optional<int64_t>(), {60}, {100}, {1000}}) {
    SCOPED_TRACE(pack_tokens.value_or(0));
    options_.pack_tokens = pack_tokens;
    options_.gradient_checkpointing = pack_tokens != 100;
    expect_equal({{2}, {3, 1, 1}, {6, 2, 2, 2}, {5, 3, 2, 1}, {4, 2, 0, 4}});
  }
}

TEST_F(RanksEstimate, EqualsTheCountersUnderOtherOptions) {
  const std::vector<std::function<void()>> changes = {
      [&] { options_.dtype = "bfloat16"; },
      [&] { options_.beta = 0.1; },
      [&] { options_.top_entropy_quantile = 0.5; },
      [&] { options_.router_aux_loss_coef = 0.1; },
      [&] { options_.micro_batch_tokens = 32; },
      [&] { options_.lora_r = 2; },
      [&] { use("granitemoe"); },  // its head is its embedding
      [&] { use("llama"); }};
  for (size_t i = 0; i < changes.size(); ++i) {
    SCOPED_TRACE(i);
    use("mixtral");
    changes[i]();
    expect_equal({{4, 2}, {6, 2, 2, 2}});
  }
}

TEST_F(RanksEstimate, SaysWhichBytesLeaveTheirHost) {
  const Split split{7, 2, 1};
  std::array<std::atomic<int64_t>, 2> seen{};  // between hosts, and inside them
  measure(split, [&](const Exchange& call, const auto& deliver) {
    for (size_t i = 0; call.channel == Channel::kPrefetch && i + 1 < call.sends.size(); ++i) {
      // A peer's last message is its checksum or its verdict.
      const auto& [peer, bytes] = call.sends[i];
      if (call.sends[i + 1].peer != peer) continue;
      seen[call.rank / 4 == peer / 4 ? 1 : 0] += std::ssize(bytes);
    }
    deliver();
  });
  const Json weights = estimate(split, {.ranks_per_host = 4})["traffic"]["weights"];
  EXPECT_EQ(weights["bytes_between_hosts"], seen[0].load());
  EXPECT_EQ(weights["bytes_inside_hosts"], seen[1].load());
  EXPECT_GT(seen[0] * seen[1], 0);
}

// One learner and one sampler: only the publication travels, and it is the whole model.
TEST_F(RanksEstimate, TakesItsTimeFromTheStatedRates) {
  options_.gradient_checkpointing = false;
  double parameters = 0;
  double multiplied = 0;
  const Model model = Model::read(model_);
  for (const Parameter& p : model.parameters()) {
    parameters += static_cast<double>(p.size());
    multiplied += p.is_matrix() ? static_cast<double>(p.size()) : 0;
  }
  multiplied -= static_cast<double>(model.parameters()[model.embedding()].size());
  for (const int64_t ranks_per_host : {1, 2}) {
    const Json step = estimate({2, 1, 1}, {300, ranks_per_host, 4, 2, 8});
    const double compute = 6 * multiplied * 300 / 8e12;
    EXPECT_DOUBLE_EQ(step["compute_seconds"], compute);
    EXPECT_NEAR(step["seconds"], compute + 4 * parameters / (ranks_per_host == 1 ? 2e9 : 4e9),
                1e-15);
  }
  expect_error([&] { estimate({2}, {.tflops = 0}); }, {"tflops is 0"});
  expect_error([&] { estimate({2}, {.step_tokens = 6}); }, {"step_tokens is 6", "7 groups"});
  expect_error([&] { estimate({2}, {.step_tokens = 344}); }, {"at most 343"});
}

TEST_F(RanksEstimate, ARunWithoutPacksIsToldWhatTheyWouldSave) {
  measure({3, 1, 1});
  EXPECT_PRED_FORMAT2(testing::IsNotSubstring, "pack_tokens", notices_);
  options_.pack_tokens.reset();
  options_.max_steps = 2;
  const Json without = measure({3, 1, 1});
  // Half of 7 x (37 + 3 x 4) tokens.
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "With pack_tokens 172 that would be about", notices_);
  EXPECT_EQ(notices_.find("Without pack_tokens"), notices_.rfind("Without pack_tokens"));
  options_.pack_tokens = 172;
  const Json with = measure({3, 1, 1});
  for (const char* name : {"bytes_sent/weights", "bytes_sent/gradients"}) {
    EXPECT_LT(3 * with[name].get<int64_t>(), without[name].get<int64_t>()) << name;
  }
}

// With split experts, the first exchange of rows is in the middle of the first layer. Rank 0 is
// held there until more weights have reached it, which only another thread can bring about.
TEST_F(RanksEstimate, TheNextLayersWeightsArriveWhileThisOneRuns) {
  const auto through_second_layer = [&] {
    const Model model = Model::read(model_);
    const RankLayout layout(model, Split{3, 2, 1}.applied_to(options_), 3);
    int64_t bytes = 0;
    for (const int64_t stage : {Model::kEntry, int64_t{0}, int64_t{1}}) {
      for (const ParameterId id : model.parameters_of(stage)) {
        const bool arrives = layout.gathers(0, id, false) && layout.owner(id) != 0;
        bytes += arrives ? 4 * model.parameters()[id].size() : 0;
      }
    }
    return bytes;
  };
  std::atomic<int64_t> awaited = through_second_layer();
  std::promise<void> second_layer_is_here;
  const std::future<void> arrival = second_layer_is_here.get_future();
  bool held = false;
  measure({3, 2, 1}, [&](const Exchange& call, const auto& deliver) {
    if (sends_rows(call) && !std::exchange(held, true)) {
      EXPECT_EQ(arrival.wait_for(std::chrono::minutes(1)), std::future_status::ready);
    }
    deliver();
    if (call.rank != 0 || call.channel != Channel::kPrefetch) return;
    for (size_t i = 0; i + 1 < call.receives.size(); ++i) {
      awaited -= std::ssize(call.receives[i].bytes);
      if (awaited == 0) second_layer_is_here.set_value();
    }
  });
  EXPECT_TRUE(held);
}

// The head's partials are held up until rank 0 exchanges rows in the backward pass of a layer.
TEST_F(RanksEstimate, PartialsTravelWhileTheNextStageRuns) {
  std::promise<void> went_on;
  const std::future<void> progress = went_on.get_future();
  std::atomic<int> dispatches = 0;
  std::atomic<bool> held = false;
  std::once_flag once;
  measure({3, 2, 1}, [&](const Exchange& call, const auto& deliver) {
    if (call.rank == 0 && call.channel == Channel::kGradients && !held.exchange(true)) {
      EXPECT_EQ(progress.wait_for(std::chrono::minutes(1)), std::future_status::ready);
    }
    // The first two are those of the two layers' forward passes.
    if (sends_rows(call) && ++dispatches > 2) std::call_once(once, [&] { went_on.set_value(); });
    deliver();
  });
  EXPECT_TRUE(held);
}

}  // namespace
}  // namespace zerodrift::test
