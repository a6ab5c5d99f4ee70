#include "train/logs.h"

#include <algorithm>
#include <fstream>
#include <ranges>

#include "train/run_folder.h"

namespace zerodrift {
namespace {

namespace fs = std::filesystem;

using Fields = std::initializer_list<std::pair<const char*, Json>>;

// A line whose `leading` fields come first and in their order, for the reader's eye.
std::string ordered_line(Fields leading, Json rest) {
  std::string line;
  for (const auto& [key, value] : leading) {
    line += fmt::format("{}\"{}\":{}", line.empty() ? "{" : ",", key, json_line(value));
    rest.erase(key);
  }
  return line + (rest.empty() ? "}" : "," + json_line(rest).substr(1));
}

std::string metrics_line(const StepResult& result) {
  const Batch& batch = *result.graded.batch;
  Json values = result.lesson.metrics.values();
  for (const auto& [name, value] : result.lesson.metrics.values()) {
    const bool count = name == "num_tokens" || name == "policy_lag" || name == "rollouts_dropped" ||
                       name == "publication/slices_verified" || name.starts_with("bytes_sent/");
    if (count) values[name] = static_cast<int64_t>(value);
  }
  const Fields leading = {{"step", result.step},
                          {"policy_version", result.policy_version},
                          {"rollout_version", batch.rollout.policy_version},
                          {"weights_digest", result.weights_digest}};
  for (const auto& [name, value] : leading) values[name] = value;
  for (const auto& [name, value] : batch.scores.value().metrics)
    values[values.contains(name) ? "extra/" + name : name] = value;
  return ordered_line(leading, values);
}

// A line's step is the first that trains on its group.
void write_rollouts(File& file, const StepResult& result, const RolloutSchedule& schedule) {
  const Batch& batch = *result.graded.batch;
  const Scores& scores = batch.scores.value();
  size_t i = 0;
  for (int64_t g = 0; g < std::ssize(batch.rollout.groups); ++g) {
    const Group& group = batch.rollout.groups[g];
    const int64_t slices_later = (g - result.groups.begin) / schedule.groups_per_step;
    std::string lines;
    for (size_t c = 0; c < group.completions.size(); ++c, ++i) {
      const Completion& completion = group.completions[c];
      Json rest =
          scores.notes.empty() ? Json::object() : parse_json(scores.notes[i], "a reward's note");
      rest.update({{"prompt_ids", group.prompt},
                   {"completion_ids", completion.tokens},
                   {"logprobs", completion.logprobs}});
      Json rewards;
      for (const Reward& reward : scores.rewards)
        rewards[reward.name] = json_or_null(reward.values[i]);
      lines += ordered_line({{"step", result.step + std::max<int64_t>(slices_later, 0)},
                             {"batch", batch.index},
                             {"group", g},
                             {"policy_version", batch.rollout.policy_version},
                             {"weights_digest", batch.rollout.weights_digest},
                             {"row", group.row},
                             {"reward", json_or_null(result.graded.rewards[i])},
                             {"rewards", rewards},
                             {"advantage", result.graded.advantages[g][c]},
                             {"finish_reason", completion.finished ? "stop" : "length"}},
                            rest);
      lines += '\n';
    }
    file.write(lines);
  }
}

// Where the line that ends at `end` begins.
int64_t line_start(const File& file, int64_t end) {
  std::string text;
  for (int64_t at = end - 1; at > 0;) {
    text.resize(std::min<int64_t>(at, 1 << 12));
    at -= std::ssize(text);
    file.read(at, std::as_writable_bytes(std::span(text)));
    if (const size_t found = text.rfind('\n'); found != std::string::npos)
      return at + static_cast<int64_t>(found) + 1;
  }
  return 0;
}

// A step writes one line to a log, or a whole batch of rollouts, whose first group bears its step.
int64_t size_at_step(const File& log, int64_t step) {
  int64_t size = log.size();
  for (int64_t end = size; end > 0;) {
    const int64_t begin = line_start(log, end);
    std::string text(end - begin, '\0');
    log.read(begin, std::as_writable_bytes(std::span(text)));
    const Json line = Json::parse(text, nullptr, false);
    const bool whole = text.ends_with('\n') && line.contains("step");
    if (whole && line["step"] <= step) break;
    if (!whole || line.value("group", Json(0)) == 0) size = begin;
    end = begin;
  }
  return size;
}

}  // namespace

std::string LogWriter::append(const StepResult& result, const RolloutSchedule& schedule) {
  if (result.first_use) {
    File file(folder_ / kRolloutsLog, File::Mode::kAppend);
    write_rollouts(file, result, schedule);
  }
  if (const RouterTotals& routers = result.lesson.routers; routers.decisions > 0) {
    auto load = routers.load;
    std::erase_if(load, [](const auto& layer) { return layer.empty(); });
    File(folder_ / kExpertsLog, File::Mode::kAppend)
        .write(ordered_line({{"step", result.step}}, {{"load", load}}) + "\n");
  }
  std::string line = metrics_line(result);
  File(folder_ / kMetricsLog, File::Mode::kAppend).write(line + "\n");
  return line;
}

void LogWriter::sync() const {
  for (const char* name : kLogs) {
    if (fs::exists(folder_ / name)) File(folder_ / name, File::Mode::kAppend).sync();
  }
}

void LogWriter::rewind(int64_t step) const {
  for (const char* name : std::views::reverse(kLogs)) {
    const Path path = folder_ / name;
    if (!fs::exists(path)) continue;
    File(path, File::Mode::kAppend).truncate(size_at_step(File(path, File::Mode::kRead), step));
  }
}

StepDigests logged_digests(const Path& folder) {
  StepDigests digests;
  std::ifstream in(folder / kMetricsLog, std::ios::binary);
  for (std::string text; std::getline(in, text) && !in.eof();) {
    Json line = Json::parse(text, nullptr, false);
    if (line.is_object() && line["step"].is_number_integer() &&
        line["weights_digest"].is_string()) {
      digests[line["step"]] = line["weights_digest"];
    }
  }
  return digests;
}

LogReader::LogReader(const Path& folder) : rollouts_(folder / kRolloutsLog) {
  read_json_lines(folder / kMetricsLog, 0, [&](const Json& line, int64_t) {
    digests_[line.at("step")] = line.at("weights_digest");
    return true;
  });
  read_json_lines(rollouts_, 0, [&](const Json& line, int64_t offset) {
    batch_offsets_.try_emplace(line.at("batch"), offset);
    return true;
  });
}

LoggedBatch LogReader::batch(int64_t index) const {
  LoggedBatch logged;
  if (!batch_offsets_.contains(index)) return logged;
  read_json_lines(rollouts_, batch_offsets_.at(index), [&](const Json& line, int64_t) {
    const int64_t group = line.at("group");
    if (line.at("batch") != index || group + 1 < std::ssize(logged.groups)) return false;
    if (logged.groups.empty()) logged.first_step = line.at("step");
    if (logged.groups.empty() || group >= std::ssize(logged.groups)) {
      logged.groups.push_back({line.at("row"), line.at("prompt_ids").get<Tokens>(), {}});
    }
    logged.groups.back().completions.push_back({line.at("completion_ids").get<Tokens>(),
                                                line.at("logprobs").get<std::vector<float>>(),
                                                line.at("finish_reason") == "stop"});
    logged.rewards.push_back(number_or_none(line.at("reward")));
    return true;
  });
  return logged;
}

}  // namespace zerodrift
