#include "kernels/device.h"

#include <utility>

#include "base/text.h"
#include "kernels/cpu/targets.h"
#include "kernels/cuda/make_cuda_device.h"
#include "kernels/mma_probe.h"
#include "kernels/reference/reference_device.h"

namespace zerodrift {
namespace {

// NVIDIA does not specify what tensor cores compute, so each GPU has to show it.
Arithmetic identify_tensor_cores(Device& gpu) {
  const std::vector<MmaCase> cases = probing_mma_cases();
  const std::vector<float> results = run_mma_cases(gpu, cases);
  std::vector<std::string> misses;
  for (const Arithmetic known : kMmaArithmetics) {
    const size_t count = mismatches(known, cases, results).size();
    if (count == 0) return known;
    misses.push_back(fmt::format("{} differ from {}'s", count, name_of(known)));
  }
  fail(
      "this GPU's tensor cores have an unknown arithmetic (of {} test sums, {}); use arithmetic "
      "portable",
      kProbeCases, format_list(misses));
}

std::shared_ptr<Device> probed(std::shared_ptr<Device> gpu) {
  if (!gpu->uses_tensor_cores()) return gpu;
  if (const Arithmetic own = identify_tensor_cores(*gpu); own != gpu->arithmetic()) {
    fail("arithmetic is '{}', but this GPU's tensor cores compute '{}'; device cpu emulates either",
         name_of(gpu->arithmetic()), name_of(own));
  }
  return gpu;
}

}  // namespace

Tensor Device::empty(int64_t rows, int64_t cols, DType dtype) {
  return {allocate(rows * cols * size_of(dtype)), rows, cols, dtype};
}

Buffer Device::allocate_pinned(int64_t bytes) {
  const auto memory = std::make_shared<std::vector<std::byte>>(bytes);
  return {memory, memory->data()};
}

// The kernel hashes 32-bit words. BF16 rows of an even width are read as such, two values to a
// word. Others are widened, since a slice of them may begin in the middle of a word.
std::vector<Digest> Device::digests(std::span<const Tensor> tensors) {
  std::vector<Digest> result;
  std::vector<Tensor> words;
  const auto hash_words = [&] {
    if (words.empty()) return;
    const std::vector<Digest> all = leaf_digests(words);
    std::span<const Digest> leaves = all;
    for (const Tensor& tensor : std::exchange(words, {})) {
      const int64_t count = ceil_div(tensor.size(), kLeafSize);
      result.push_back(Digest::of(std::as_bytes(leaves.first(count))));
      leaves = leaves.subspan(count);
    }
  };
  for (const Tensor& tensor : tensors) {
    if (tensor.dtype() == DType::kBfloat16 && tensor.cols() % 2 != 0) {
      words.push_back(cast(tensor, DType::kFloat32));
      hash_words();  // so that only one widened copy exists at a time
    } else {
      words.emplace_back(Buffer(Buffer(), tensor.address()), 1, tensor.bytes() / 4);
    }
  }
  hash_words();
  return result;
}

void Device::copy_all(std::span<const Copy> copies) {
  for (const auto& [from, to] : copies) copy(from, to);
}

Tensor Device::cast(const Tensor& tensor, DType dtype) {
  if (!tensor || tensor.dtype() == dtype) return tensor;
  Tensor converted = empty(tensor.rows(), tensor.cols(), dtype);
  convert(tensor, converted);
  return converted;
}

Tensor Device::zeros(int64_t rows, int64_t cols) {
  Tensor tensor = empty(rows, cols);
  clear(tensor);
  return tensor;
}

Tensor Device::from_host(std::span<const float> values, int64_t cols) {
  Tensor tensor = empty(std::ssize(values) / cols, cols);
  upload(values, tensor);
  return tensor;
}

std::vector<float> Device::to_host(const Tensor& tensor) {
  std::vector<float> values(tensor.size());
  download(tensor, values);
  return values;
}

Packed Device::empty_packed(int64_t outputs, int64_t inputs, WeightFormat format, Coding coding) {
  ZD_CHECK(!coding || (coding.can_be_packed() && inputs % coding.group == 0));
  const auto room_for = [&](const Packed& plain) {
    return allocate(packed_bytes(plain.outputs, plain.inputs, plain.format));
  };
  Packed matrix{nullptr, outputs, inputs, format, coding};
  matrix.buffer = room_for(coding ? matrix.code_matrix() : matrix);
  if (coding) matrix.scales = room_for(matrix.scale_matrix());
  return matrix;
}

void Device::pack_host_rows(const void* elements, const Packed& target, Range rows) {
  auto* bytes = static_cast<std::byte*>(const_cast<void*>(elements));
  Packing packing{{Buffer(Buffer(), bytes), rows.size(), target.inputs}, target, rows.begin};
  if (!shares_host_memory()) {
    packing.source = empty_like(packing.source);
    upload_bytes({bytes, static_cast<size_t>(packing.source.bytes())}, packing.source);
  }
  pack({&packing, 1});
}

void Device::pack_rows(std::span<const float> values, const Packed& target, Range rows) {
  ZD_CHECK(!target.coding && std::ssize(values) >= rows.size() * target.inputs);
  pack_host_rows(values.data(), target, rows);
}

void Device::pack_rows(const QuantizedValues& values, const Packed& target, Range rows) {
  ZD_CHECK(values.coding == target.coding);
  pack_rows(values.scales, target.scale_matrix(), rows);
  pack_host_rows(values.codes.data(), target.code_matrix(), rows);
}

// Both profiles run the same kernels.
Arithmetic native_arithmetic() {
  return identify_tensor_cores(*make_cuda_device(kMmaArithmetics.front()));
}

std::vector<std::string> cpu_devices() {
  std::vector<std::string> names;
  for (const CpuTarget& target : cpu_targets()) names.push_back(target.name);
  return names;
}

std::shared_ptr<Device> make_device(const std::string& kind, int threads, Arithmetic arithmetic) {
  if (kind == "cuda") return probed(make_cuda_device(arithmetic));
  for (const CpuTarget& target : cpu_targets()) {
    if (kind == "cpu" || kind == target.name) return target.make(threads, arithmetic);
  }
  if (kind == "cpu" || kind == "reference") return std::make_shared<ReferenceDevice>(arithmetic);
  fail("device '{}' is not available on this machine", kind);
}

}  // namespace zerodrift
