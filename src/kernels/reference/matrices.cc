#include "kernels/reference/reference_device.h"

namespace zerodrift {
namespace {

// Packed matrices stay row-major.
float plain_element(const Buffer& data, WeightFormat format, int64_t index) {
  return format == WeightFormat::kFloat32
             ? reinterpret_cast<const float*>(data.get())[index]
             : math::from_bfloat16(reinterpret_cast<const uint16_t*>(data.get())[index]);
}

float element(const Packed& matrix, int64_t output, int64_t input) {
  const int64_t index = output * matrix.inputs + input;
  const Coding coding = matrix.coding;
  if (!coding) return plain_element(matrix.buffer, matrix.format, index);
  const auto* codes = reinterpret_cast<const uint8_t*>(matrix.buffer.get());
  const int code = coding.bits() == 8 ? codes[index] : codes[index / 2] >> index % 2 * 4 & 15;
  const float weight = kLevels.of(coding.codebook)[code] *
                       plain_element(matrix.scales, matrix.scale_format(), index / coding.group);
  return matrix.format == WeightFormat::kFloat32 ? weight : math::round_bfloat16(weight);
}

// A chain's i-th row, counted from the last.
float chain_term(const Chain& chain, const Tensor& waiting, const Tensor& rows, int64_t i,
                 int64_t column) {
  if (!rows) return 1;
  return i < chain.waiting ? waiting.row(kMmaDepth - 1 - i)[column]
                           : rows.row(chain.rows.end - 1 - (i - chain.waiting))[column];
}

void sum_element(Arithmetic arithmetic, const WeightGradient& sum, int64_t n, int64_t k) {
  float partial = sum.partial ? sum.partial.row(n)[k] : 0.0F;
  for (const Chain& chain : sum.chains) {
    const float c = reference_chain(
        arithmetic, chain.resumes ? sum.chain.row(n)[k] : 0.0F, {0, chain.terms()},
        [&](int64_t i) { return chain_term(chain, sum.waiting_dy, sum.dy, i, n); },
        [&](int64_t i) { return chain_term(chain, sum.waiting_x, sum.x, i, k); });
    if (chain.suspends) {
      sum.chain.row(n)[k] = c;
      continue;
    }
    const float p = chain.follows ? partial + c : c;
    if (chain.closes_pack) {
      sum.total.row(n)[k] += p;
    } else {
      partial = p;
    }
  }
  if (sum.partial) sum.partial.row(n)[k] = partial;
}

}  // namespace

std::string ReferenceDevice::name() const { return "reference"; }

int64_t ReferenceDevice::packed_bytes(int64_t outputs, int64_t inputs, WeightFormat format) const {
  return outputs * inputs * (format == WeightFormat::kFloat32 ? 4 : 2);
}

void ReferenceDevice::pack(std::span<const Packing> packings) {
  for (const auto& [source, target, first_row] : packings) {
    const float* values = source.data();
    const int64_t first = first_row * target.inputs;
    if (target.format == WeightFormat::kFloat32) {
      std::copy_n(source.address(), source.bytes(), target.buffer.get() + first * sizeof(float));
    } else {
      std::transform(values, values + source.size(),
                     reinterpret_cast<uint16_t*>(target.buffer.get()) + first, math::to_bfloat16);
    }
  }
}

void ReferenceDevice::lookup(const Packed& table, Indices rows, const Tensor& out) {
  for (int64_t r = 0; r < out.rows(); ++r) {
    for (int64_t k = 0; k < table.inputs; ++k) out.row(r)[k] = element(table, rows[r], k);
  }
}

void ReferenceDevice::linear(std::span<const Product> products, Precision precision) {
  for (const Product& p : products) {
    ZD_CHECK(!p.adds);
    for (int64_t r = 0; r < p.x.rows(); ++r) {
      for (int64_t n = 0; n < p.weight->outputs; ++n) {
        const float sum = chains(
            arithmetic(p.weight->format), kNothing, {0, p.weight->inputs}, kChainLength,
            [&](int64_t k) { return p.x.row(r)[k]; },
            [&](int64_t k) { return element(*p.weight, n, k); });
        p.y.row(r)[n] = scalar::rounded(p.bias ? sum + p.bias.data()[n] : sum, precision);
      }
    }
  }
}

void ReferenceDevice::linear_backward(std::span<const Product> products, bool onto) {
  for (const Product& p : products) {
    for (int64_t r = 0; r < p.x.rows(); ++r) {
      for (int64_t k = 0; k < p.weight->inputs; ++k) {
        p.x.row(r)[k] = chains(
            arithmetic(p.weight->format), onto ? p.x.row(r)[k] : kNothing, {0, p.weight->outputs},
            kChainLength, [&](int64_t n) { return p.y.row(r)[n]; },
            [&](int64_t n) { return element(*p.weight, n, k); });
      }
    }
  }
}

void ReferenceDevice::weight_gradient(std::span<const WeightGradient> sums) {
  for (const WeightGradient& sum : sums) {
    const Arithmetic rule = sum.dy ? arithmetic() : Arithmetic::kPortable;
    for (int64_t n = 0; n < sum.total.rows(); ++n) {
      for (int64_t k = 0; k < sum.total.cols(); ++k) sum_element(rule, sum, n, k);
    }
  }
}

}  // namespace zerodrift
