#pragma once

#include <optional>
#include <set>
#include <string>

#include "io/files.h"
#include "model/block.h"

namespace zerodrift {

// The one forward pass, for generator and learner alike. A Model holds no weights.
class Model {
 public:
  // `source` names the config in messages. With adapters, nothing else is trained.
  Model(const std::string& config_text, const std::string& source, const AdapterSpec& adapter = {});
  Model(std::string config_text, ModelSpec spec, const AdapterSpec& adapter = {});
  // Reads config.json, and the EOS ids of generation_config.json.
  static Model read(const Path& folder, const AdapterSpec& adapter = {});

  // Applies `quantize_base`, if it is set. NF4 files stay as they are.
  void quantize_base(const std::optional<std::string>& format);
  // Whether its projections are rounded to NF4 as they are read.
  bool quantizes_base() const { return quantizes_base_; }
  bool is_stored_in_nf4() const { return spec_.quantization.codebook == Codebook::kNf4; }

  const ModelSpec& spec() const { return spec_; }
  const std::string& config_text() const { return config_text_; }
  const Parameters& parameters() const { return parameters_; }
  std::vector<ParameterId> trained_parameters() const;
  const Adapters& adapters() const { return adapters_; }
  // The backward pass can stop after this layer; -1 if it must reach the embedding.
  int64_t lowest_trained_layer() const { return lowest_trained_layer_; }
  int64_t layers() const { return std::ssize(spec_.layers); }
  ParameterId embedding() const { return embedding_; }
  ParameterId head() const { return head_; }
  ParameterId tied_embedding() const { return spec_.tied ? embedding_ : kNoParameter; }

  // The stages are kEntry, each layer, and then layers(): the head.
  static constexpr int64_t kEntry = -1;
  std::vector<ParameterId> parameters_of(int64_t stage) const;

  // For positions below `positions`.
  RopeTables rope_tables(Device& device, int64_t positions) const;
  int64_t rope_bytes(int64_t positions) const;

  // The forward pass is logits(block L-1(... block 0(enter(embed(tokens))))).
  Var enter(const Pass& pass, const Var& embedded) const { return network_.enter(pass, embedded); }
  const Block& block(int64_t layer) const { return network_.blocks[layer]; }
  Var logits(const Pass& pass, const Var& h) const;

 private:
  std::set<const RopeSpec*> ropes() const;

  std::string config_text_;
  ModelSpec spec_;
  Parameters parameters_;
  Adapters adapters_;
  int64_t lowest_trained_layer_ = -1;
  bool quantizes_base_ = false;
  ParameterId embedding_;
  ParameterId head_;
  Network network_;
};

}  // namespace zerodrift
