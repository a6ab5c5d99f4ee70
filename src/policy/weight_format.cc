#include "policy/weight_format.h"

namespace zerodrift {

WeightFormat weight_format(const Parameter& parameter, Precision precision,
                           const StoredForm& stored) {
  const bool narrow = precision == Precision::kBfloat16 || stored.bfloat16;
  return narrow && parameter.role == Role::kMatrix ? WeightFormat::kBfloat16
                                                   : WeightFormat::kFloat32;
}

DType transfer_dtype(const Parameter& parameter, Precision precision) {
  return weight_format(parameter, precision) == WeightFormat::kBfloat16 ? DType::kBfloat16
                                                                        : DType::kFloat32;
}

int64_t weight_bytes(const Device& device, const Parameter& parameter, Precision precision,
                     const StoredForm& stored) {
  if (!parameter.is_matrix())
    return round_up(parameter.size() * size_of(DType::kFloat32), Arena::kAlignment);
  const auto bytes_of = [&](const Packed& plain) {
    return round_up(device.packed_bytes(plain.outputs, plain.inputs, plain.format),
                    Arena::kAlignment);
  };
  const Packed matrix{nullptr, parameter.rows, parameter.cols,
                      weight_format(parameter, precision, stored), stored.coding};
  return matrix.coding ? bytes_of(matrix.code_matrix()) + bytes_of(matrix.scale_matrix())
                       : bytes_of(matrix);
}

Weight empty_weight(Device& device, const Parameter& parameter, Precision precision,
                    const StoredForm& stored) {
  if (!parameter.is_matrix()) return {Packed(), device.empty(1, parameter.cols)};
  return {device.empty_packed(parameter.rows, parameter.cols,
                              weight_format(parameter, precision, stored), stored.coding)};
}

Weight absent_weight(const Parameter& parameter) {
  return {{nullptr, parameter.rows, parameter.cols}};
}

void pack_weights(Device& device, std::span<const ParameterId> ids, std::span<const Tensor> values,
                  const Weights& weights) {
  std::vector<Packing> packings;
  for (size_t i = 0; i < ids.size(); ++i) {
    const Weight& weight = weights[ids[i]];
    if (weight.vector) {
      device.copy(values[i], weight.vector);
    } else {
      packings.push_back({device.cast(values[i], DType::kFloat32), weight.matrix});
    }
  }
  device.pack(packings);
}

}  // namespace zerodrift
