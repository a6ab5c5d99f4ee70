// The device, and how it spreads work over its threads.

class CpuDevice : public HostDevice {
 public:
  CpuDevice(int threads, Arithmetic arithmetic, bool uses_dot_product)
      : HostDevice(arithmetic),
        uses_dot_product_(uses_dot_product),
        pool_(threads),
        scratch_(threads) {}

#include "kernels/kernel_list.inc"

  bool adds_products() const override { return !uses_tensor_cores(); }

  void copy(const Tensor& from, const Tensor& to) override {
    ZD_CHECK(from.size() == to.size() && from.dtype() == to.dtype());
    const int64_t width = size_of(to.dtype());
    for_elements(to.size(), 1, [&](Range part, Scratch&) {
      const int64_t first = part.begin * width;
      std::copy_n(from.address() + first, part.size() * width, to.address() + first);
    });
  }

  void clear(const Tensor& tensor) override {
    const int64_t width = size_of(tensor.dtype());
    for_elements(tensor.size(), 1, [&](Range part, Scratch&) {
      std::fill_n(tensor.address() + part.begin * width, part.size() * width, std::byte{});
    });
  }

 private:
  // About this many elements' worth of light work pays for handing it to another thread.
  static constexpr int64_t kLeastTask = 16384;

  // body(task, scratch), for tasks that are `work` elements' worth in all.
  template <class Body>
  void for_tasks(int64_t tasks, int64_t work, const Body& body) {
    const int64_t batch = work < 2 * kLeastTask ? std::max<int64_t>(tasks, 1) : 1;
    pool_.run(ceil_div(tasks, batch), [&](int64_t index, int thread) {
      const Range part = piece(index, batch, tasks);
      for (int64_t task = part.begin; task < part.end; ++task) body(task, scratch_[thread]);
    });
  }

  // body(range, scratch) over pieces of `count` items of `cost` elements each.
  template <class Body>
  void for_ranges(int64_t count, int64_t cost, const Body& body, int64_t multiple = 1) {
    if (count == 0) return;
    const int64_t tasks = std::clamp<int64_t>(count * cost / kLeastTask, 1, 4 * pool_.threads());
    const int64_t step = round_up(ceil_div(count, tasks), multiple);
    pool_.run(ceil_div(count, step),
              [&](int64_t task, int thread) { body(piece(task, step, count), scratch_[thread]); });
  }

  // The same in whole vectors.
  template <class Body>
  void for_elements(int64_t count, int64_t cost, const Body& body) {
    for_ranges(count, cost, body, kRowLanes);
  }

  template <class Body>
  void for_rows(int64_t rows, int64_t cost, const Body& body) {
    for_ranges(rows, cost, [&](Range part, Scratch&) HWY_FLATTEN {
      for (int64_t r = part.begin; r < part.end; ++r) body(r);
    });
  }

  // body(block, the next block or null, scratch)
  template <class Body>
  void for_blocks(std::span<const ProductSize> sizes, int64_t max_rows, int64_t row_step,
                  const Body& body) {
    const BlockPlan plan(sizes, {max_rows, row_step, kTileCols, pool_.threads()});
    pool_.run(plan.tasks(), [&](int64_t task, int thread) {
      for (const OutputBlock& block : plan.task(task))
        body(block, plan.after(block), scratch_[thread]);
    });
  }

  // One result of body(tensor, elements) per leaf of tensors with these sizes.
  template <class Result, class Body>
  std::vector<Result> map_leaves(const std::vector<int64_t>& sizes, const Body& body) {
    std::vector<int64_t> first = {0};
    for (const int64_t size : sizes) first.push_back(first.back() + ceil_div(size, kLeafSize));
    std::vector<Result> results(first.back());
    for_rows(first.back(), kLeafSize, [&](int64_t leaf) {
      const auto tensor = std::upper_bound(first.begin(), first.end(), leaf) - first.begin() - 1;
      results[leaf] = body(tensor, piece(leaf - first[tensor], kLeafSize, sizes[tensor]));
    });
    return results;
  }

  // Whether products with weights of this format may be BF16 dot products.
  bool allows_dots(WeightFormat format) const {
    return uses_dot_product_ && format == WeightFormat::kBfloat16 && !uses_tensor_cores();
  }

  bool allows_dots(const KvCache& cache) const {
    return cache.pages.dtype() == DType::kBfloat16 && allows_dots(WeightFormat::kBfloat16);
  }

  bool uses_dot_product_;
  ThreadPool pool_;
  std::vector<Scratch> scratch_;
};

std::string CpuDevice::name() const { return uses_dot_product_ ? kDotProductName : kName; }
