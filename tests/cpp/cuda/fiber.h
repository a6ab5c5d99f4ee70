#pragma once

#include <cstddef>
#include <memory>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace zerodrift::test {

// A function with a stack of its own, which runs only between resume() and its own pause().
class Fiber {
 public:
  // `entry` must never return or throw.
  explicit Fiber(void (*entry)());

  void resume();
  void pause();

 private:
#ifdef __x86_64__
  using Context = void*;  // a stack pointer
#else
  using Context = ucontext_t;
#endif

  std::unique_ptr<std::byte[]> stack_;
  Context own_{};
  Context caller_{};
};

}  // namespace zerodrift::test
