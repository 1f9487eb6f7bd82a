
#include <cstdlib>

#include "comm/world_impl.hpp"
#include "lockstep/core/format.hpp"

namespace lockstep {
namespace {

bool is_set(const char* name) {
  return std::getenv(name) != nullptr;
}

long number_in(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? 0 : std::strtol(value, nullptr, 10);
}

}  // namespace

bool was_launched() {
  return is_set("OMPI_COMM_WORLD_SIZE") || is_set("PMIX_RANK");
}

std::optional<std::string> launcher_fault() {
  if (was_launched()) {
    return std::nullopt;
  }
  // Left to MPI_Init, these either abort with a misleading message or form N worlds of one.
  if (const long tasks = number_in("SLURM_STEP_NUM_TASKS"); tasks > 1) {
    return fmt::format("srun started {} tasks that cannot find each other; use srun --mpi=pmix",
                       tasks);
  }
  for (const char* name : {"PMI_SIZE", "MV2_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"}) {
    if (const long tasks = number_in(name); tasks > 1) {
      return fmt::format(
          "the launcher of another MPI started {} copies ({} is set); use Open MPI's mpirun, or "
          "srun --mpi=pmix",
          tasks, name);
    }
  }
  return std::nullopt;
}

long launched_ranks() {
  const long from_mpirun = number_in("OMPI_COMM_WORLD_SIZE");
  return from_mpirun > 0 ? from_mpirun : number_in("SLURM_STEP_NUM_TASKS");
}

bool is_first_launched() {
  return number_in("SLURM_PROCID") == 0 && number_in("PMI_RANK") == 0 &&
         number_in("OMPI_COMM_WORLD_RANK") == 0;
}

}  // namespace lockstep
