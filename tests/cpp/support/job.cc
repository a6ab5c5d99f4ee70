#include "support/job.h"

#include <sstream>
#include <utility>

#include "learn/losses/supervised.h"

namespace zerodrift::test {

Job::Job(const Options& given, Path model_folder) : model(std::move(model_folder)), options(given) {
  options.output_dir = folder.path();
  if (is_supervised(options)) {
    dataset = tiny_examples();
  } else {
    callbacks.reward = tiny_reward;
  }
  callbacks.on_notice = [this](const std::string& text) { notices += text + "\n"; };
}

std::vector<Json> Job::lines(const std::string& log) const {
  std::vector<Json> all;
  read_json_lines(folder / log, 0, [&](const Json& line, int64_t) {
    all.push_back(line);
    return true;
  });
  return all;
}

Json Job::column(const std::string& log, const std::string& field) const {
  Json values = Json::array();
  for (const Json& line : lines(log)) values.push_back(line.at(field));
  return values;
}

std::string Job::record() const {
  std::string text;
  std::istringstream lines(read_file(folder / "metrics.jsonl"));
  for (std::string line; std::getline(lines, line);) {
    Json metrics = Json::parse(line);
    metrics.erase("step_time");
    metrics.erase("tokens_per_second");
    text += metrics.dump() + "\n";
  }
  for (const char* name : {"rollouts.jsonl", "losses.jsonl", "examples.jsonl", "experts.jsonl",
                           "final/model.safetensors", "final/adapter_model.safetensors"}) {
    if (!std::filesystem::exists(folder / name)) continue;
    text += fmt::format("{} {}\n", name, file_digest(folder / name).hex());
  }
  return text;
}

}  // namespace zerodrift::test
