#include "sources/examples/example_source.h"

#include <algorithm>

#include "io/ordered_line.h"

namespace zerodrift {
namespace {

// As in transformers: a label is its token, and any other position has this.
constexpr int32_t kNoLabel = -100;

}  // namespace

TrajectoryGroup to_group(const Example& example, int64_t row) {
  const auto& [tokens, is_label] = example;
  const int64_t first = std::find(is_label.begin() + 1, is_label.end(), true) - is_label.begin();
  Trajectory rest{{tokens.begin() + first, tokens.end()}};
  for (int64_t t = 0; t < rest.size(); ++t) {
    if (is_label[first + t]) continue;
    if (rest.fed.empty() || rest.fed.back().end != t) rest.fed.push_back({t, t});
    ++rest.fed.back().end;
  }
  return {row, {tokens.begin(), tokens.begin() + first}, {std::move(rest)}};
}

TrainingBatch ExampleSource::next(int64_t step) {
  current_ = examples_(step);
  return {current_};
}

BatchReport ExampleSource::finish(BackwardResult& result) {
  const int64_t tokens = count_tokens(current_);
  tokens_seen_ += tokens;
  result.metrics.set("num_tokens", static_cast<double>(tokens_seen_));
  return {.tokens = static_cast<double>(tokens)};
}

void ExampleSource::write_log(const Path& run_folder, int64_t step) const {
  File file(run_folder / kExamplesLog, File::Mode::kAppend);
  for (const auto& [row, prompt, trajectories] : current_) {
    const Trajectory& rest = trajectories[0];
    Tokens ids = prompt;
    ids.insert(ids.end(), rest.tokens.begin(), rest.tokens.end());
    Tokens labels(ids.size(), kNoLabel);
    for (const int64_t t : rest.targets()) labels[prompt.size() + t] = rest.tokens[t];
    file.write(
        ordered_line({{"step", step}, {"row", row}}, {{"input_ids", ids}, {"labels", labels}}) +
        "\n");
  }
}

void ExampleSource::save(const Path& /*checkpoint*/, int64_t /*steps*/, Json& counters) {
  counters["tokens_seen"] = tokens_seen_;
}

void ExampleSource::load(const Path& /*checkpoint*/, const Json& counters) {
  tokens_seen_ = counters.at("tokens_seen");
}

std::vector<TrajectoryGroup> ExampleLogReader::batch(int64_t step) const {
  std::vector<TrajectoryGroup> groups;
  log_.read(step + 1, [&](const Json& line) {
    Example example{line.at("input_ids").get<Tokens>()};
    for (const Json& label : line.at("labels")) example.is_label.push_back(label != kNoLabel);
    const std::vector<bool>& is_label = example.is_label;
    if (is_label.size() != example.tokens.size() || std::ranges::count(is_label, true) == 0 ||
        is_label[0]) {
      fail("{} is damaged: the labels of a row of step {} do not fit its ids", kExamplesLog,
           step + 1);
    }
    groups.push_back(to_group(example, line.at("row")));
    return true;
  });
  return groups;
}

}  // namespace zerodrift
