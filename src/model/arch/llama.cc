#include "model/arch/architectures.h"

namespace zerodrift {

ModelSpec read_llama(const ConfigReader& config) {
  ModelSpec spec = read_decoder(config, {});
  read_attention_bias(config, spec);
  spec.mlp_bias = config.flag("mlp_bias", false);
  return spec;
}

}  // namespace zerodrift
