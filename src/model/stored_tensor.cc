#include "model/stored_tensor.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace zerodrift {
namespace {

// Calls visit(i, place) for the parameter's elements in `range`: i counts from the range's
// beginning, and `place` from the tensor's.
template <typename Visit>
void for_places(const ParameterView& view, Range range, const Visit& visit) {
  for (int64_t row = range.begin / view.cols; row * view.cols < range.end; ++row) {
    const int64_t start = row * view.cols;
    const Range cols = range.shifted(-start).within({0, view.cols});
    for (int64_t col = cols.begin; col < cols.end; ++col) {
      visit(start + col - range.begin, view.at(row, col));
    }
  }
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
  std::vector<float> held;  // the tensor's elements from `emitted` on
  int64_t emitted = 0;
  int64_t filled = 0;
  for (const ParameterView& view : parts) {
    const bool in_order = view.contiguous() && view.offset == emitted;
    if (!in_order) {
      const int64_t end = view.at(view.rows - 1, view.cols - 1) + 1;
      held.resize(std::max(std::ssize(held), end - emitted));
    }
    for_pieces(view.size(), [&](Range range, std::span<float> values) {
      source(view.id, range.begin, values);
      if (in_order) return emit(values);
      for_places(view, range, [&](int64_t i, int64_t place) { held[place - emitted] = values[i]; });
    });
    filled += view.size();
    if (filled - emitted < std::ssize(held)) continue;
    if (!held.empty()) emit(held);
    held.clear();
    emitted = filled;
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
  int64_t bad = 0;
  for (const float value : values) bad += std::isfinite(value) ? 0 : 1;
  if (bad > 0) fail("{}: the tensor {} holds NaN or infinity", files.folder().string(), name);
}

}  // namespace zerodrift
