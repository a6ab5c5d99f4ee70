#include "learn/learner.h"

#include <algorithm>
#include <numeric>

#include "learn/sweep.h"

namespace zerodrift {
namespace {

// Calls body(indices, micro-batch) over `chosen` groups, in order, merging those that fit.
template <class Body>
void for_micro_batches(std::span<const Group* const> all, std::span<const size_t> chosen,
                       bool feed_last, const WorkLimits& limits, const Body& body) {
  while (!chosen.empty()) {
    std::vector<const Group*> groups;
    int64_t rows = 0;
    for (const size_t index : chosen) {
      rows += MicroBatch::rows_of(*all[index], feed_last);
      const bool full = rows > limits.chunk_rows || std::ssize(groups) == limits.merged_groups;
      if (full && !groups.empty()) break;
      groups.push_back(all[index]);
    }
    body(chosen.first(groups.size()), MicroBatch(groups, feed_last, limits));
    chosen = chosen.subspan(groups.size());
  }
}

// Deals a micro-batch's scores out to its groups.
void deal(std::span<const TokenScore> scores, std::span<const size_t> indices,
          std::span<const Group* const> all, std::vector<GroupScores>& into) {
  for (const size_t index : indices) {
    into[index].clear();
    for (const Completion& completion : all[index]->completions) {
      const auto own = scores.first(completion.tokens.size());
      into[index].emplace_back(own.begin(), own.end());
      scores = scores.subspan(own.size());
    }
  }
}

void count_work(const MicroBatch& batch, const Sweep& sweep, WorkCounts& work) {
  ++work.micro_batches;
  work.chunks += std::ssize(batch.chunks);
  work.head_chunks += std::ssize(batch.head_chunks);
  work.splits_in_prompts += batch.splits_in_prompts;
  work.splits_in_completions += batch.splits_in_completions;
  work.recomputed_layers += sweep.recomputed_layers();
}

void measure_routers(const RouterTotals& routers, Metrics& metrics) {
  if (routers.decisions == 0) return;
  metrics.set("router/entropy", static_cast<double>(routers.entropy) / RouterTotals::kUnit /
                                    static_cast<double>(routers.decisions));
  for (const std::vector<int64_t>& load : routers.load) {
    if (load.empty()) continue;
    const auto experts = static_cast<double>(load.size());
    const double mean = static_cast<double>(std::reduce(load.begin(), load.end())) / experts;
    metrics.declare("router/load_imbalance", Fold::kMean)
        .add(static_cast<double>(*std::max_element(load.begin(), load.end())) / mean);
    metrics.declare("router/dead_experts", Fold::kMean)
        .add(static_cast<double>(std::count(load.begin(), load.end(), 0)) / experts);
  }
}

bool has_routers(const ModelSpec& spec) {
  return std::any_of(spec.layers.begin(), spec.layers.end(), std::mem_fn(&LayerSpec::sparse));
}

class Learner {
 public:
  Learner(const Runtime& runtime, const Options& options, std::span<const Example> examples)
      : runtime_(runtime),
        options_(options),
        examples_(examples),
        objective_(options, examples),
        filter_(token_filter(options, runtime.model.spec())),
        // The balance loss counts every token of a sequence, the last one too.
        balanced_(objective_.balance_weight() != 0 && has_routers(runtime.model.spec())) {
    for (const Example& example : examples) groups_.push_back(example.group);
    lesson_.scores.resize(examples.size());
    lesson_.trained_tokens = objective_.trained_tokens();
  }

  Lesson run(Gradients& gradients) {
    // A group whose gradient is zero is only scored: adding its partial would change no bit.
    std::vector<size_t> teaching;
    std::vector<size_t> idle;
    for (size_t i = 0; i < examples_.size(); ++i) {
      (objective_.teaches(examples_[i]) ? teaching : idle).push_back(i);
    }
    sweep_all(teaching, &gradients);
    sweep_all(idle, nullptr);
    gradients.finish();
    measure();
    return std::move(lesson_);
  }

