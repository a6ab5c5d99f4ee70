// The quantised formats that checkpoints are released in, as config.json names them.
#pragma once

#include "model/config_reader.h"
#include "tensor/coding.h"

namespace zerodrift {

struct Quantization {
  Codebook codebook = Codebook::kNone;
  // The elements that share a scale. NF4's blocks run on from one row into the next.
  int64_t block_rows = 1;
  int64_t block_cols = 1;

  explicit operator bool() const { return codebook != Codebook::kNone; }
  const char* name() const;
  // Of a matrix with rows of this length. Its groups are the pieces that no block's edge cuts.
  Coding coding(int64_t cols) const;
};

// From a whole config.json. Throws InputError, naming it, for any other quantisation.
Quantization read_quantization(const ConfigReader& config);

// What `quantize_base nf4` does, and bitsandbytes unless a tensor's own record says otherwise.
Quantization standard_nf4();

}  // namespace zerodrift
