// A mixer is the one step of a layer in which rows meet, such as attention. It owns whatever it
// must remember of earlier rows. The generator, the learner and the planner know that state only
// through the interfaces here.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "model/scope.h"
#include "model/spec.h"

namespace zerodrift {

// The rows of one pass, from any number of sequences, packed without padding.
struct TokenRows {
  // At most kQueryTile consecutive positions of one sequence.
  struct Tile {
    int32_t sequence = 0;
    Range positions;
    Range rows;
  };

  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<Tile> tiles;

  int64_t size() const { return std::ssize(tokens); }
  // Appends a sequence's tokens from `position` on.
  void append(int32_t sequence, int64_t position, Indices more);
};

// What one layer's mixer remembers.
class MixerState {
 public:
  virtual ~MixerState() = default;
};

// --- Generation: sequences come and go, and each grows a few positions at a time. ---

struct CacheCapacity {
  int64_t sequences = 0;  // that have a state at once; they are numbered below this
  int64_t rows = 0;       // in one pass
  int64_t pages = 0;      // of kPageSize positions, for a state that grows with its sequence
};

// The states of many sequences, in memory that is allocated once. An unused number is a sequence
// that has run nothing.
class SequenceCache : public MixerState {
 public:
  // Gives the unused `child` the state of `parent`. The two share memory until one of them grows.
  virtual void fork(int32_t parent, int32_t child) = 0;
  // Makes room for the sequence's next positions. False if there is none until others release some.
  virtual bool reserve(int32_t sequence, Range positions) = 0;
  virtual void release(int32_t sequence) = 0;
};

// --- Training: all sequences are known beforehand, and run in chunks of consecutive rows. ---

// A prompt, or a completion that continues one. A prompt's completions follow it.
struct BatchSequence {
  Range rows;           // of the micro-batch
  int32_t parent = -1;  // the prompt's index
};

// The largest micro-batch that a plan allows for.
struct BatchShape {
  int64_t groups = 0;
  int64_t prompt_length = 0;  // at most
  int64_t completions = 0;    // in a group
  int64_t completion_rows = 0;
  int64_t rows = 0;
  int64_t chunk_rows = 0;  // at most
};

struct TrainingBytes {
  int64_t state = 0;     // from the forward pass until the layer's backward pass ends
  int64_t gradient = 0;  // what later chunks pass to earlier ones during that backward pass
};

// The most pages that prompts up to `longest` take, with sequences that each add `more` positions
// and share their prompt's full pages.
int64_t most_pages(int64_t longest, int64_t more, int64_t prompts, int64_t sequences);

// Cosines and sines, for each distinct RoPE of a model.
using RopeTables = std::map<const RopeSpec*, Tensor>;

struct MixerContext {
  const TokenRows& rows;
  MixerState& state;  // made by the same mixer; it must outlive the tape, like `rows`
  const RopeTables& rope;
};

class Mixer {
 public:
  virtual ~Mixer() = default;

  // Mixes each row with the earlier rows of its sequence, and adds it to the state. A row's result
  // must not depend on how rows are cut into passes. Backward, chunks run last first.
  virtual Var forward(const Pass& pass, const Var& x, const MixerContext& context) const = 0;
  // Only as much of forward() as later rows need: it adds to the state, and has no output.
  virtual void update_state(const Pass& pass, const Var& x, const MixerContext& context) const = 0;

  virtual std::unique_ptr<SequenceCache> make_cache(Device& device, Precision precision,
                                                    const CacheCapacity& capacity) const = 0;
  virtual int64_t cache_bytes(Precision precision, const CacheCapacity& capacity) const = 0;

  // Tiles of the rows that use this state name their sequence by its index in `sequences`.
  virtual std::unique_ptr<MixerState> make_training_state(
      Device& device, Precision precision, std::span<const BatchSequence> sequences) const = 0;
  virtual TrainingBytes training_bytes(Precision precision, const BatchShape& shape) const = 0;
};

// Declares the parameters of the layer's mixer in `layer`.
std::unique_ptr<const Mixer> make_mixer(const Scope& layer, const ModelSpec& model,
                                        const MixerSpec& spec);

}  // namespace zerodrift
