#include "train/stepper.h"

#include <utility>

#include "train/batch_metrics.h"

namespace zerodrift {
namespace {

constexpr const char* kRolloutsFile = "rollouts.json";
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
      gradients_(setup.policy.device(), setup.policy.model().parameters(),
                 setup.policy.model().tied_embedding()),
      optimizer_(setup.policy.device(), setup.policy.model().parameters(), setup.options),
      pipeline_(setup.policy, setup.options, setup.limits, std::move(source), length_.total(),
                setup.stop) {}

std::vector<Example> Stepper::examples(const GradedBatch& graded, Range groups) const {
  const auto own = std::span(graded.batch->rollout.groups).subspan(groups.begin, groups.size());
  std::vector<Example> all;
  for (int64_t g = 0; g < groups.size(); ++g)
    all.push_back({&own[g], graded.advantages[groups.begin + g]});
  if (setup_.options.beta == 0) return all;

  const Model& model = setup_.policy.model();
  const Runtime runtime{setup_.policy.device(), model, *setup_.reference, setup_.limits,
                        &setup_.stop};
  Filter unfiltered = token_filter(setup_.options, model.spec());
  unfiltered = {unfiltered.vocabulary, unfiltered.temperature};
  const std::vector<GroupScores> scores = score(runtime, unfiltered, own);
  for (size_t g = 0; g < all.size(); ++g) {
    for (const auto& completion : scores[g]) {
      std::vector<float>& logprobs = all[g].reference.emplace_back();
      for (const TokenScore& token : completion) logprobs.push_back(token.full_logprob);
    }
  }
  return all;
}

std::optional<StepResult> Stepper::try_step() {
  PolicyStore& policy = setup_.policy;
  const Options& options = setup_.options;
  const GradedBatch graded(pipeline_.batch_for(steps_), options);
  Batch& batch = *graded.batch;
  const Range groups = pipeline_.schedule().groups_of(steps_);
  const auto sampled = std::span(batch.rollout.groups).subspan(groups.begin, groups.size());

  // Learn, and gate.
  if (!std::exchange(gradients_clear_, false)) gradients_.clear();
  auto snapshot = policy.snapshot();
  const int64_t version = snapshot->version;
  Lesson lesson = learn({policy.device(), policy.model(), *snapshot, setup_.limits, &setup_.stop},
                        options, examples(graded, groups), gradients_);
  snapshot = nullptr;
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
  Digest digest;
  try {
    digest = policy.apply_weight_update(version + 1, [&](const Master& master) {
      if (!pipeline_.cache().reuse(batch.index)) throw WentStale();
      AdamW::Proposal proposal = optimizer_.propose(master, gradients_, learning_rate, steps_ + 1);
      lesson.metrics.set("grad_norm", proposal.gradient_norm);
      lesson.metrics.set("update_l2", proposal.update_norm);
      return std::move(proposal.update);
    });
  } catch (const VersionTaken&) {
    return std::nullopt;
  } catch (const WentStale&) {
    return std::nullopt;
  }
  gradients_clear_ = true;
  ++steps_;

  const bool first_use = !std::exchange(batch.recorded, true);
  if (first_use) tokens_seen_ += count_tokens(batch.rollout.groups);
  Metrics& metrics = lesson.metrics;
  measure_batch(graded, groups, metrics);
  metrics.set("learning_rate", learning_rate);
  metrics.set("num_tokens", static_cast<double>(tokens_seen_));
  metrics.set("policy_lag", static_cast<double>(version - batch.rollout.policy_version));
  metrics.set("rollouts_dropped", static_cast<double>(pipeline_.cache().dropped()));
  return StepResult{steps_, version + 1, digest.hex(),     graded,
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
  optimizer_.write(folder);
  write_file(folder / kRolloutsFile, json_line(pipeline_.state(steps_)));
  return {{"step", steps_}, {"tokens_seen", tokens_seen_}};
}

void Stepper::read_state(const Path& folder, const Json& counters) {
  optimizer_.read(folder);
  pipeline_.restore(read_json(folder / kRolloutsFile));
  steps_ = counters.at("step");
  tokens_seen_ = counters.at("tokens_seen");
}

}  // namespace zerodrift
