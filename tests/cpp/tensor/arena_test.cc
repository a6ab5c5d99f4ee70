#include "tensor/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <span>

#include "support/background.h"
#include "support/dice.h"
#include "support/errors.h"

namespace zerodrift::test {
namespace {

// Takes and frees blocks at random, each filled with a mark that an overlap would spoil.
void churn(Arena& arena, int64_t seed) {
  Dice dice(seed);
  std::vector<std::pair<Buffer, int64_t>> blocks(40);
  for (int i = 0; i < 2000; ++i) {
    const int64_t slot = dice.between(0, 39);
    const auto mark = static_cast<std::byte>(40 * seed + slot);
    auto& [buffer, size] = blocks[slot];
    ASSERT_EQ(std::count(buffer.get(), buffer.get() + size, mark), size);
    buffer = nullptr;
    size = dice.between(0, dice.flip() ? 100 : 9000);
    buffer = arena.allocate(size);
    ASSERT_EQ(reinterpret_cast<uintptr_t>(buffer.get()) % Arena::kAlignment, 0);
    std::fill_n(buffer.get(), size, mark);
  }
}

TEST(ConcurrencyOfArena, BlocksAreAlignedApartAndMergedAgainWhenFreed) {
  const auto arena = std::make_shared<Arena>();
  const std::byte* start = arena->allocate(1).get();
  Background other([&] { churn(*arena, 1); });
  churn(*arena, 2);
  other.join();
  EXPECT_EQ(arena->use().live, 0);
  EXPECT_EQ(arena->allocate(8 * kMiB).get(), start);
}

TEST(Arena, CountsLiveAndPeakBytesAndRefusesToPassItsLimit) {
  const auto arena = std::make_shared<Arena>();
  arena->set_limit(1024);
  Buffer first = arena->allocate(1000 - 64);
  const Buffer second = arena->allocate(1);
  expect_error<RunError>([&] { arena->allocate(1); }, {"max_memory", "1.00 KiB"});
  first = nullptr;
  EXPECT_EQ(arena->use().live, 64);
  EXPECT_EQ(arena->use().peak, 1024);
}

TEST(Arena, LivesAsLongAsItsBuffers) {
  auto arena = std::make_shared<Arena>();
  const std::weak_ptr<Arena> watched = arena;
  Buffer buffer = std::exchange(arena, nullptr)->allocate(8);
  EXPECT_FALSE(watched.expired());
  buffer = nullptr;
  EXPECT_TRUE(watched.expired());
}

// A gap that no later block fits makes the range in use longer than the limit.
TEST(Arena, KeepsResidentBytesUnderItsLimitWhenAGapCannotBeReused) {
  const auto arena = std::make_shared<Arena>();
  arena->set_limit(12 * kMiB);
  const auto touched = [&](int64_t size) {
    Buffer buffer = arena->allocate(size);
    std::fill_n(buffer.get(), size, std::byte{1});
    return buffer;
  };
  Buffer gap = touched(8 * kMiB);
  std::byte* start = gap.get();
  const Buffer wall = touched(64);
  gap = nullptr;
  const Buffer beyond = touched(9 * kMiB);

  const int64_t page = sysconf(_SC_PAGESIZE);
  std::vector<unsigned char> pages(ceil_div(beyond.get() + 9 * kMiB - start, page));
  ASSERT_EQ(mincore(start, pages.size() * page, pages.data()), 0);
  EXPECT_LE(std::ranges::count(pages, 1) * page, 12 * kMiB);
  EXPECT_EQ(*wall, std::byte{1});
}

}  // namespace
}  // namespace zerodrift::test
