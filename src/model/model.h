#pragma once

#include <string>

#include "io/files.h"
#include "model/network.h"

namespace zerodrift {

// What a layer needs besides its input.
struct LayerContext {
  const TokenRows& rows;
  const Tensor& rope_table;
  const LayerKeys& keys;
  RouterObserver* observer = nullptr;
};

// The one forward pass, for sampler and learner alike. A Model holds no weights.
class Model {
 public:
  // `source` names the config in messages. With adapters, nothing else is trained.
  Model(std::string config_text, const std::string& source, const AdapterSpec& adapter = {});
  // Reads config.json, and the EOS ids of generation_config.json.
  static Model read(const Path& folder, const AdapterSpec& adapter = {});

  const ModelSpec& spec() const { return spec_; }
  const std::string& config_text() const { return config_text_; }
  const Parameters& parameters() const { return parameters_; }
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

  Tensor rope_table(Device& device, int64_t positions) const;
  KvCache empty_cache(Device& device, int64_t pages) const;

  // logits(leave(layer L-1(... layer 0(enter(embed(tokens))))))
  Var enter(const Pass& pass, const Var& embedded) const { return network_.enter(pass, embedded); }
  Var layer(const Pass& pass, int64_t index, const Var& h, const LayerContext& context) const;
  Var logits(const Pass& pass, const Var& h) const;

  // Only as much of a layer as puts these rows' keys and values in its cache.
  void store_keys(const Pass& pass, int64_t index, const Var& h, const LayerContext& context) const;

 private:
  Heads heads(const Pass& pass, int64_t index, const Var& h, const LayerContext& context) const;

  std::string config_text_;
  ModelSpec spec_;
  Parameters parameters_;
  Adapters adapters_;
  int64_t lowest_trained_layer_ = -1;
  ParameterId embedding_;
  ParameterId head_;
  Network network_;
};

}  // namespace zerodrift