 private:
  void sweep_all(std::span<const size_t> chosen, Gradients* gradients) {
    for_micro_batches(
        groups_, chosen, balanced_, runtime_.limits,
        [&](std::span<const size_t> indices, const MicroBatch& batch) {
          RouterLog routers(runtime_.model.spec(), batch, objective_.balance_weight());
          Sweep sweep(runtime_, batch, gradients, &routers);
          if (gradients == nullptr || objective_.needs_whole_completions()) {
            deal(sweep.score(filter_), indices, groups_, lesson_.scores);
          }
          if (gradients != nullptr) {
            deal(sweep.learn(filter_, token_loss(indices)), indices, groups_, lesson_.scores);
          }
          lesson_.routers.merge(routers.totals());
          count_work(batch, sweep, lesson_.work);
        });
  }

  Objective::Terms terms(size_t example, size_t completion) const {
    const GroupScores& known = lesson_.scores[example];
    return {objective_, examples_[example], completion,
            known.empty() ? std::span<const TokenScore>() : known[completion]};
  }

  Sweep::TokenLoss token_loss(std::span<const size_t> indices) const {
    std::vector<Objective::Terms> all;
    std::vector<int64_t> starts = {0};
    for (const size_t index : indices) {
      for (size_t c = 0; c < groups_[index]->completions.size(); ++c) {
        all.push_back(terms(index, c));
        starts.push_back(starts.back() + std::ssize(groups_[index]->completions[c].tokens));
      }
    }
    return [all, starts](int64_t token, const TokenScore& score) {
      const auto c = std::upper_bound(starts.begin(), starts.end(), token) - starts.begin() - 1;
      return all[c].gradient(token - starts[c], score);
    };
  }

  // In the order of the examples, whatever order they were run in.
  void measure() {
    Metrics& metrics = lesson_.metrics;
    for (size_t i = 0; i < examples_.size(); ++i) {
      for (size_t c = 0; c < lesson_.scores[i].size(); ++c) {
        terms(i, c).measure(lesson_.scores[i][c], metrics);
      }
    }
    measure_routers(lesson_.routers, metrics);
    if (!balanced_) return;
    const double balance = static_cast<double>(lesson_.routers.balance_loss) /
                           RouterTotals::kFineUnit / static_cast<double>(examples_.size());
    metrics.set("aux_loss", balance);
    metrics.declare("loss", Fold::kSum).add(options_.router_aux_loss_coef * balance);
  }

  const Runtime& runtime_;
  const Options& options_;
  std::span<const Example> examples_;
  Objective objective_;
  Filter filter_;
  bool balanced_;
  std::vector<const Group*> groups_;
  Lesson lesson_;
};

}  // namespace

std::vector<GroupScores> score(const Runtime& runtime, const Filter& filter,
                               std::span<const Group> groups) {
  std::vector<const Group*> all;
  for (const Group& group : groups) all.push_back(&group);
  std::vector<size_t> order(groups.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<GroupScores> scores(groups.size());
  for_micro_batches(all, order, false, runtime.limits,
                    [&](std::span<const size_t> indices, const MicroBatch& batch) {
                      deal(Sweep(runtime, batch, nullptr, nullptr).score(filter), indices, all,
                           scores);
                    });
  return scores;
}

Lesson learn(const Runtime& runtime, const Options& options, std::span<const Example> examples,
             Gradients& gradients) {
  return Learner(runtime, options, examples).run(gradients);
}

void check_objective(const Options& options, const ModelSpec& spec) {
  if (options.router_aux_loss_coef != 0 && !spec.moe.has_balance_loss) {
    fail("router_aux_loss_coef is {}, but {} has no balance loss; set it to 0",
         options.router_aux_loss_coef, spec.type);
  }
}

}  // namespace zerodrift
