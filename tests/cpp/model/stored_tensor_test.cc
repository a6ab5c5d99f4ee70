#include "model/stored_tensor.h"

#include <gtest/gtest.h>

#include <numeric>

namespace zerodrift::test {
namespace {

using Floats = std::vector<float>;

// A tensor whose elements count from 0, and the parameters that it then holds, by id.
struct Layout {
  const char* name;
  StoredTensor tensor;
  std::vector<Floats> parameters;
  int64_t most_held;  // the longest run that streaming may emit
};

std::vector<Layout> layouts() {
  return {{"stacked", {"t", {2, 1, 3}, {{0, 1, 3, 0}, {1, 1, 3, 3}}}, {{0, 1, 2}, {3, 4, 5}}, 3},
          {"taps", {"t", {3, 1, 2}, {{0, 2, 3, 0, 1, 2}}}, {{0, 2, 4, 1, 3, 5}}, 6},
          {"transposed and interleaved",
           {"t",
            {2, 3, 4},
            {{0, 2, 3, 0, 2, 4}, {1, 2, 3, 1, 2, 4}, {2, 2, 3, 12, 2, 4}, {3, 2, 3, 13, 2, 4}}},
           {{0, 4, 8, 2, 6, 10},
            {1, 5, 9, 3, 7, 11},
            {12, 16, 20, 14, 18, 22},
            {13, 17, 21, 15, 19, 23}},
           12},
          {"interleaved rows",
           {"t", {4, 2}, {{0, 2, 2, 0, 4, 1}, {1, 2, 2, 2, 4, 1}}},
           {{0, 1, 4, 5}, {2, 3, 6, 7}},
           8}};
}

Floats counting(const StoredTensor& tensor) {
  Floats values(element_count(tensor.shape));
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

TEST(StoredTensor, JoinSplitAndStreamAgreeOnEveryLayout) {
  for (const Layout& layout : layouts()) {
    SCOPED_TRACE(layout.name);
    const auto source = [&](ParameterId id, int64_t first, std::span<float> out) {
      std::copy_n(layout.parameters[id].begin() + first, out.size(), out.begin());
    };
    const Floats whole = counting(layout.tensor);
    EXPECT_EQ(layout.tensor.join([&](ParameterId id, auto out) { source(id, 0, out); }), whole);

    std::vector<Floats> parts;
    layout.tensor.split(
        whole, [&](ParameterId, auto part) { parts.emplace_back(part.begin(), part.end()); });
    EXPECT_EQ(parts, layout.parameters);

    Floats streamed;
    layout.tensor.stream(source, [&](std::span<const float> run) {
      EXPECT_LE(std::ssize(run), layout.most_held);
      streamed.insert(streamed.end(), run.begin(), run.end());
    });
    EXPECT_EQ(streamed, whole);
  }
}

TEST(StoredTensor, AnyRangeOfAParameterIsRead) {
  for (const Layout& layout : layouts()) {
    const Floats whole = counting(layout.tensor);
    const auto read_tensor = [&](int64_t first, std::span<float> out) {
      for (float& value : out) value = whole.at(first++);
    };
    for (const ParameterView& view : layout.tensor.parts) {
      const auto expected = layout.parameters[view.id].begin();
      for (int64_t first = 0; first < view.size(); ++first) {
        for (int64_t end = first; end <= view.size(); ++end) {
          Floats out(end - first, -1);
          view.read(read_tensor, first, out);
          EXPECT_EQ(out, Floats(expected + first, expected + end)) << layout.name;
        }
      }
    }
  }
}

TEST(StoredTensor, AParameterOfSeveralPiecesIsStreamedTransposed) {
  constexpr int64_t kRows = 1031;  // so that no piece ends with a row
  const StoredTensor tensor{"t", {kRows, kRows}, {{0, kRows, kRows, 0, 1, kRows}}};
  Floats streamed;
  tensor.stream(
      [](ParameterId, int64_t first, std::span<float> out) {
        for (float& value : out) {
          const int64_t place = first % kRows * kRows + first / kRows;
          value = static_cast<float>(place);
          ++first;
        }
      },
      [&](auto run) { streamed.insert(streamed.end(), run.begin(), run.end()); });
  EXPECT_TRUE(streamed == counting(tensor));
}

}  // namespace
}  // namespace zerodrift::test
