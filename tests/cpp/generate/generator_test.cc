#include "generate/generator.h"

#include "policy/weight_format.h"
#include "sources/rollouts/parity_check.h"
#include "support/dice.h"
#include "support/errors.h"
#include "support/hooked_device.h"
#include "support/models.h"
#include "support/rig.h"

namespace zerodrift::test {
namespace {

constexpr GeneratorLimits kAmple{.rows = 1024,
                                 .head_rows = 16,
                                 .sequences = 16,
                                 .prefixes = 16,
                                 .pages = 256,
                                 .positions = 2048};

SamplingOptions exactly(int64_t tokens, int64_t key = 0) {
  return {.filter = {kTinyVocabulary}, .max_tokens = tokens, .key = {key}};
}

// Parks after every token.
SamplingOptions turn_by_turn(int64_t tokens) {
  SamplingOptions options = exactly(tokens);
  options.park_at_stop = true;
  for (int64_t token = 0; token < kTinyVocabulary; ++token) options.stop_tokens.push_back(token);
  return options;
}

struct Drained {
  int64_t rows = 0;
  int64_t evictions = 0;
  std::map<RequestId, Trajectory> trajectories;
};

// Steps until every request has ended or parked.
Drained drain(Generator& generator) {
  Drained all;
  while (generator.has_work()) {
    const StepOutput step = generator.step();
    all.rows += step.rows;
    all.evictions += step.evictions;
    for (const RequestOutput& request : step.requests) {
      if (request.trajectory) all.trajectories[request.id] = *request.trajectory;
    }
  }
  return all;
}

class GeneratorTest : public testing::Test {
 protected:
  Generator make(const GeneratorLimits& limits = kAmple) {
    return {*device_, rig_.model, Precision::kFloat32, limits};
  }
  Tokens prompt(int64_t length) { return dice_.indices(length, kTinyVocabulary); }

