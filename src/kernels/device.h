#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/digest.h"
#include "kernels/arguments.h"
#include "tensor/arena.h"
#include "tensor/host_values.h"

namespace zerodrift {

// Runs steps that call the same kernels again and again, as decoding does. A GPU queues a whole
// step as one graph, in memory that it keeps for the next. This base class just runs them.
class StepGraph {
 public:
  virtual ~StepGraph() = default;
  // The scores of a sample() within `step` may be written as late as when this returns.
  virtual void run(const std::function<void()>& step) { step(); }
  // Frees the memory kept for the next step, which other work may need first.
  virtual void release_memory() {}
};

// The kernels. Every implementation gives the bits of `reference`, and a row's result never
// depends on the other rows of a call. Outputs are allocated by the caller; a `Precision` says how
// they are rounded. Any thread may call any method.
class Device {
 public:
  explicit Device(Arithmetic arithmetic = Arithmetic::kPortable) : arithmetic_(arithmetic) {}
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  // Of attention, of weight gradients that have a `dy`, and of products with BF16 weights. Every
  // other sum is portable. On tensor cores the KV cache must be BF16.
  Arithmetic arithmetic() const { return arithmetic_; }
  Arithmetic arithmetic(WeightFormat format) const {
    return format == WeightFormat::kFloat32 ? Arithmetic::kPortable : arithmetic_;
  }
  bool uses_tensor_cores() const { return arithmetic_ != Arithmetic::kPortable; }
  virtual std::unique_ptr<StepGraph> make_step_graph() { return std::make_unique<StepGraph>(); }

  // --- Memory ---
  // Whether host code may read and write a tensor's data directly.
  virtual bool shares_host_memory() const { return false; }
  virtual Buffer allocate(int64_t bytes) = 0;
  // Host memory that the device copies to and from at full speed. An upload from it may still be
  // under way when the call returns.
  virtual Buffer allocate_pinned(int64_t bytes);
  // Waits for all the work that has been queued.
  virtual void synchronize() {}
  virtual void limit_memory(int64_t bytes) = 0;
  virtual MemoryUse memory_use() const = 0;
  // The bytes that it can still allocate, if its memory is not the host's.
  virtual std::optional<int64_t> own_free_memory() const { return std::nullopt; }
  // Whether a matmul or attention allocates staged_bytes() for each FP32 operand while it runs.
  virtual bool stages_operands() const { return false; }
  // These four take tensors of any type. A copy is between two of the same type.
  virtual void upload_bytes(std::span<const std::byte> from, const Tensor& to) = 0;
  virtual void download_bytes(const Tensor& from, std::span<std::byte> to) = 0;
  virtual void copy(const Tensor& from, const Tensor& to) = 0;
  virtual void clear(const Tensor& tensor) = 0;
  // No copy may write what another reads.
  virtual void copy_all(std::span<const Copy> copies);
  // Between two different types. Narrowing rounds to nearest even, and widening is exact.
  virtual void convert(const Tensor& from, const Tensor& to) = 0;

  Tensor empty(int64_t rows, int64_t cols, DType dtype = DType::kFloat32);
  Tensor empty_like(const Tensor& tensor) {
    return empty(tensor.rows(), tensor.cols(), tensor.dtype());
  }
  // The tensor itself if it has this type, and otherwise a converted copy.
  Tensor cast(const Tensor& tensor, DType dtype);
  void upload(std::span<const float> from, const Tensor& to) {
    upload_bytes(std::as_bytes(from), to);
  }
  void download(const Tensor& from, std::span<float> to) {
    download_bytes(from, std::as_writable_bytes(to));
  }
  Tensor zeros(int64_t rows, int64_t cols);
  Tensor from_host(std::span<const float> values, int64_t cols);
  std::vector<float> to_host(const Tensor& tensor);

