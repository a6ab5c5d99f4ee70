// Prints the GFLOP/s of a loop of nothing but FMAs.
//
//   bench_fma_rate [THREADS]
#include <fmt/format.h>

#include <string>

#include "base/thread_pool.h"
#include "fma_loop.h"
#include "timing.h"

int main(int argc, char** argv) {
  namespace bench = zerodrift::bench;
  constexpr int64_t kRounds = 10'000'000;
  zerodrift::ThreadPool pool(argc > 1 ? std::stoi(argv[1]) : 2);
  const bench::Race race(
      {[&] { pool.run(pool.threads(), [](int64_t, int) { bench::fma_loop(kRounds); }); }}, 7);
  fmt::print("{:.1f}\n", 1e-9 * pool.threads() * bench::fma_loop(1) * kRounds / race.seconds(0));
}
