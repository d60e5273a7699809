#include "shardwise/exec/limits.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "absl/strings/str_format.h"
#include "shardwise/base/status.h"
#include "shardwise/layout/reduction.h"

namespace shardwise {
namespace {

absl::Status CheckReduction(const Slot& slot) {
  const Reduce reduce = slot.spec.layout().reduce;
  const DType dtype = slot.spec.dtype();
  if (HasReduction(dtype, reduce)) return absl::OkStatus();
  return Invalid(
      Printable(slot.tensor), " is ", Name(dtype), ", but P(", Name(reduce),
      ") runs only on ",
      reduce == Reduce::kAvg ? "floats; use sum" : "bool; use max or min");
}

absl::Status CheckKernel(const Program& program, const Step& step,
                         const Device& device) {
  const bool reads = !step.reads.empty() && step.reads[0] != kAbsent;
  const DType dtype =
      program.slots[reads ? step.reads[0] : step.writes].spec.dtype();
  const auto lacks = [&](absl::string_view what) {
    return absl::UnimplementedError(
        absl::StrCat("device ", device.name(), " has no kernel ",
                     Quoted(step.kernel), " for ", what));
  };
  if (!device.Supports(step.kernel, dtype)) return lacks(Name(dtype));
  if (device.TakesAnyShards()) return absl::OkStatus();
  const Site& site = program.sites[step.site];
  const auto& tensors = site.space->declaration().tensors;
  for (int id = 0; id < std::ssize(tensors); ++id) {
    if (!site.space->UsedAcross(id).blocks.is_plain())
      return lacks("interleaved shards");
    const Layout layout = site.space->Used(site.strategy, id)
                              .Only(site.space->mesh().wide_axes());
    for (int d = 0; d < layout.num_dims; ++d) {
      if (!layout.IsPlain(d)) return lacks("interleaved shards");
      if (tensors[id].dims[d].own && !layout.dims[d].empty())
        return lacks("a split along the dim that it cuts");
    }
  }
  return absl::OkStatus();
}

}  // namespace

double MemoryLimit() {
  const auto page = static_cast<double>(sysconf(_SC_PAGESIZE));
  double limit = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * page;
  for (const char* path : {"/sys/fs/cgroup/memory.max",
                           "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    double bytes = 0;
    if (std::ifstream(path) >> bytes) limit = std::min(limit, bytes);
  }
  rlimit address_space{};
  if (getrlimit(RLIMIT_AS, &address_space) == 0) {
    // Libraries and the stacks of threads take up much of a small one. OpenBLAS
    // maps 128 MiB more at its first product, and hangs if it cannot.
    double pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const double taken = pages * page + 0x1p27 + 0x1p25;
    limit = std::clamp(static_cast<double>(address_space.rlim_cur) - taken, 0.0,
                       limit);
  }
  return limit;
}

absl::Status CheckMemory(double bytes, absl::string_view what) {
  // Sweeps ask thousands of times a second about a few kilobytes.
  if (bytes < 0x1p24 || bytes <= MemoryLimit()) return absl::OkStatus();
  return TooLarge(absl::StrFormat(
      "%s needs about %.3g GiB of memory, past the %.3g GiB that this process "
      "may use; use smaller shapes or fewer devices",
      what, bytes * 0x1p-30, MemoryLimit() * 0x1p-30));
}

double ExecutionBytes(const Program& program, const Backend& backend) {
  int held = 0;
  for (int rank = Places(program).size(); rank-- > 0;) {
    held += backend.communicator->Holds(rank) ? 1 : 0;
  }
  double terms = 0;
  for (const Step& step : program.steps) {
    const bool accumulates = step.kind == StepKind::kAccumulate;
    if (step.move().reduced().empty() && !accumulates) continue;
    const int count = accumulates ? program.pipeline.microbatches
                      : step.kind == StepKind::kAllReduce
                          ? 1
                          : step.source.mesh().Count(step.move().reduced());
    terms =
        std::max(terms, static_cast<double>(step.target.LocalBytes(0)) * count);
  }
  double bytes = (static_cast<double>(program.MemoryBytes()) + terms) * held;
  for (int slot : program.outputs) {
    if (slot == kAbsent) continue;
    const TensorSpec spec = program.BatchSpec(slot);
    bytes +=
        static_cast<double>(NumElements(spec.shape())) * SizeOf(spec.dtype());
  }
  return bytes;
}

absl::Status CheckRanks(const Program& program) {
  const Places places(program);
  const Mesh& mesh = places.world();
  if (mesh.num_devices() > kMaxExecutedDevices) {
    return TooLarge("mesh ", mesh.ToString(), " has ", mesh.num_devices(),
                    " devices, past the limit of ", kMaxExecutedDevices,
                    " that can be run; use a smaller mesh");
  }
  if (program.pipeline.microbatches > kMaxDevices / mesh.num_devices()) {
    return TooLarge(
        "the micro-batches times the devices are past the limit of ",
        kMaxDevices, " that can be run; use fewer");
  }
  for (const Step& step : program.steps) {
    const int64_t pairs = int64_t{step.target.mesh().num_devices()} *
                          (step.kind == StepKind::kTransfer
                               ? step.source.mesh().num_devices()
                               : step.source.mesh().Count(step.axes));
    if (!Communicates(step.kind) || pairs <= kMaxExecutedPairs) continue;
    return TooLarge(Name(step.kind), " of ", Printable(step.tensor), " links ",
                    pairs, " pairs of ranks, past the limit of ",
                    kMaxExecutedPairs, " that can be run; use a smaller mesh");
  }
  return absl::OkStatus();
}

namespace {

absl::Status CheckHere(const Program& program, const Backend& backend) {
  SW_RETURN_IF_ERROR(CheckSizesKnown(program, "running it"));
  SW_RETURN_IF_ERROR(CheckRanks(program));
  const Places places(program);
  const absl::Status fits = backend.communicator->CheckMesh(places.world());
  SW_RETURN_IF_ERROR(places.has_one_mesh()
                         ? fits
                         : WithContext(fits, "the plan's meshes as one"));
  for (const Slot& slot : program.slots)
    SW_RETURN_IF_ERROR(CheckReduction(slot));
  for (const Step& step : program.steps) {
    if (step.kind != StepKind::kKernel) continue;
    SW_RETURN_IF_ERROR(CheckKernel(program, step, *backend.device));
  }
  for (const Slot& slot : program.slots) {
    if (backend.device->Stores(slot.spec.dtype())) continue;
    return absl::UnimplementedError(
        absl::StrCat("device ", backend.device->name(), " has no ",
                     Name(slot.spec.dtype())));
  }
  return CheckMemory(ExecutionBytes(program, backend), "running the plan");
}

}  // namespace

absl::Status CheckExecutable(const Program& program, const Backend& backend) {
  if (backend.device == nullptr || backend.communicator == nullptr) {
    return Invalid("a backend needs both a device and a communicator");
  }
  // One process may lack a kernel, or the memory, that the others have.
  return backend.communicator->Agree("the start of a run",
                                     CheckHere(program, backend));
}

}  // namespace shardwise
