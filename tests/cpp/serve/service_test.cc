#include "serve/service.h"

#include <gtest/gtest.h>

#include <cmath>
#include <latch>

#include "api/engine.h"
#include "executor/cluster.h"
#include "support/background.h"
#include "support/dice.h"
#include "support/errors.h"
#include "support/hooked_device.h"
#include "support/job.h"

namespace zerodrift::test {
namespace {

// By choice, once all of `count` have ended.
std::vector<ChoiceOutput> await_choices(Inbox& inbox, int64_t count) {
  std::vector<ChoiceOutput> all(count);
  while (count > 0) {
    for (ChoiceOutput& output : inbox.take(std::chrono::seconds(1))) {
      ChoiceOutput& whole = all[output.choice];
      output.tokens.insert(output.tokens.begin(), whole.tokens.begin(), whole.tokens.end());
      whole = std::move(output);
      count =
          whole.finish == Finish::kError ? 0 : count - (whole.finish == Finish::kNotYet ? 0 : 1);
    }
  }
  return all;
}

Completion as_completion(const ChoiceOutput& output) {
  Completion completion{.finished = output.finish != Finish::kLength};
  for (const ServedToken& one : output.tokens) {
    completion.tokens.push_back(one.token.token);
    completion.logprobs.push_back(one.token.logprob);
  }
  return completion;
}

ServiceJob job_for(const Tokens& prompt, const Options& options, const ModelSpec& spec) {
  return {.prompts = {prompt},
          .generations = options.num_generations,
          .options = group_sampling(options, spec, kFreeStandingBatch).options,
          .inbox = std::make_shared<Inbox>()};
}

void nudge(WeightEditor& weights) {
  for (float& value : weights.tensor("model.norm.weight")) value *= 1.25F;
}

Options serving(Options options = tiny_options()) {
  options.serve_port = 0;
  options.max_model_len = 200;
  return options;
}

TEST(ConcurrencyService, MixedJobsEqualGenerateAndScoreWhileVersionsArePublished) {
  constexpr int64_t kJobs = 64;
  constexpr int64_t kVersions = 8;
  for (const char* architecture : {"qwen3_moe", "qwen3_5_moe_text"}) {
    Options limited = serving();
    limited.max_running_sequences = 5;
    Policy live(tiny_model(architecture), limited);
    Service& service = Engine::of(live).executor->service();
    Dice dice(1);
    const Tokens shared = dice.indices(130, kTinyVocabulary);
    std::vector<Options> options;
    std::vector<ServiceJob> jobs;
    for (int64_t i = 0; i < kJobs; ++i) {
      options.push_back({.seed = i,
                         .num_generations = dice.between(1, 3),
                         .max_completion_length = dice.between(1, 20),
                         .temperature = dice.pick({0.0, 0.7, 1.0}),
                         .top_k = dice.pick({0, 5}),
                         .top_p = dice.pick({1.0, 0.8})});
      jobs.push_back(job_for({shared.begin(), shared.begin() + dice.between(1, 130)}, options[i],
                             service.spec()));
      jobs[i].streams = dice.flip();
      jobs[i].options.alternatives = dice.pick({0, 3});
    }
    std::vector<std::vector<ChoiceOutput>> replies;
    for (const ServiceJob& job : jobs) service.submit(job);
    for (int64_t i = 0; i < kJobs; ++i) {
      if (i % kVersions == 1) live.apply_weight_update(live.version() + 1, nudge);
      replies.push_back(await_choices(*jobs[i].inbox, jobs[i].generations));
    }

    Policy alone(tiny_model(architecture), tiny_options());
    for (int64_t i = 0; i < kJobs; ++i) {
      while (alone.version() < replies[i][0].version) {
        alone.apply_weight_update(alone.version() + 1, nudge);
      }
      Group served{0, jobs[i].prompts[0]};
      for (const ChoiceOutput& choice : replies[i]) {
        EXPECT_EQ(choice.version, alone.version());
        served.completions.push_back(as_completion(choice));
      }
      EXPECT_TRUE(alone.generate(jobs[i].prompts, options[i]).groups[0] == served) << i;
      EXPECT_TRUE(alone.score({served}, options[i])[0] == served) << i;
    }
  }
}

TEST(ConcurrencyService, APublicationAtTheFifthTokenLeavesTheReplyOnItsVersion) {
  const auto device = std::make_shared<HookedDevice>();
  Rig rig(tiny_model("qwen3_moe"), serving(), device);
  Preemption preemption;
  Service service(rig.store, Planner(rig.model, *device, rig.options).serving(rig.options), 200,
                  preemption);
  const Options options{.num_generations = 1, .max_completion_length = 20, .ignore_eos = true};
  const auto ask = [&] {
    const ServiceJob job = job_for({4, 5, 6}, options, service.spec());
    service.submit(job);
    return await_choices(*job.inbox, 1)[0];
  };
  const ChoiceOutput before = ask();
  int64_t drawn = 0;
  std::latch at_fifth(1);
  std::latch published(1);
  device->after_sample = [&](const Tensor&, std::span<TokenScore>) {
    if (++drawn != 5) return;
    at_fifth.count_down();
    published.wait();
  };
  ChoiceOutput during;
  Background asking([&] { during = ask(); });
  at_fifth.wait();
  rig.edit(nudge);
  published.count_down();
  asking.join();
  EXPECT_EQ(during.version, 0);
  EXPECT_TRUE(as_completion(during) == as_completion(before));
  const ChoiceOutput after = ask();
  EXPECT_EQ(after.version, 1);
  EXPECT_FALSE(as_completion(after) == as_completion(before));
}

TEST(ConcurrencyService, JobsChangeNoBitOfARunOnAnyRanksAndStayInItsPlan) {
  const Job quiet;
  const std::string digest = quiet.train().weights_digest;
  for (const Split& split : {Split{1}, Split{2, 2}, Split{3, 2, 1}}) {
    SCOPED_TRACE(split.name());
    const Job job(serving());
    const auto body = [&](int rank) {
      Trainer trainer(job.model, split.applied_to(job.options), job.dataset);
      Engine& engine = Engine::of(trainer.policy());
      const Options sampling{.num_generations = 2, .max_completion_length = 8};
      const auto ask = [&] {
        const ServiceJob request = job_for({4, 5}, sampling, engine.model.spec());
        engine.executor->service().submit(request);
        return await_choices(*request.inbox, 2)[0];
      };
      std::jthread load([&](const std::stop_token& stop) {
        while (rank == 0 && !stop.stop_requested()) EXPECT_EQ(ask().error, "");
      });
      EXPECT_EQ(trainer.train(job.callbacks).weights_digest, digest);
      const Rollout last = trainer.policy().generate(std::vector<Tokens>{{4, 5}}, sampling);
      if (rank != 0) return;
      EXPECT_TRUE(as_completion(ask()) == last.groups[0].completions[0]);
      EXPECT_LE(engine.device->memory_use().peak, engine.plan.tensor_peak);
    };
    if (split.ranks == 1) {
      body(0);
    } else {
      EXPECT_EQ(run_ranks(split.ranks, body), "");
    }
  }
}

TEST(Service, AlternativesAreTheLikeliestTokensWithTheLearnersLogProbs) {
  const Policy policy(tiny_model("llama"), serving());
  Service& service = Engine::of(policy).executor->service();
  const Options options{.num_generations = 1, .max_completion_length = 1, .top_k = 3};
  ServiceJob job = job_for({4, 5, 6}, options, service.spec());
  job.options.alternatives = 5;
  service.submit(job);
  const auto alternatives = await_choices(*job.inbox, 1)[0].tokens.at(0).alternatives;

  Group all{0, job.prompts[0]};
  for (int32_t token = 0; token < kTinyVocabulary; ++token) all.completions.push_back({{token}});
  std::vector<Completion> ranked = policy.score({all}, {})[0].completions;
  std::ranges::sort(ranked, std::greater(), &Completion::logprobs);
  const std::vector<Completion> truncated = policy.score({all}, options)[0].completions;
  ASSERT_EQ(alternatives.size(), 5);
  for (size_t i = 0; i < alternatives.size(); ++i) {
    EXPECT_EQ(alternatives[i].token, ranked[i].tokens[0]);
    EXPECT_EQ(alternatives[i].full_logprob, ranked[i].logprobs[0]);
    EXPECT_EQ(alternatives[i].logprob,
              i < 3 ? truncated[alternatives[i].token].logprobs[0] : -INFINITY);
  }
}

TEST(Service, AnAbortedRequestOfAnEpisodeGivesItsSeedToTheNextTry) {
  const auto device = std::make_shared<HookedDevice>();
  Rig rig(tiny_model("llama"), serving(), device);
  Preemption preemption;
  Service service(rig.store, Planner(rig.model, *device, rig.options).serving(rig.options), 200,
                  preemption);
  std::latch aborted(1);
  device->after_sample = [&](const Tensor&, std::span<TokenScore>) { aborted.wait(); };
  const Options options{.num_generations = 1, .max_completion_length = 9, .ignore_eos = true};
  const auto play = [&](bool with_abort) {
    ServiceJob job = job_for({4, 5, 6}, options, service.spec());
    job.episode = service.open_episode(rig.store.snapshot(), job.options);
    if (with_abort) {
      service.abort(service.submit(job));
      EXPECT_EQ(service.choices(), 0);
      aborted.count_down();
      const JobId finished = service.submit(job);
      await_choices(*job.inbox, 1);
      service.abort(finished);
    }
    for (int i = 0; i < 2; ++i) {
      service.submit(job);
      service.accept(await_choices(*job.inbox, 1)[0].job);
    }
    if (with_abort) {  // This one is never accepted.
      service.submit(job);
      await_choices(*job.inbox, 1);
    }
    const Trajectory episode = join_calls(service.close_episode(*job.episode));
    expect_error([&] { service.submit(job); }, {"the episode has ended"});
    return episode;
  };
  const Trajectory retried = play(true);
  EXPECT_TRUE(retried == play(false));
  ASSERT_EQ(retried.later.size(), 1);
  EXPECT_NE(retried.tokens, retried.later[0].tokens);
}

TEST(Service, TakesTheLongestRequestInTheLeastMemoryAndRefusesALongerOne) {
  Options options = serving();
  options.max_memory = 1;
  for (const char* architecture : kArchitectures) {
    Rig rig(tiny_model(architecture), options);
    const MemoryPlan plan = Planner(rig.model, *rig.device, options).serving(options);
    const int64_t before = rig.device->memory_use().live;
    Preemption preemption;
    Service service(rig.store, plan, 200, preemption);
    for (const int64_t prompt : {1, 63, 190, 199}) {
      ServiceJob job =
          job_for(Tokens(prompt, 4),
                  {.num_generations = 2, .max_completion_length = 200 - prompt, .ignore_eos = true},
                  service.spec());
      service.submit(job);
      EXPECT_EQ(await_choices(*job.inbox, 2)[1].tokens.size(), 200 - prompt) << architecture;
      ++job.options.max_tokens;
      expect_error([&] { service.submit(job); }, {"max_model_len (200)"});
    }
    EXPECT_LE(rig.device->memory_use().peak, before + plan.part("serving")) << architecture;
  }
}

TEST(Service, RequestsThatOutgrowTheCacheTogetherEvictEachOtherAndChangeNoBit) {
  for (const char* architecture : {"llama", "qwen3_5_moe_text", "gemma3_text"}) {
    Rig rig(tiny_model(architecture), serving());
    MemoryPlan plan = Planner(rig.model, *rig.device, rig.options).serving(rig.options);
    plan.service.value().pages = 6;
    plan.service.value().lookahead = 8;
    Preemption preemption;
    Service service(rig.store, plan, 200, preemption);
    const Options options{.num_generations = 5, .max_completion_length = 190, .ignore_eos = true};
    ServiceJob job = job_for({4, 5, 6}, options, service.spec());
    service.submit(job);
    const Rollout alone = Policy(tiny_model(architecture)).generate(job.prompts, options);
    for (const ChoiceOutput& choice : await_choices(*job.inbox, 5)) {
      EXPECT_TRUE(as_completion(choice) == alone.groups[0].completions[choice.choice]);
    }
  }
}

TEST(RouteMargins, DependOnNoChunkAndAreFiniteOnlyWithExperts) {
  const Tokens tokens = Dice(0).indices(100, kTinyVocabulary);
  for (const char* architecture : {"qwen3_moe", "grug_moe", "deepseek_v3", "llama"}) {
    const auto margins = [&](int64_t rows) {
      const Policy policy(tiny_model(architecture), {.micro_batch_tokens = rows});
      return Engine::of(policy).executor->route_margins(tokens);
    };
    const std::vector<float> whole = margins(128);
    EXPECT_EQ(margins(32), whole);
    for (const float margin : whole) {
      EXPECT_GT(margin, 0);
      EXPECT_EQ(std::isinf(margin), std::string(architecture) == "llama");
    }
  }
}

TEST(RouteMargins, AreTheLeadOfTheLastChosenExpertWithItsBias) {
  const auto device = make_device("cpu", 1);
  const Weights weights{{.vector = device->from_host(std::vector<float>{0, 0, 0, 2}, 4)}};
  const Pass pass{*device, weights, Precision::kFloat32, one_segment(2, {})};
  const Tensor logits = device->from_host(std::vector<float>{4, 1, 3, 0.5, 0, 8, 9, 0}, 4);
  std::vector<float> margins{7, 1};
  lower_to_margins(pass, logits, 0, {.experts = 4, .active = 2}, margins);
  EXPECT_EQ(margins, (std::vector<float>{0.5, 1}));
}

}  // namespace
}  // namespace zerodrift::test
