#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "tensor/tensor.h"
#include "zerodrift/rollout.h"

namespace zerodrift {

// A prompt whose keys are in the cache, shared by its group's completions.
struct CachedPrompt {
  int64_t group = 0;
  std::vector<int32_t> pages;
  int64_t unfinished = 0;
  Tensor last_row;  // of the residual stream; absent until the prompt has been run
};

struct Sequence {
  std::shared_ptr<CachedPrompt> prompt;
  int64_t sample = 0;
  // The prompt's full pages, then its own. The first of those begins as a copy of the prompt's
  // last page, if that is not full.
  std::vector<int32_t> pages;
  int64_t shared_pages = 0;
  Tensor last_row;  // absent until it has started
};

// Decides which completions run. One starts, in order, as soon as there is a place for it and
// pages for its greatest length, so none is ever evicted.
class Scheduler {
 public:
  Scheduler(std::span<const Group> groups, int64_t max_length, int64_t places, int64_t pages);

  // Pages that `samples` completions of one prompt take, the prompt's own included.
  static int64_t pages_for(int64_t prompt_length, int64_t max_length, int64_t samples);

  // Starts all that fit. False once nothing is left to run.
  bool admit();
  std::list<Sequence>& running() { return running_; }
  // Returns the next running sequence.
  std::list<Sequence>::iterator retire(std::list<Sequence>::iterator sequence);

 private:
  void take_pages(int64_t count, std::vector<int32_t>& into);

  std::span<const Group> groups_;
  int64_t max_length_;
  int64_t places_;
  std::vector<int32_t> free_pages_;
  std::list<Sequence> running_;
  int64_t next_group_ = 0;
  int64_t next_sample_ = 0;
  std::shared_ptr<CachedPrompt> next_prompt_;
};

}  // namespace zerodrift