  // --- Matrices. The items of one call run together, and write different outputs. ---
  virtual int64_t packed_bytes(int64_t outputs, int64_t inputs, WeightFormat format) const = 0;
  Packed empty_packed(int64_t outputs, int64_t inputs, WeightFormat format, Coding coding = {});
  virtual void pack(std::span<const Packing> packings) = 0;
  // The same from host memory, for the first `rows.size()` rows of the values.
  void pack_rows(std::span<const float> values, const Packed& target, Range rows);
  void pack_rows(const QuantizedValues& values, const Packed& target, Range rows);
  // The table is not quantised.
  virtual void lookup(const Packed& table, Indices rows, const Tensor& out) = 0;
  virtual void linear(std::span<const Product> products, Precision precision) = 0;
  // Whether a forward product of at most kChainLength inputs may have `adds`.
  virtual bool adds_products() const { return false; }
  // `offsets` are those of a SortedSlots.
  virtual void grouped_linear(std::span<const GroupedProduct> products, const Tensor& offsets,
                              Precision precision) = 0;
  // With `onto`, the chains are added to what x holds.
  virtual void linear_backward(std::span<const Product> products, bool onto) = 0;
  virtual void weight_gradient(std::span<const WeightGradient> sums) = 0;

  // --- Row by row ---
  // out = a + scale * b, or scale * b if a is absent. `out` may be either input.
  virtual void add(const Tensor& a, float scale, const Tensor& b, const Tensor& out,
                   Precision precision) = 0;
  virtual void copy_columns(const ColumnCopy& copy) = 0;
  virtual void rms_norm(const Norm& norm, const Tensor& y, Precision precision) = 0;
  // The gain's gradient is the column sums of `gain_terms`, which is absent without a gain.
  virtual void rms_norm_backward(const Norm& norm, const Tensor& dy, const Tensor& dx,
                                 const Tensor& gain_terms) = 0;
  virtual void gated_activation(const GatedActivation& gated, const Tensor& y,
                                Precision precision) = 0;
  virtual void gated_activation_backward(const GatedActivation& gated, const Tensor& dy,
                                         const Tensor& dg, const Tensor& dx) = 0;
  virtual void rotate(const Rotation& rotation, const Tensor& x, const Tensor& y,
                      Precision precision) = 0;
  virtual void remove_value_component(const ValueComponent& component, const Tensor& z,
                                      Precision precision) = 0;
  virtual void remove_value_component_backward(const ValueComponent& component, const Tensor& dz,
                                               const Tensor& dy, const Tensor& dv) = 0;

  // --- Attention. The cache may be BF16, and then store_kv rounds what it is given. ---
  virtual void store_kv(const Tensor& k, const Tensor& v, std::span<const KvSlot> slots,
                        const KvCache& cache) = 0;
  virtual void attend(const Attention& attention, Precision precision) = 0;
  virtual void attend_backward(const Attention& attention, const AttentionGradients& grads) = 0;
  // Corrects `y`, which must not have been rounded yet, and `softmax`. With those,
  // attend_backward() needs to know nothing of the sinks.
  virtual void add_sinks(const Sinks& sinks, Precision precision) = 0;
  // The logits' gradient is the column sums of `terms`, which is [rows, heads].
  virtual void sinks_backward(const Sinks& sinks, const Tensor& dy, const Tensor& terms) = 0;

  // --- Recurrences. Rows outside the scans are left as they are. States are FP32. ---
  virtual void convolve(const Convolution& convolution, const Tensor& y, Precision precision) = 0;
  // The weight's gradient is the column sums of `weight_terms`: [rows, weight.size], or absent.
  virtual void convolve_backward(const Convolution& convolution, const Tensor& dy, const Tensor& dx,
                                 const Tensor& weight_terms) = 0;
  virtual void decay(const Decay& decay, const Tensor& y) = 0;
  // The gradients of the bias and of log_rate are the column sums of `dx` and of `rate_terms`.
  virtual void decay_backward(const Decay& decay, const Tensor& dy, const Tensor& dx,
                              const Tensor& rate_terms) = 0;
  virtual void delta_rule(const DeltaRule& rule, const Tensor& y, Precision precision) = 0;
  virtual void delta_rule_backward(const DeltaRule& rule, const DeltaRuleGradients& grads) = 0;

