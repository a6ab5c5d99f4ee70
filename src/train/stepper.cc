#include "train/stepper.h"

#include <utility>

#include "train/batch_metrics.h"

namespace zerodrift {
namespace {

constexpr const char* kBatchesFile = "batches.jsonl";
constexpr int kMostAttempts = 8;

// The rollout went stale between the backward pass and the commit.
struct WentStale : std::exception {};

}  // namespace

GradedBatch::GradedBatch(std::shared_ptr<Batch> scored, const Options& options)
    : batch(std::move(scored)),
      rewards(total_rewards(batch->scores.value(), options)),
      advantages(zerodrift::advantages(batch->rollout.groups, rewards, options)) {}

void check_training_options(const Options& options, const ModelSpec& spec) {
  if (options.num_generations < 2) {
    fail("num_generations is {}, but a group needs at least 2 completions to compare",
         options.num_generations);
  }
  if (options.temperature == 0)
    fail("temperature is 0, so a group's completions would all be equal");
  token_filter(options, spec);
  check_objective(options, spec);
  static_cast<void>(RolloutSchedule(options));
}

Stepper::Stepper(const RunSetup& setup, RolloutSource source, RunLength length)
    : setup_(setup),
      length_(std::move(length)),
      own_crew_(setup.crew != nullptr ? nullptr : std::make_unique<LocalCrew>(setup)),
      crew_(setup.crew != nullptr ? *setup.crew : *own_crew_),
      pipeline_(setup.policy, crew_, setup.options, std::move(source), length_.total(),
                setup.stop) {}

std::vector<Example> Stepper::examples(const GradedBatch& graded, Range groups) const {
  const auto own = std::span(graded.batch->rollout.groups).subspan(groups.begin, groups.size());
  std::vector<Example> all;
  for (int64_t g = 0; g < groups.size(); ++g)
    all.push_back({&own[g], graded.advantages[groups.begin + g]});
  if (setup_.options.beta == 0) return all;

  const Filter filter = token_filter(setup_.options, setup_.policy.model().spec());
  const auto scores = crew_.score_reference({filter.vocabulary, filter.temperature}, own);
  for (size_t g = 0; g < all.size(); ++g) {
    for (const auto& completion : scores[g]) {
      std::vector<float>& logprobs = all[g].reference.emplace_back();
      for (const TokenScore& token : completion) logprobs.push_back(token.full_logprob);
    }
  }
  return all;
}

std::optional<StepResult> Stepper::try_step() {
  const Options& options = setup_.options;
  const GradedBatch graded(pipeline_.batch_for(steps_), options);
  Batch& batch = *graded.batch;
  const Range groups = pipeline_.schedule().groups_of(steps_);
  const auto sampled = std::span(batch.rollout.groups).subspan(groups.begin, groups.size());

  // Learn, and gate.
  Lesson lesson = crew_.learn(examples(graded, groups));
  const int64_t version = lesson.version;
  if (batch.rollout.policy_version == version) {
    try {
      batch.drift = check_logprobs(sampled, lesson.scores, version);
      check_ratios(lesson, options);
    } catch (const DriftError&) {
      // In a checkpoint, a rollout that a passing fault spoiled would trip every resume.
      pipeline_.cache().reset(pipeline_.cache().dropped());
      throw;
    }
  }

  // Commit, unless someone else has changed the weights meanwhile.
  const double learning_rate = length_.learning_rate(options, steps_);
  const auto check_fresh = [&] {
    if (!pipeline_.cache().reuse(batch.index)) throw WentStale();
  };
  pipeline_.finish_sampling();
  Digest digest;
  try {
    digest = crew_.commit({version + 1, steps_ + 1, learning_rate, check_fresh}, lesson.metrics);
  } catch (const VersionTaken&) {
    return std::nullopt;
  } catch (const WentStale&) {
    return std::nullopt;
  } catch (const RunError&) {
    // Likewise a wild reward, which would overflow the gradient after every resume.
    if (!batch.recorded) pipeline_.score_again(graded.batch);
    throw;
  }
  ++steps_;
  step_digest_ = digest.hex();

  const bool first_use = !std::exchange(batch.recorded, true);
  if (first_use) tokens_seen_ += count_tokens(batch.rollout.groups);
  Metrics& metrics = lesson.metrics;
  measure_batch(graded, groups, metrics);
  metrics.set("learning_rate", learning_rate);
  metrics.set("num_tokens", static_cast<double>(tokens_seen_));
  metrics.set("policy_lag", static_cast<double>(version - batch.rollout.policy_version));
  metrics.set("rollouts_dropped", static_cast<double>(pipeline_.cache().dropped()));
  return StepResult{steps_, version + 1, step_digest_,     graded,
                    groups, first_use,   std::move(lesson)};
}

StepResult Stepper::step() {
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    if (std::optional<StepResult> result = try_step()) return std::move(*result);
  }
  fail<RunError>("step {} was overtaken by other weight updates {} times in a row", steps_ + 1,
                 kMostAttempts);
}

Json Stepper::write_state(const Path& folder) {
  crew_.write_moments(folder);
  pipeline_.write_batches(folder / kBatchesFile, steps_);
  return {{"step", steps_},
          {"step_digest", step_digest_},
          {"tokens_seen", tokens_seen_},
          {"rollouts_dropped", pipeline_.cache().dropped()}};
}

void Stepper::read_state(const Path& folder, const Json& counters, int64_t version,
                         const std::string& digest) {
  crew_.restore(folder, version, digest);
  pipeline_.cache().reset(counters.at("rollouts_dropped"));
  pipeline_.read_batches(folder / kBatchesFile);
  step_digest_ = counters.at("step_digest");
  steps_ = counters.at("step");
  tokens_seen_ = counters.at("tokens_seen");
}

}  // namespace zerodrift
