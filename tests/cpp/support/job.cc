#include "support/job.h"

#include <sstream>
#include <utility>

#include "io/json.h"

namespace zerodrift::test {

Job::Job(const Options& given, Path model_folder) : model(std::move(model_folder)), options(given) {
  options.output_dir = folder.path();
  callbacks.reward = tiny_reward;
  callbacks.on_notice = [this](const std::string& text) { notices += text + "\n"; };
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
  for (const char* name : {"rollouts.jsonl", "experts.jsonl", "final/model.safetensors",
                           "final/adapter_model.safetensors"}) {
    if (!std::filesystem::exists(folder / name)) continue;
    text += fmt::format("{} {}\n", name, file_digest(folder / name).hex());
  }
  return text;
}

}  // namespace zerodrift::test
