#include "train/logs.h"

#include <algorithm>
#include <fstream>
#include <ranges>

#include "io/ordered_line.h"
#include "train/run_folder.h"

namespace zerodrift {
namespace {

namespace fs = std::filesystem;

std::string metrics_line(const StepResult& result) {
  Json values = result.backward.metrics.values();
  for (const auto& [name, value] : result.backward.metrics.values()) {
    const bool count = name == "num_tokens" || name == "policy_lag" || name == "rollouts_dropped" ||
                       name == "parity/tokens_checked" || name == "publication/slices_verified" ||
                       name.starts_with("bytes_sent/") || name.starts_with("dynamic_sampling/");
    if (count) values[name] = static_cast<int64_t>(value);
  }
  const std::optional<int64_t>& rollout_version = result.report.rollout_version;
  const LeadingFields leading = {
      {"step", result.step},
      {"policy_version", result.policy_version},
      {"rollout_version", rollout_version ? Json(*rollout_version) : Json()},
      {"weights_digest", result.weights_digest}};
  for (const auto& [name, value] : leading) values[name] = value;
  for (const auto& [name, value] : result.report.user_metrics)
    values[values.contains(name) ? "extra/" + name : name] = value;
  return ordered_line(leading, values);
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

std::string LogWriter::append(const StepResult& result, const BatchSource& source) {
  source.write_log(folder_, result.step);
  if (const RouterTotals& routers = result.backward.routers; routers.decisions > 0) {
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

StepDigests read_digests(const Path& folder) {
  StepDigests digests;
  read_json_lines(folder / kMetricsLog, 0, [&](const Json& line, int64_t) {
    digests[line.at("step")] = line.at("weights_digest");
    return true;
  });
  return digests;
}

}  // namespace zerodrift
