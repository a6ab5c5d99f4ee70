#pragma once

#include <map>
#include <utility>
#include <vector>

#include "autograd/gradients.h"
#include "comm/team.h"
#include "plan/rank_layout.h"

namespace zerodrift {

// Gradients whose totals are spread over the learners. Each learner works on one group at a time,
// and a lower rank has an earlier group. A stage's partials go to their parameters' owners, who add
// them in rank order, which makes the same left fold as in one process.
class ShardedGradients : public Gradients {
 public:
  ShardedGradients(Communicator& communicator, Device& device, const Model& model,
                   const RankLayout& layout);

  void accumulate(std::span<const GradientTerm> terms) override;
  void accumulate_rows(ParameterId table, const Tensor& dy, const RowLists& lists) override;
  void end_stage() override;

  int64_t take_count() { return courier_.take_count(); }

  // A partial as its owner is told of it.
  struct Label {
    int32_t source = 0;  // the rank whose group it is
    ParameterId id = kNoParameter;
    int32_t holder = 0;
    std::vector<int32_t> rows;  // of an embedding's lookups; empty if the partial is dense
  };

 private:
  struct Partial : OpenGroup {
    std::vector<int32_t> table_rows;
  };

  int64_t rows_of(const Label& label) const;
  void fold(std::span<const Label> batch);

  int rank_;
  const Parameters& parameters_;
  const RankLayout& layout_;
  Team learners_;
  Courier courier_;
  std::map<std::pair<int32_t, ParameterId>, Partial> partials_;  // by source, then parameter
};

}  // namespace zerodrift