  // --- Experts and other gathers ---
  // sigmoid(logit) + bias for the experts of a token's best groups, and -infinity for the rest.
  virtual void rank_experts(const Tensor& logits, const Tensor& bias, const ExpertGroups& groups,
                            const Tensor& ranking) = 0;
  virtual void route(const Routing& routing, Precision precision) = 0;
  // The same, but the choices go to `sorted`, so the host need not wait. `routing.experts` is
  // empty.
  virtual void route_and_sort(const Routing& routing, const SortedSlots& sorted,
                              Precision precision) = 0;
  virtual void route_backward(const Routing& routing, const Tensor& dweights,
                              const Tensor& dlogits) = 0;
  // The mean of each row of `values` under the softmax of that row of `logits`: [rows, 1], and its
  // gradient with respect to the logits.
  virtual void softmax_mean(const Tensor& logits, const Tensor& values, const Tensor& mean,
                            const Tensor& dlogits) = 0;
  virtual void combine(const Combination& combination, const Tensor& out, Precision precision) = 0;
  // `rows` must be a permutation of the source's rows.
  virtual void combine_backward(const Combination& combination, const Tensor& dout,
                                const Tensor& dsource, const Tensor& dweights) = 0;
  // Adds to each target row the sum, in order, of its list's rows.
  virtual void add_rows(const Tensor& source, const RowLists& lists, const Tensor& out) = 0;

  // --- Tokens. A row with a NaN or an infinite maximum scores NaN. ---
  // Draws row i's token with uniforms[i], and scores it.
  virtual void sample(const Tensor& logits, const Filter& filter, std::span<const double> uniforms,
                      std::span<TokenScore> scores) = 0;
  virtual void score(const Tensor& logits, const Filter& filter, Indices tokens,
                     std::span<TokenScore> scores) = 0;
  // Overwrites the logits with their gradient.
  virtual void score_backward(const Tensor& logits, const Filter& filter,
                              std::span<const TokenScore> scores,
                              std::span<const ScoreGradient> gradients) = 0;

  // --- Whole models. Results come one per leaf, tensor after tensor. ---
  virtual std::vector<Digest> leaf_digests(std::span<const Tensor> tensors) = 0;
  // One for each tensor, of any type: the digest of its leaves' digests.
  std::vector<Digest> digests(std::span<const Tensor> tensors);
  virtual std::vector<double> leaf_squares(std::span<const Tensor> tensors) = 0;
  // Writes nothing. Returns the squared size of the change that adamw() would make, which is not
  // finite if any weight or moment would not be.
  virtual std::vector<double> try_adamw(const AdamStep& step,
                                        std::span<const AdamTensors> tensors) = 0;
  // Also clears the gradients.
  virtual void adamw(const AdamStep& step, std::span<const AdamTensors> tensors) = 0;

 private:
  void pack_host_rows(const void* elements, const Packed& target, Range rows);

  Arithmetic arithmetic_;
};

// A BF16 copy whose rows begin on multiples of 16 bytes, as tensor cores read them.
constexpr int64_t staged_pitch(int64_t cols) { return round_up(cols, 8); }
inline int64_t staged_bytes(const Tensor& tensor) {
  return tensor.rows() * staged_pitch(tensor.cols()) * size_of(DType::kBfloat16);
}

// `kind` is "reference", "cpu" (the best instruction set that the machine runs, or the reference
// kernels if it has no fused multiply-add), one of cpu_devices(), or "cuda".
std::shared_ptr<Device> make_device(const std::string& kind, int threads,
                                    Arithmetic arithmetic = Arithmetic::kPortable);

// The arithmetic of the GPU's tensor cores. Throws InputError if it is none that we know.
Arithmetic native_arithmetic();

// Such as "cpu:avx512bf16" and "cpu:avx2", best first.
std::vector<std::string> cpu_devices();

}  // namespace zerodrift
