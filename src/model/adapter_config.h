// What describes an adapter: the options, or a folder's adapter_config.json.
#pragma once

#include "model/model.h"
#include "zerodrift/options.h"

namespace zerodrift {

bool holds_adapter(const Path& folder);

// The model in `folder`, with new adapters if the options ask for them; or, if the folder holds an
// adapter, its base with that adapter. Reads no weights.
Model read_model(const Path& folder, const Options& options);

// Writes adapter_config.json, and beside it the digest of the base's weights.
void write_adapter_config(const Path& folder, const Model& model, const Digest& base);

// Throws InputError if the adapter in `folder` records another base than one with this digest.
void check_adapter_base(const Path& folder, const Model& model, const Digest& base);

}  // namespace zerodrift
