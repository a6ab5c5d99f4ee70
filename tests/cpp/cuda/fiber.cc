#include "cuda/fiber.h"

#include <array>
#include <cstring>

namespace zerodrift::test {
namespace {

constexpr size_t kStackBytes = size_t{128} << 10;

}  // namespace

#ifdef __x86_64__

// swapcontext() makes a system call, and the tests switch many millions of times.
extern "C" void zerodrift_switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
zerodrift_switch_stacks:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");

// The first switch pops six registers and returns into `entry`, with the stack aligned as after a
// call.
Fiber::Fiber(void (*entry)()) : stack_(std::make_unique_for_overwrite<std::byte[]>(kStackBytes)) {
  std::array<void (*)(), 8> frame{};
  frame[6] = entry;
  own_ = stack_.get() + kStackBytes - sizeof frame;
  std::memcpy(own_, static_cast<const void*>(frame.data()), sizeof frame);
}

void Fiber::resume() { zerodrift_switch_stacks(&caller_, own_); }
void Fiber::pause() { zerodrift_switch_stacks(&own_, caller_); }

#else

Fiber::Fiber(void (*entry)()) : stack_(std::make_unique_for_overwrite<std::byte[]>(kStackBytes)) {
  getcontext(&own_);
  own_.uc_stack.ss_sp = stack_.get();
  own_.uc_stack.ss_size = kStackBytes;
  makecontext(&own_, entry, 0);
}

void Fiber::resume() { swapcontext(&caller_, &own_); }
void Fiber::pause() { swapcontext(&own_, &caller_); }

#endif

}  // namespace zerodrift::test
