#pragma once

#include <memory>
#include <vector>

#include "autograd/tape.h"

namespace zerodrift {

// A pass's rows as the attention kernels take them: their tiles, and where their keys go.
struct PagedRows {
  std::vector<QueryTile> tiles;
  std::vector<KvSlot> slots;

  // For the backward pass: the keys that these rows can see, and the rows' place among all rows
  // that have a key gradient.
  std::vector<KeySpan> spans;
  int64_t first_key_row = 0;

  int64_t size() const { return tiles.empty() ? 0 : tiles.back().rows.end; }

  // Appends at most kQueryTile positions of the sequence whose page table is `pages`.
  void append(Range positions, const int32_t* pages);
};

// One layer's keys and values, and their gradients so far. Chunks run backward last first, so a
// chunk's own keys have their whole gradient as soon as it has added its part.
struct LayerKeys {
  KvCache cache;
  int64_t gradient_rows = 0;
  Tensor dk;  // allocated by the first chunk to need them
  Tensor dv;
};

struct AttentionRule {
  float scale = 1;
  int64_t window = 0;  // keys that a query sees, its own included; 0 for all
};

// Stores k and v, then attends causally. `keys` and the page tables must outlive the tape. `sinks`
// is a logit for each head; see Sinks.
Var attention(const Pass& pass, const Var& q, const Var& k, const Var& v, PagedRows rows,
              LayerKeys& keys, const AttentionRule& rule, ParameterId sinks = kNoParameter);

}  // namespace zerodrift
