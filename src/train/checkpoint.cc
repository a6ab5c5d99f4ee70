#include "train/checkpoint.h"

namespace zerodrift {
namespace {

namespace fs = std::filesystem;

constexpr const char* kStateFile = "state.json";

}  // namespace

void Checkpoint::write(const Path& folder, const RunRecord& record, const PolicyStore& policy,
                       Stepper& stepper, const Json& log_sizes) {
  Json state = {{"run", record.to_json()}, {"logs", log_sizes}};
  policy.with_master([&](const Master&) {
    policy.save(folder, false);
    state["policy_version"] = policy.version();
    state["weights_digest"] = policy.digest().hex();
  });
  state["counters"] = stepper.write_state(folder);
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_regular_file()) continue;
    state["files"][entry.path().lexically_relative(folder).string()] =
        file_digest(entry.path()).hex();
  }
  state["checksum"] = Digest::of(json_line(state)).hex();
  write_json(folder / kStateFile, state);
}

Checkpoint Checkpoint::open(const Path& folder) {
  if (!fs::is_directory(folder)) fail("there is no checkpoint folder '{}'", folder.string());
  const auto damaged = [&](const std::string& file, const char* problem) {
    fail("the checkpoint {} is damaged: {} {}", folder.string(), file, problem);
  };
  if (!fs::exists(folder / kStateFile)) damaged(kStateFile, "is missing");
  Json state = read_json(folder / kStateFile);
  const Json checksum = state["checksum"];
  state.erase("checksum");
  if (checksum != Digest::of(json_line(state)).hex()) damaged(kStateFile, "fails its checksum");

  RunRecord record = RunRecord::from_json(state.at("run"), (folder / kStateFile).string());
  for (const auto& [name, digest] : state.at("files").items()) {
    if (!fs::exists(folder / name)) damaged(name, "is missing");
    if (digest != file_digest(folder / name).hex()) damaged(name, "fails its checksum");
  }
  return {folder, state, record};
}

void Checkpoint::load(Stepper& stepper) const {
  stepper.read_state(folder, state.at("counters"), state.at("policy_version"), digest());
}

}  // namespace zerodrift
