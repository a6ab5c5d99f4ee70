#include "train/checkpoint.h"

namespace zerodrift {
namespace {

namespace fs = std::filesystem;

// The file's first member is the checksum of the bytes that follow that line.
std::string sealed(std::string_view rest) {
  return fmt::format("{{\"checksum\": \"{}\",\n{}", Digest::of(rest).hex(), rest);
}

}  // namespace

void Checkpoint::write(const Path& folder, const RunRecord& record, Executor& executor,
                       TrainingLoop& loop) {
  const PolicyStore& policy = executor.policy();
  Json state = {{"format_version", kFormatVersion}, {"run", record.to_json()}};
  std::vector<FileDigest> hashed;
  policy.with_master([&](const MasterWeights&) {
    hashed = executor.write_weights(folder);
    state["policy_version"] = policy.version();
    state["weights_digest"] = policy.digest().hex();
  });
  state["counters"] = loop.write_state(folder, &hashed);
  Json& files = state["files"];
  for (const auto& [name, digest] : hashed) files[name] = digest.hex();
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().lexically_relative(folder).string();
    if (entry.is_regular_file() && !files.contains(name))
      files[name] = file_digest(entry.path()).hex();
  }
  write_file(folder / kStateFile, sealed(json_text(state).substr(2)));
}

Checkpoint Checkpoint::open(const Path& folder) {
  if (!fs::is_directory(folder)) fail("there is no checkpoint folder '{}'", folder.string());
  const auto damaged = [&](const std::string& file, const char* problem) {
    fail("the checkpoint {} is damaged: {} {}", folder.string(), file, problem);
  };
  if (!fs::exists(folder / kStateFile)) damaged(kStateFile, "is missing");
  const std::string source = (folder / kStateFile).string();
  const std::string text = read_file(folder / kStateFile);
  const Json state = parse_json(text, source);
  check_format(state, source);
  if (text != sealed(text.substr(text.find('\n') + 1))) damaged(kStateFile, "fails its checksum");

  const RunRecord record = RunRecord::from_json(state.at("run"), source);
  for (const auto& [name, digest] : state.at("files").items()) {
    if (!fs::exists(folder / name)) damaged(name, "is missing");
    if (digest != file_digest(folder / name).hex()) damaged(name, "fails its checksum");
  }
  return {folder, state, record};
}

void Checkpoint::load(TrainingLoop& loop) const {
  loop.read_state(folder, state.at("counters"), state.at("policy_version"), digest());
}

void Checkpoint::fork(Executor& executor) const {
  try {
    record.check_arithmetic(defining_config(executor.policy().model()));
    executor.read_moments(folder, false);
    executor.restore(folder, 0, digest());
  } catch (const InputError& error) {
    fail("cannot fork from {}, which needs the same model and the same adapters: {}",
         folder.string(), error.what());
  }
}

Parent Checkpoint::as_parent() const {
  return {fs::absolute(folder), step(), digest(), record.inherited_steps() + step()};
}

}  // namespace zerodrift
