#pragma once

#include <vector>

#include "autograd/gradients.h"
#include "policy/policy_store.h"

namespace zerodrift {

// Gradient clipping and AdamW, as PyTorch defines them, on the FP32 master weights.
class AdamW {
 public:
  AdamW(Device& device, const Parameters& parameters, const Options& options);

  struct Proposal {
    PreparedUpdate update;  // its commit also moves the moments, and clears the gradients
    double gradient_norm = 0;
    double update_norm = 0;
  };

  // Works out update number `step`, from 1, and writes nothing. Throws RunError if the gradient or
  // any result is not finite.
  Proposal propose(const Master& master, const Gradients& gradients, double learning_rate,
                   int64_t step) const;

  void write(const Path& folder) const;
  void read(const Path& folder) const;

 private:
  Device& device_;
  const Parameters& parameters_;
  const Options& options_;
  std::vector<ParameterId> trained_;  // in name order, like the next two
  std::vector<Tensor> first_moments_;
  std::vector<Tensor> second_moments_;
};

}  // namespace zerodrift
