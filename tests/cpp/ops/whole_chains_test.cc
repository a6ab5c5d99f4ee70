#include "autograd/whole_chains.h"

#include <gtest/gtest.h>

#include "autograd/gradients.h"
#include "support/dice.h"

namespace zerodrift::test {
namespace {

// Two packs of random lengths, whole in one call and then cut at random.
TEST(WholeChains, HoldingRowsBackChangesNoBit) {
  const Parameters parameters = {{.name = "large", .rows = 515, .cols = 520}};
  ASSERT_TRUE(WholeChains::holds_rows_of(515, 520));
  for (int64_t seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const auto device =
        make_device("cpu", 1, seed == 0 ? Arithmetic::kHopper : Arithmetic::kPortable);
    const int64_t first = dice.pick({7, 256, 300, 512, 600});
    const int64_t rows = first + dice.pick({1, 256, 290});
    const Tensor dy = device->empty(rows, 515);
    const Tensor x = device->empty(rows, 520);
    device->upload(dice.normal(dy.size()), dy);
    device->upload(dice.normal(x.size()), x);

    const auto gradient = [&](const std::function<int64_t()>& step) {
      Gradients gradients(*device, parameters, kNoParameter);
      for (const auto& [pack, range] : {std::pair(0, Range{0, first}), {1, Range{first, rows}}}) {
        for (int64_t end = range.end; end > range.begin;) {
          const Range cut{std::max(range.begin, end - step()), end};
          const RowRun run{{0, cut.size()}, cut.begin == range.begin, pack};
          const GradientTerm term{0, dy.slice(cut), x.slice(cut), {&run, 1}};
          gradients.accumulate({&term, 1});
          end = cut.begin;
        }
      }
      gradients.finish();
      return device->to_host(gradients.totals()[0]);
    };
    EXPECT_TRUE(gradient([&] { return dice.pick<int64_t>({0, 1, 37, 100, 256, 290}); }) ==
                gradient([&] { return rows; }));
  }
}

}  // namespace
}  // namespace zerodrift::test
