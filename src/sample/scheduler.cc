#include "sample/scheduler.h"

#include <numeric>

#include "kernels/contract.h"

namespace zerodrift {
namespace {

// A completion's last token is never fed back, so it has no key.
int64_t own_pages(int64_t prompt_length, int64_t max_length) {
  if (max_length == 1) return 0;
  return ceil_div(prompt_length + max_length - 1, kPageSize) - prompt_length / kPageSize;
}

}  // namespace

Scheduler::Scheduler(std::span<const Group> groups, int64_t max_length, int64_t places,
                     int64_t pages)
    : groups_(groups), max_length_(max_length), places_(places), free_pages_(pages) {
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
}

int64_t Scheduler::pages_for(int64_t prompt_length, int64_t max_length, int64_t samples) {
  return ceil_div(prompt_length, kPageSize) + samples * own_pages(prompt_length, max_length);
}

void Scheduler::take_pages(int64_t count, std::vector<int32_t>& into) {
  into.insert(into.end(), free_pages_.rbegin(), free_pages_.rbegin() + count);
  free_pages_.resize(free_pages_.size() - count);
}

bool Scheduler::admit() {
  while (next_group_ < std::ssize(groups_) && std::ssize(running_) < places_) {
    const Group& group = groups_[next_group_];
    const int64_t length = std::ssize(group.prompt);
    const int64_t own = own_pages(length, max_length_);
    const int64_t prompt_pages = next_prompt_ ? 0 : ceil_div(length, kPageSize);
    if (prompt_pages + own > std::ssize(free_pages_)) {
      ZD_CHECK(!running_.empty());
      break;
    }
    if (!next_prompt_) {
      next_prompt_ = std::make_shared<CachedPrompt>(
          CachedPrompt{.group = next_group_, .unfinished = std::ssize(group.completions)});
      take_pages(prompt_pages, next_prompt_->pages);
    }
    const int64_t shared = length / kPageSize;
    const auto& pages = next_prompt_->pages;
    running_.push_back(
        {next_prompt_, next_sample_, {pages.begin(), pages.begin() + shared}, shared});
    take_pages(own, running_.back().pages);
    if (++next_sample_ == std::ssize(group.completions)) {
      ++next_group_;
      next_sample_ = 0;
      next_prompt_ = nullptr;
    }
  }
  return !running_.empty();
}

std::list<Sequence>::iterator Scheduler::retire(std::list<Sequence>::iterator sequence) {
  free_pages_.insert(free_pages_.end(), sequence->pages.begin() + sequence->shared_pages,
                     sequence->pages.end());
  if (CachedPrompt& prompt = *sequence->prompt; --prompt.unfinished == 0) {
    free_pages_.insert(free_pages_.end(), prompt.pages.begin(), prompt.pages.end());
  }
  return running_.erase(sequence);
}

}  // namespace zerodrift