  Dice dice_{1};
  std::shared_ptr<HookedDevice> device_ = std::make_shared<HookedDevice>();
  Rig rig_{tiny_model("llama"), tiny_options(), device_};
};

TEST_F(GeneratorTest, RunsEqualPromptsAndWholePagesOfCommonBeginningsOnce) {
  Generator generator = make();
  const Tokens common = prompt(150);
  for (const int32_t ending : {1, 2, 3, 3}) {
    Tokens whole = common;
    whole.push_back(ending);
    generator.submit(whole, exactly(1), rig_.store.snapshot());
  }
  EXPECT_EQ(drain(generator).rows, 128 + 3 * (151 - 128));
}

TEST_F(GeneratorTest, SharesNothingBetweenVersions) {
  Generator generator = make();
  const Tokens same = prompt(70);
  generator.submit(same, exactly(1), rig_.store.snapshot());
  rig_.edit([](WeightEditor&) {});
  generator.submit(same, exactly(1), rig_.store.snapshot());
  EXPECT_EQ(drain(generator).rows, 2 * 70);
}

TEST_F(GeneratorTest, DecodesInEveryStepOfALongPrefill) {
  GeneratorLimits limits = kAmple;
  limits.rows = 21;
  Generator generator = make(limits);
  const RequestId decoding = generator.submit(prompt(3), exactly(50), rig_.store.snapshot());
  generator.step();
  generator.submit(prompt(200), exactly(1), rig_.store.snapshot());
  for (int i = 1; i <= 10; ++i) {
    const StepOutput step = generator.step();
    EXPECT_EQ(step.rows, 21);
    ASSERT_EQ(step.requests.size(), i < 10 ? 1 : 2);
    EXPECT_EQ(step.requests[0].id, decoding);
  }
}

TEST_F(GeneratorTest, AParkedRequestKeepsItsStateUntilAnotherNeedsTheMemory) {
  const Tokens own = prompt(100);
  const Tokens other = prompt(120);
  const auto rows_after_parking = [&](int64_t pages) {
    GeneratorLimits limits = kAmple;
    limits.pages = pages;
    Generator generator = make(limits);
    const RequestId id = generator.submit(own, turn_by_turn(20), rig_.store.snapshot());
    drain(generator);
    generator.feed(id, Tokens{4, 5});
    drain(generator);
    generator.submit(other, exactly(2), rig_.store.snapshot());
    drain(generator);
    generator.feed(id, Tokens{6});
    const Drained last = drain(generator);
    return std::pair(last.rows, last.trajectories.at(id));
  };
  const auto [kept_rows, kept] = rows_after_parking(8);
  const auto [evicted_rows, evicted] = rows_after_parking(2);
  EXPECT_EQ(kept_rows, 2);
  EXPECT_EQ(evicted_rows, 100 + 5);
  EXPECT_TRUE(kept == evicted);
  EXPECT_EQ(kept.targets(), (std::vector<int64_t>{0, 3, 5}));
}

// Completions of uneven length leave stragglers from many prompts, more than the cache has room
// for.
TEST(Batches, RunEachTokenOnceHoweverFewSequencesFit) {
  const Rig rig(tiny_model("llama"));
  const Workload work{
      .prompt_length = 300, .completion_length = 60, .generations = 4, .sampled_groups = 10};
  for (const int64_t running : {1, 3, 8}) {
    const WorkLimits limits{.chunk_rows = 128,
                            .head_rows = 8,
                            .running_sequences = running,
                            .kv_pages = work.sampler_pages(ceil_div(running, 4) + 1, running)};
    Generator generator(*rig.device, rig.model, Precision::kFloat32,
                        generator_limits(work, limits));
    Dice dice(running);
    int64_t needed = 0;
    for (int64_t key = 0; key < 40; key += 4) {
      const Tokens own = dice.indices(dice.between(200, 300), kTinyVocabulary);
      needed += std::ssize(own);
      for (int64_t c = 0; c < 4; ++c) {
        SamplingOptions options = exactly(60, key + c);
        options.stop_tokens = {2, 3};
        generator.submit(own, options, rig.store.snapshot());
      }
    }
    const Drained all = drain(generator);
    for (const auto& [id, trajectory] : all.trajectories) needed += trajectory.size() - 1;
    EXPECT_EQ(all.rows, needed) << running;
  }
}

TEST_F(GeneratorTest, RefusesWhatCannotFitAndLeavesARequestParked) {
  Generator generator = make();
  expect_error([&] { generator.submit(prompt(9), exactly(2040), rig_.store.snapshot()); },
               {"9 tokens", "2040 more", "2048"});
  const RequestId id = generator.submit(prompt(9), turn_by_turn(5), rig_.store.snapshot());
  expect_error([&] { generator.feed(id, Tokens{1}); }, {"not waiting"});
  drain(generator);
  expect_error([&] { generator.feed(id, Tokens{1, 1, 1, 1}); }, {"room for 3", "not 4"});
  expect_error([&] { generator.feed(id, Tokens{37}); }, {"token 37"});
  EXPECT_FALSE(generator.has_work());
  EXPECT_EQ(generator.abort(id).value().size(), 1);
  EXPECT_FALSE(generator.abort(id));
}

TEST_F(GeneratorTest, AStepThatFailsChangesNoRequest) {
  const Tokens own = prompt(70);
  // Its first layer is recurrent, and has overwritten its state by the time the second fails.
  Rig hybrid(tiny_model("qwen3_5_text"), tiny_options(), device_);
  const auto run = [&](Rig& rig, int failing_call) {
    Generator generator(*device_, rig.model, Precision::kFloat32, kAmple);
    generator.submit(own, exactly(6), rig.store.snapshot());
    device_->after_store_kv = [&, call = 0](std::span<const KvSlot>, const KvCache&) mutable {
      if (++call == failing_call) throw RunError("out of memory");
    };
    if (failing_call > 0) expect_error<RunError>([&] { drain(generator); }, {"out of memory"});
    return drain(generator).trajectories.at(0);
  };
  for (const int call : {1, 2, 7}) EXPECT_TRUE(run(rig_, call) == run(rig_, 0)) << call;
  for (const int call : {1, 4}) EXPECT_TRUE(run(hybrid, call) == run(hybrid, 0)) << call;
}

TEST(Windows, FreeThePagesThatTheyCanNoLongerSee) {
  const auto cache_bytes = [](const char* changes, Precision precision) {
    const Rig rig(tiny_model("mistral", changes),
                  {.dtype = precision == Precision::kFloat32 ? "float32" : "bfloat16"});
    const GeneratorLimits limits{.rows = 32, .pages = 33, .positions = 2000};
    const int64_t before = rig.device->memory_use().live;
    Generator generator(*rig.device, rig.model, precision, limits);
    const int64_t bytes =
        rig.device->memory_use().live - before - round_up(rig.model.rope_bytes(2000), 64);
    generator.submit(Tokens(1000, 3), exactly(1000), rig.store.snapshot());
    const Drained all = drain(generator);
    EXPECT_EQ(all.rows, 1999);
    EXPECT_EQ(all.evictions, 0);
    return bytes;
  };
  const int64_t full = cache_bytes(R"({"sliding_window": null})", Precision::kFloat32);
  EXPECT_EQ(33 * cache_bytes("{}", Precision::kFloat32), 7 * full);
  EXPECT_EQ(2 * cache_bytes(R"({"sliding_window": null})", Precision::kBfloat16), full);
}

// No family has such layers yet, so the spec is made here.
TEST(RecurrentLayers, DecodeInTheSameMemoryAtTenTimesTheLength) {
  const auto peak = [](int64_t length) {
    Rig rig(tiny_model("qwen3_next"));  // neither of its two layers attends
    const auto version = rig.store.snapshot();
    const auto device = make_device("cpu", 1);
    GeneratorLimits limits = kAmple;
    limits.positions = length + 3;
    limits.pages = ceil_div(limits.positions, kPageSize);
    Generator generator(*device, rig.model, Precision::kFloat32, limits);
    generator.submit(Tokens{1, 2, 3}, exactly(length), version);
    EXPECT_EQ(drain(generator).trajectories.at(0).size(), length);
    return device->memory_use().peak;
  };
  EXPECT_EQ(peak(1000), peak(100));
}

TEST(Layers, MayDifferInHeadsRopeAndFeedForward) {
  ModelSpec spec = Model(tiny_config("qwen3_moe", R"({"num_hidden_layers": 3})"), "config").spec();
  spec.layers[0] = {
      AttentionSpec{{6, 2, 4}, {0.5F, 9}, std::make_shared<RopeSpec>(RopeSpec{{0.3F}})},
      MoeSpec{{3, 1}, 5, 4}};
  spec.layers[2] = {AttentionSpec{{1, 1, 22}, {0.2F}}, MlpSpec{13}};
  const Model model("{}", spec);
  const auto device = make_device("cpu", 1);
  Dice dice(5);
  const auto snapshot = std::make_shared<Snapshot>();
  for (ParameterId id = 0; id < std::ssize(model.parameters()); ++id) {
    const Parameter& parameter = model.parameters()[id];
    const Tensor values = device->from_host(dice.normal(parameter.size(), 0.4), parameter.cols);
    snapshot->weights.push_back(empty_weight(*device, parameter, Precision::kFloat32));
    pack_weights(*device, {&id, 1}, {&values, 1}, snapshot->weights);
  }

  Generator generator(*device, model, Precision::kFloat32, kAmple);
  TrainingBatch batch{{{0, dice.indices(40, kTinyVocabulary)}}, {{1}}};
  generator.submit(batch.groups[0].prompt, exactly(60), snapshot);
  batch.groups[0].trajectories = {drain(generator).trajectories.at(0)};
  const Options options;
  const auto loss = make_loss(options, spec, batch);
  std::vector<std::vector<float>> embedding_gradients;
  for (const WorkLimits& limits : {kRoomy, WorkLimits()}) {
    Gradients gradients(*device, model.parameters(), model.tied_embedding());
    const LearnerOutput output =
        forward_backward({*device, model, *snapshot, limits}, *loss, batch.groups,
                         plan_update(batch.groups, *loss, spec, limits), gradients);
    EXPECT_EQ(check_logprobs(batch.groups, output.scores, 0).max, 0);
    embedding_gradients.push_back(device->to_host(gradients.totals()[model.embedding()]));
  }
  EXPECT_EQ(embedding_gradients[0], embedding_gradients[1]);
}

}  // namespace
}  // namespace zerodrift::test
