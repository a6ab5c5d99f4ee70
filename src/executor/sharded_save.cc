#include "executor/sharded_save.h"

#include <algorithm>
#include <limits>
#include <set>

namespace zerodrift {
namespace {

// By stored tensor.
std::vector<int> choose_writers(std::span<const StoredTensor> tensors, const RankLayout& layout) {
  std::vector<int> writers(tensors.size(), -1);
  std::vector<int64_t> loads(layout.learners().size());
  for (const bool shared : {false, true}) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      std::set<int> owners;
      for (const ParameterView& part : tensors[i].parts) owners.insert(layout.owner(part.id));
      if ((owners.size() > 1) != shared) continue;
      writers[i] = shared ? static_cast<int>(std::ranges::min_element(loads) - loads.begin())
                          : *owners.begin();
      loads[writers[i]] += element_count(tensors[i].shape);
    }
  }
  return writers;
}

// Brings every writer the pieces of its tensors from their owners. The learners go in step: in wave
// i, each writer gets its i-th piece.
class Waves {
 public:
  Waves(const WorkerContext& context, const MasterWeights& master, std::span<const int> writers)
      : context_(context),
        master_(master),
        transport_(context.transport()),
        pieces_(context.layout.learners().size()) {
    for (size_t i = 0; i < writers.size(); ++i) {
      for (const ParameterView& part : master.storage().tensors()[i].parts) {
        for (int64_t p = 0; p * kPieceElements < part.size(); ++p) {
          pieces_[writers[i]].push_back({part.id, piece(p, kPieceElements, part.size())});
        }
      }
    }
  }

  // A ParameterSource, for this rank's pieces in their order.
  void read(ParameterId id, int64_t first, std::span<float> out) {
    const Piece& due = pieces_[context_.rank()].at(wave_);
    ZD_CHECK(due.id == id && due.elements == Range(first, first + std::ssize(out)));
    const Tensor arrived = next_wave();
    arrived ? context_.device().download(arrived, out) : master_.source()(id, first, out);
  }

  // Serves the writers that have more to come.
  void finish() {
    for (const std::vector<Piece>& pieces : pieces_) {
      while (wave_ < pieces.size()) next_wave();
    }
  }

 private:
  struct Piece {
    ParameterId id = kNoParameter;
    Range elements;
  };

  // Returns this rank's piece, if that has come from another.
  Tensor next_wave() {
    Tensor arrived;
    try {
      std::vector<TensorMessage> sends;
      std::vector<TensorMessage> receives;
      for (int writer = 0; writer < std::ssize(pieces_); ++writer) {
        if (wave_ >= pieces_[writer].size()) continue;
        const auto [id, elements] = pieces_[writer][wave_];
        const int owner = context_.layout.owner(id);
        // Every rank can read a frozen parameter from the model's files.
        if (owner == writer || !context_.model().parameters()[id].trained) continue;
        if (owner == context_.rank())
          sends.push_back({writer, master_.held(id).elements(elements)});
        if (writer != context_.rank()) continue;
        arrived = context_.device().empty(1, elements.size());
        receives.push_back({owner, arrived});
      }
      transport_.exchange(sends, receives);
    } catch (const std::exception& error) {
      context_.communicator.abort(error.what());
    }
    ++wave_;
    return arrived;
  }

  const WorkerContext& context_;
  const MasterWeights& master_;
  TensorTransport transport_;
  std::vector<std::vector<Piece>> pieces_;  // by writer
  size_t wave_ = 0;
};

}  // namespace

WrittenFiles with_digests(const Path& folder, TensorIndex index) {
  std::set<std::string> names;
  for (const TensorIndexEntry& entry : index) names.insert(entry.file);
  WrittenFiles written{std::move(index)};
  for (const std::string& name : names) {
    written.digests.push_back({name, file_digest(folder / name)});
  }
  return written;
}

TensorIndex write_model_shard(const WorkerContext& context, const MasterWeights& master,
                              const Path& folder) {
  const std::vector<int> writers = choose_writers(master.storage().tensors(), context.layout);
  Waves waves(context, master, writers);
  TensorIndex index;
  try {
    std::vector<TensorToWrite> all = master.to_write(std::bind_front(&Waves::read, &waves), false);
    std::vector<TensorToWrite> own;
    for (size_t i = 0; i < all.size(); ++i) {
      // Rank 0 writes the tensors that are only carried along.
      if ((i < writers.size() ? writers[i] : 0) == context.rank()) own.push_back(std::move(all[i]));
    }
    const std::string name =
        fmt::format("model-{:05}-of-{:05}", context.rank() + 1, context.layout.learners().size());
    if (!own.empty()) index = write_tensors(folder, name, own, std::numeric_limits<int64_t>::max());
  } catch (const std::exception&) {
    waves.finish();
    throw;
  }
  waves.finish();
  return index;
}

}  // namespace zerodrift
