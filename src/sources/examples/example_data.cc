#include "sources/examples/example_data.h"

#include <algorithm>

#include "io/options_json.h"
#include "sources/examples/example_source.h"

namespace zerodrift {

void check_supervised_options(const Options& options) {
  const Json given = options_to_json(options);
  for (const Json& option : option_schema()) {
    const std::string name = option["name"];
    if (option["grpo_only"] && given[name] != option["default"]) {
      fail("{} is {}, but has no meaning in supervised training", name, json_line(given[name]));
    }
  }
}

std::vector<int64_t> labelled_rows(std::span<const Example> examples, const ModelSpec& spec) {
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < std::ssize(examples); ++row) {
    const auto& [tokens, is_label] = examples[row];
    if (is_label.size() != tokens.size()) {
      fail("row {} has {} tokens, but {} entries in is_label", row, tokens.size(), is_label.size());
    }
    if (tokens.empty() || std::find(is_label.begin() + 1, is_label.end(), true) == is_label.end())
      continue;
    check_prompt(tokens, spec, fmt::format("row {}", row));
    rows.push_back(row);
  }
  if (rows.empty()) fail("none of the {} examples has a label", examples.size());
  return rows;
}

ExampleData::ExampleData(std::span<const Example> examples, const Options& options,
                         const ModelSpec& spec)
    : examples_(examples), rows_(labelled_rows(examples, spec)), order_(rows_, options) {}

int64_t ExampleData::longest() const {
  int64_t longest = 0;
  for (const int64_t row : rows_) longest = std::max(longest, std::ssize(examples_[row].tokens));
  return longest;
}

std::vector<std::string> ExampleData::check(const Callbacks& callbacks,
                                            int64_t /*total_steps*/) const {
  const auto& [select_prompts, advantage_func, loss_func] = callbacks.hooks;
  if (callbacks.reward || select_prompts.call || advantage_func.call || loss_func.call) {
    fail("supervised training calls no reward and no hook");
  }
  if (rows_.size() == examples_.size()) return {};
  return {fmt::format("{} of {} rows have no token to learn from, and are skipped.",
                      examples_.size() - rows_.size(), examples_.size())};
}

std::unique_ptr<BatchSource> ExampleData::make_source(Executor& /*executor*/,
                                                      const Callbacks& /*callbacks*/,
                                                      int64_t /*total_steps*/,
                                                      const StopFlag& /*stop*/) {
  return std::make_unique<ExampleSource>([this](int64_t step) {
    std::vector<TrajectoryGroup> groups;
    for (const int64_t row : order_.batch(step)) groups.push_back(to_group(examples_[row], row));
    return groups;
  });
}

}  // namespace zerodrift
