#pragma once

#include <functional>
#include <map>
#include <span>
#include <vector>

#include "autograd/whole_chains.h"

namespace zerodrift {

// The gradient of one update: the left fold of one partial per pack. A partial sums its
// pack's rows from last to first, in chains counted from the last, so how the rows are cut into
// runs and calls changes no bit.
class Gradients {
 public:
  // `tied` is the embedding, if the output head shares it. Totals are kept for the trained
  // parameters that `owned` picks, or for all of them.
  Gradients(Device& device, const Parameters& parameters, ParameterId tied,
            const std::function<bool(ParameterId)>& owned = {});
  virtual ~Gradients() = default;

  bool trains(ParameterId id) const { return trained_[id]; }

  // Terms of parameters that are not trained are dropped.
  virtual void accumulate(std::span<const GradientTerm> terms);
  // One pack's part of an embedding's gradient.
  virtual void accumulate_rows(ParameterId table, int32_t pack, const Tensor& dy,
                               const RowLists& lists);
  // A micro-batch has added all that it has for the head, for a layer, or for the embedding.
  virtual void end_stage() {}

  // Ends the update's sums. Until the next clear(), totals() is the gradient.
  virtual void finish();
  void clear();

  // By ParameterId; absent where no total is kept.
  const std::vector<Tensor>& totals() const { return totals_; }

 protected:
  // A pack whose remaining rows will come in a later call.
  struct OpenPack {
    int64_t rows = 0;
    Tensor partial;
    Tensor chain;
    Tensor waiting_dy;  // see WeightGradient
    Tensor waiting_x;
  };

  // Appends to `sum` the chains of the pack's next run, and counts its rows. Rows that must wait
  // for the next call go into `waiting`, to be copied once `sum` has run.
  void cut_chains(const RowRun& run, OpenPack& pack, WeightGradient& sum,
                  std::vector<Copy>& waiting) const;
  // The two halves of accumulate(). regroup() drops frozen weights' terms, and passes the others
  // through WholeChains to `sum`.
  void regroup(std::span<const GradientTerm> terms, const WholeChains::Sum& sum);
  void add_to_totals(std::span<const GradientTerm> terms);
  bool holds_rows(ParameterId weight) const { return whole_chains_.holds(weight); }
  Device& device() const { return device_; }

 private:
  WeightGradient plan(const GradientTerm& term, std::vector<Copy>& waiting);

  Device& device_;
  std::vector<bool> trained_;
  std::vector<Tensor> totals_;
  WholeChains whole_chains_{device_};
  std::map<ParameterId, OpenPack> open_;
  // The lookups of a tied embedding fold apart from the head, or micro-batches would interleave
  // the two differently.
  ParameterId tied_;
  Tensor tied_lookups_;
};

}  // namespace zerodrift
