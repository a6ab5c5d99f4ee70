// Models of kernels/cuda/instructions.h.
#pragma once

#include <cstdint>

namespace zerodrift::test::executor {

// Its bits are those of settings.tensor_cores.
void mma_sync(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
// Aborts unless the rows are aligned, in shared memory, and free of bank conflicts.
void load_matrices(bool transposed, uint32_t (&to)[4], const void* row);

// On a GPU a copy may land at any time until it is waited for. Here its target holds NaNs from the
// start, and gets the data only at the wait.
void copy_async(void* to, const void* from, int bytes);
void commit_copies();
void wait_copies(int pending);
// Aborts if this thread has a copy that it never waited for.
void end_copies();

}  // namespace zerodrift::test::executor
