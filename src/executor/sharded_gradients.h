#pragma once

#include <future>
#include <map>
#include <utility>
#include <vector>

#include "autograd/gradients.h"
#include "executor/worker_context.h"

namespace zerodrift {

// Gradients whose totals are spread over the learners. Each learner works on one pack at a time.
// At the end of a stage, the partials go to their parameters' owners, who add them in the order of
// the packs. That makes the same left fold as in one process. If the plan has room for it, another
// thread does that while the next stage runs.
class ShardedGradients : public Gradients {
 public:
  // `transport` must be on Channel::kGradients.
  ShardedGradients(const WorkerContext& context, TensorTransport& transport);

  void accumulate(std::span<const GradientTerm> terms) override;
  void accumulate_rows(ParameterId table, int32_t pack, const Tensor& dy,
                       const RowLists& lists) override;
  // Collective among the learners.
  void end_stage() override;
  void finish() override;

 private:
  // A partial as its owner is told of it.
  struct Label {
    int32_t pack = 0;
    ParameterId id = kNoParameter;
    int32_t holder = 0;
    std::vector<int32_t> rows;  // of an embedding's lookups; empty if the partial is dense
  };

  struct Partial : OpenPack {
    std::vector<int32_t> table_rows;
  };

  using Partials = std::map<std::pair<ParameterId, int32_t>, Partial>;  // by parameter, then pack

  bool joins_total_at_once(const GradientTerm& term) const;
  void add_to_partials(std::span<const GradientTerm> terms);
  int64_t rows_of(const Label& label) const;
  void fold_stage(Partials partials);
  void fold(std::span<const Label> batch, Partials& partials);

  int rank_;
  const Parameters& parameters_;
  const RankLayout& layout_;
  ProcessGroup learners_;
  TensorTransport& transport_;
  Communicator& communicator_;
  bool overlaps_;
  Partials partials_;
  std::future<void> folding_;  // last, since its thread uses the others until it is destroyed
};

}  // namespace zerodrift
