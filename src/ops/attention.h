#pragma once

#include <memory>
#include <vector>

#include "autograd/tape.h"

namespace zerodrift {

// Packed rows from any number of sequences: where each one sits, and where its keys go.
struct TokenRows {
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<QueryTile> tiles;
  std::vector<KvSlot> slots;

  // For the backward pass: the keys that these rows can see, and the rows' place among all rows
  // that have a key gradient.
  std::vector<KeySpan> spans;
  int64_t first_key_row = 0;

  int64_t size() const { return std::ssize(tokens); }

  // Appends at most kQueryTile tokens of the sequence whose page table is `pages`.
  void append(Indices more, int64_t position, const int32_t* pages);
};

// One layer's keys, and the sums of their gradients. Chunks run backward last first, so a chunk's
// own keys have their whole gradient as soon as it has added its part.
struct LayerKeys {
  struct Sums {
    int64_t rows = 0;
    Tensor dk;  // allocated by the first chunk to need them
    Tensor dv;
  };

  KvCache cache;
  std::shared_ptr<Sums> sums;
};

struct AttentionRule {
  float scale = 1;
  int64_t window = 0;
};

// Stores k and v, then attends causally. `rows` must outlive the tape.
Var attention(const Pass& pass, const Var& q, const Var& k, const Var& v, const TokenRows& rows,
              const LayerKeys& keys, const AttentionRule& rule);

}  // namespace zerodrift
