#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensor/tensor.h"

namespace zerodrift {

// An index into a model's list of parameters.
using ParameterId = int32_t;
inline constexpr ParameterId kNoParameter = -1;

enum class Role : uint8_t {
  kMatrix,
  kFullMatrix,  // never narrowed to BF16
  kGain,
  kBias,
  kVector,  // any other: it is held like a bias, but weight decay reaches it
};

// One matrix or vector. Each projection of each expert is a parameter of its own.
struct Parameter {
  std::string name;
  int64_t rows = 1;
  int64_t cols = 1;
  Role role = Role::kMatrix;
  bool trained = true;
  bool starts_at_zero = false;
  bool adapter = false;  // a LoRA factor, which the model's own files do not hold
  int64_t layer = -1;    // or -1 outside the layers
  int64_t expert = -1;   // or -1 outside the routed experts
  int64_t experts = 0;   // how many its layer has, if it is a routed expert's
  // Above 0 for the vector of a depthwise convolution, which holds every channel's first tap, then
  // every channel's second. Files hold it as [channels, 1, taps].
  int64_t taps = 0;
  bool buffer = false;  // transformers does not count it among the parameters

  int64_t size() const { return rows * cols; }
  bool is_matrix() const { return role == Role::kMatrix || role == Role::kFullMatrix; }
  // What may stay quantised: neither a router nor an adapter, the embedding or the head.
  bool is_projection() const { return role == Role::kMatrix && layer >= 0 && !adapter; }
};

// A parameter in the form that kernels read.
struct Weight {
  Packed matrix;
  Tensor vector;
};

// Both are indexed by ParameterId.
using Parameters = std::vector<Parameter>;
using Weights = std::vector<Weight>;

}  // namespace zerodrift
