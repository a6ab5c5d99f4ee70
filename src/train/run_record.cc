#include "train/run_record.h"

#include "base/check.h"
#include "base/text.h"
#include "io/options_json.h"
#include "kernels/contract.h"

namespace zerodrift {
namespace {

constexpr const char* kFile = "run.json";

}  // namespace

Json RunRecord::to_json() const {
  Json lengths = Json::array();
  for (const auto& [from_step, total_steps] : length.history()) {
    lengths.push_back({{"from_step", from_step}, {"total_steps", total_steps}});
  }
  return {{"format_version", kFormatVersion},   {"numerics_version", kNumericsVersion},
          {"options", result_options(options)}, {"model", model_folder.string()},
          {"initial_digest", initial_digest},   {"dataset_digest", dataset_digest},
          {"longest_prompt", longest_prompt},   {"lengths", lengths}};
}

RunRecord RunRecord::from_json(const Json& json, const std::string& source) {
  try {
    for (const auto& [key, ours] :
         {std::pair("format_version", kFormatVersion), {"numerics_version", kNumericsVersion}}) {
      if (json.at(key) != ours) {
        fail("{} has {} {}, but this zerodrift has {}; use the release that wrote it", source, key,
             json_line(json.at(key)), ours);
      }
    }
    std::vector<RunLength::Span> history;
    for (const Json& span : json.at("lengths")) {
      history.push_back({span.at("from_step"), span.at("total_steps")});
    }
    if (history.empty()) fail("{} is damaged: it has no lengths", source);
    return {options_from_json(json.at("options")),
            json.at("model").get<std::string>(),
            json.at("initial_digest"),
            json.at("dataset_digest"),
            json.at("longest_prompt"),
            RunLength(history)};
  } catch (const Json::exception& error) {
    fail("{} is damaged: {}", source, error.what());
  }
}

RunRecord RunRecord::read(const Path& run_folder) {
  const Path path = run_folder / kFile;
  if (!std::filesystem::exists(path))
    fail("'{}' holds no run: it has no {}", run_folder.string(), kFile);
  return from_json(read_json(path), path.string());
}

void RunRecord::write(const Path& run_folder) const { write_json(run_folder / kFile, to_json()); }

Json differing_options(const Options& first, const Options& second) {
  const Json ours = result_options(first);
  const Json theirs = result_options(second);
  Json differing = Json::object();
  for (const auto& [name, value] : ours.items()) {
    if (value != theirs[name]) differing[name] = Json::array({value, theirs[name]});
  }
  return differing;
}

void check_same_run(const RunRecord& stored, const RunRecord& wanted,
                    const std::string& stored_digest) {
  const Json differing = differing_options(stored.options, wanted.options);
  std::vector<std::string> changes;
  for (const auto& [name, values] : differing.items()) {
    if (name == "max_steps" || name == "num_train_epochs") continue;
    changes.push_back(
        fmt::format("{} was {} and is now {}", name, json_line(values[0]), json_line(values[1])));
  }
  if (!changes.empty()) {
    fail("cannot resume, since options that define the result have changed: {}",
         format_list(changes));
  }
  if (stored.dataset_digest != wanted.dataset_digest) {
    fail("cannot resume: the dataset, its tokenisation or the reward functions have changed");
  }
  // The checkpoint itself may stand in for the model, unless that is needed as the KL reference.
  const bool stands_in = wanted.initial_digest == stored_digest && wanted.options.beta == 0;
  if (wanted.initial_digest != stored.initial_digest && !stands_in) {
    fail("cannot resume: the run began from the model {} (digest {}), but {} has the digest {}",
         stored.model_folder.string(), stored.initial_digest, wanted.model_folder.string(),
         wanted.initial_digest);
  }
  if (wanted.length.total() < stored.length.total()) {
    fail(
        "cannot resume: the run has {} steps and max_steps now gives {}; to leave early, use "
        "stop_after_steps",
        stored.length.total(), wanted.length.total());
  }
}

}  // namespace zerodrift
