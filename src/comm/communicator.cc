#include "comm/communicator.h"

#include <dlfcn.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/check.h"

namespace zerodrift {
namespace {

constexpr const char* kPlugin = "libzerodrift_mpi.so";

struct Launcher {
  const char* size;
  const char* rank;
};

// Open MPI, MPICH's family, and srun.
constexpr std::array kLaunchers = {Launcher{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"},
                                   Launcher{"PMI_SIZE", "PMI_RANK"},
                                   Launcher{"SLURM_STEP_NUM_TASKS", "SLURM_PROCID"}};

class SingleProcess : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  int local_size() const override { return 1; }
  void exchange(Channel /*channel*/, std::span<const Message> sends,
                std::span<const Message> receives) override {
    ZD_CHECK(sends.empty() && receives.empty());
  }
  [[noreturn]] void abort(const std::string& reason) override { throw RunError(reason); }
};

int variable(const char* name) {
  const char* text = std::getenv(name);
  return text != nullptr ? static_cast<int>(std::strtol(text, nullptr, 10)) : 0;
}

bool is_set(const char* name) { return std::getenv(name) != nullptr; }

bool is_srun(const Launcher& one) { return &one == &kLaunchers.back(); }

// `srun -n 8 --pty bash` gives one shell the variables of a task. The tasks of an srun that is
// typed there inherit SLURM_PTY_PORT, but have no terminal.
bool in_srun_shell() {
  static const bool kInside = is_set("SLURM_PTY_PORT") && std::ifstream("/dev/tty").is_open();
  return kInside;
}

// The first launcher that has left its mark decides: mpirun may itself be started by srun.
const Launcher* launcher() {
  for (const Launcher& one : kLaunchers) {
    if (is_srun(one) && in_srun_shell()) break;
    if (variable(one.size) > 0) return variable(one.size) > 1 ? &one : nullptr;
  }
  return nullptr;
}

// The plugin lies beside this code or in ../lib, or else on the loader's path.
void* open_plugin() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&open_plugin), &self);
  const auto folder =
      std::filesystem::path(self.dli_fname != nullptr ? self.dli_fname : "").parent_path();
  for (const auto& path : {folder / kPlugin, folder / "../lib" / kPlugin}) {
    if (std::filesystem::exists(path)) return dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  }
  return dlopen(kPlugin, RTLD_NOW | RTLD_GLOBAL);
}

std::shared_ptr<Communicator> join_job(int expected_size) {
  void* plugin = open_plugin();
  void* join = plugin != nullptr ? dlsym(plugin, "zerodrift_join_mpi") : nullptr;
  if (join == nullptr) {
    fail(
        "this process is one of {} ranks, but zerodrift's MPI support cannot be loaded ({}); "
        "install Open MPI with its development files, and then install zerodrift again",
        expected_size, dlerror());
  }
  // The plugin owns it until the process ends.
  Communicator* communicator = reinterpret_cast<Communicator* (*)()>(join)();
  if (communicator->size() != expected_size) {
    fail(
        "the launcher started {} ranks, but MPI sees {}; use the mpirun of the MPI that zerodrift "
        "was built with, or srun --mpi=pmix",
        expected_size, communicator->size());
  }
  return {communicator, [](Communicator*) {}};
}

}  // namespace

std::shared_ptr<Communicator> world() {
  if (launcher() == nullptr) return single_process();
  if (is_srun(*launcher()) && !is_set("PMIX_RANK") && !is_set("PMI_RANK")) {
    fail(
        "this process is one of {} Slurm tasks that have no MPI; start ranks with srun --mpi=pmix, "
        "or unset SLURM_STEP_NUM_TASKS to run alone",
        variable(launcher()->size));
  }
  static const std::shared_ptr<Communicator> kJob = join_job(variable(launcher()->size));
  return kJob;
}

int launched_rank() { return launcher() != nullptr ? variable(launcher()->rank) : 0; }

int launched_ranks() { return launcher() != nullptr ? variable(launcher()->size) : 1; }

std::shared_ptr<Communicator> single_process() { return std::make_shared<SingleProcess>(); }

}  // namespace zerodrift
