#include "model/stored_tensor.h"

#include <algorithm>

#include "base/check.h"
#include "base/text.h"
#include "tensor/host_values.h"

namespace zerodrift {
namespace {

// Calls visit(i, place) for the parameter's elements in `range`: i counts from the range's
// beginning, and `place` from the tensor's. It takes a few columns at a time, so that a transposed
// view stays in the cache.
template <typename Visit>
void for_places(const ParameterView& view, Range range, const Visit& visit) {
  constexpr int64_t kColumns = 64;
  for (int64_t band = 0; band * kColumns < view.cols; ++band) {
    for (int64_t row = range.begin / view.cols; row * view.cols < range.end; ++row) {
      const int64_t start = row * view.cols;
      const Range cols = range.shifted(-start).within(piece(band, kColumns, view.cols));
      for (int64_t col = cols.begin; col < cols.end; ++col) {
        visit(start + col - range.begin, view.at(row, col));
      }
    }
  }
}

// The first few of `parts` that together fill the tensor from `start` on without a gap, and the
// number of their elements.
std::pair<std::span<const ParameterView>, int64_t> mingled(std::span<const ParameterView> parts,
                                                           int64_t start) {
  int64_t size = 0;
  int64_t end = start;
  size_t count = 0;
  while (count == 0 || end != start + size) {
    ZD_CHECK(count < parts.size());
    const ParameterView& view = parts[count++];
    size += view.size();
    end = std::max(end, view.at(view.rows - 1, view.cols - 1) + 1);
  }
  return {parts.first(count), size};
}

}  // namespace

void ParameterView::read(const std::function<void(int64_t, std::span<float>)>& read_tensor,
                         int64_t first, std::span<float> out) const {
  if (contiguous()) return read_tensor(offset + first, out);
  // Each read takes the stretch of the file that holds one row or, if the file has the parameter
  // transposed, the wanted rows of one column.
  const Range wanted{first, first + std::ssize(out)};
  const Range wanted_rows{first / cols, ceil_div(wanted.end, cols)};
  const bool transposed = rows > 1 && row_stride < col_stride;
  std::vector<float> stretch;
  const auto read_box = [&](Range box_rows, Range box_cols) {
    const int64_t start = at(box_rows.begin, box_cols.begin);
    stretch.resize(at(box_rows.end - 1, box_cols.end - 1) + 1 - start);
    read_tensor(start, stretch);
    for (int64_t row = box_rows.begin; row < box_rows.end; ++row) {
      const Range own = wanted.shifted(-row * cols).within(box_cols);
      for (int64_t col = own.begin; col < own.end; ++col) {
        out[row * cols + col - first] = stretch[at(row, col) - start];
      }
    }
  };
  if (out.empty()) return;
  if (transposed) {
    for (int64_t col = 0; col < cols; ++col) read_box(wanted_rows, {col, col + 1});
  } else {
    for (int64_t row = wanted_rows.begin; row < wanted_rows.end; ++row) {
      read_box({row, row + 1}, {0, cols});
    }
  }
}

std::vector<float> StoredTensor::join(
    const std::function<void(ParameterId, std::span<float>)>& part) const {
  std::vector<float> values(element_count(shape));
  std::vector<float> own;
  for (const ParameterView& view : parts) {
    if (view.contiguous()) {
      part(view.id, std::span(values).subspan(view.offset, view.size()));
      continue;
    }
    own.resize(view.size());
    part(view.id, own);
    for_places(view, {0, view.size()}, [&](int64_t i, int64_t place) { values[place] = own[i]; });
  }
  return values;
}

void StoredTensor::split(
    std::span<const float> values,
    const std::function<void(ParameterId, std::span<const float>)>& part) const {
  std::vector<float> own;
  for (const ParameterView& view : parts) {
    if (view.contiguous()) {
      part(view.id, values.subspan(view.offset, view.size()));
      continue;
    }
    own.resize(view.size());
    for_places(view, {0, view.size()}, [&](int64_t i, int64_t place) { own[i] = values[place]; });
    part(view.id, own);
  }
}

void StoredTensor::stream(const ParameterSource& source,
                          const std::function<void(std::span<const float>)>& emit) const {
  std::vector<float> held;
  int64_t start = 0;
  for (std::span<const ParameterView> rest = parts; !rest.empty();) {
    const auto [group, size] = mingled(rest, start);
    const bool in_order = group.size() == 1 && group[0].contiguous();
    held.resize(in_order ? 0 : size);
    for (const ParameterView& view : group) {
      for_pieces(view.size(), [&](Range range, std::span<float> values) {
        source(view.id, range.begin, values);
        if (in_order) return emit(values);
        for_places(view, range, [&](int64_t i, int64_t place) { held[place - start] = values[i]; });
      });
    }
    // In pieces, since a writer may copy what it is given.
    for (int64_t i = 0; i * kMiB < std::ssize(held); ++i) {
      emit(std::span(held).subspan(i * kMiB, piece(i, kMiB, size).size()));
    }
    start += size;
    rest = rest.subspan(group.size());
  }
}

void check_shape(const TensorFiles& files, const std::string& name, const Shape& found,
                 const Shape& expected, const char* authority) {
  if (found == expected) return;
  fail("{}: the tensor {} has shape {}, but {} implies {}", files.folder().string(), name,
       format_shape(found), authority, format_shape(expected));
}

void check_finite(const TensorFiles& files, const std::string& name,
                  std::span<const float> values) {
  if (all_finite(values)) return;
  fail("{}: the tensor {} holds NaN or infinity", files.folder().string(), name);
}

}  // namespace zerodrift
