#include "shardwise/verify/shrink.h"

#include "absl/strings/str_join.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/limits.h"
#include "shardwise/io/plan_check.h"
#include "shardwise/verify/resizer.h"

namespace shardwise {
namespace {

// They do not depend on the machine, so that all the processes of a job agree.
constexpr double kSmallBytes = 0x1p28;
constexpr double kSmallFlops = 0x1p33;
constexpr size_t kMaxNamedTensors = 4;

// Every rank's shards at their peak, and every tensor twice in float64.
double Weight(const Program& program) {
  double bytes =
      static_cast<double>(program.MemoryBytes()) * program.mesh.num_devices();
  for (const Slot& slot : program.slots) {
    bytes += 16 * static_cast<double>(NumElements(slot.spec.shape()));
  }
  return bytes;
}

bool IsSmall(const Program& program) {
  return Weight(program) <= kSmallBytes &&
         program.Flops() * program.mesh.num_devices() <= kSmallFlops &&
         CheckRanks(program).ok();
}

Mesh Capped(const Mesh& mesh, int64_t longest) {
  std::vector<int64_t> shape = mesh.shape();
  for (int64_t& size : shape) size = std::min(size, longest);
  return shape == mesh.shape() ? mesh : *Mesh::Create(shape, mesh.names());
}

Step Resized(Step step, const Program& program, bool same_mesh) {
  step.target = program.slots[step.writes].spec;
  step.comm_seconds = 0;
  if (step.kind == StepKind::kKernel) {
    step.source = step.target;
    return step;
  }
  step.source = program.slots[step.reads[0]].spec;
  // Which shards coincide depends on the sizes of the axes.
  if (!same_mesh && Communicates(step.kind)) {
    const AxisSet wide = program.mesh.wide_axes();
    step.axes = SpannedAxes(step.source.layout().Only(wide),
                            step.target.layout().Only(wide), program.mesh);
    if (step.kind == StepKind::kPermute) step.kind = StepKind::kExchange;
  }
  step.comm_bytes = LargestReceipt(step.source, step.move());
  return step;
}

absl::StatusOr<Plan> OnMesh(const Plan& plan, const Mesh& mesh) {
  SW_ASSIGN_OR_RETURN(Program program, Resize(plan.source().program(), mesh));
  for (const Step& step : plan.steps()) {
    program.steps.push_back(Resized(step, program, mesh == plan.mesh()));
  }
  PlanSource::Summary summary = plan.source().summary();
  summary.cost.reset();
  const auto resize = [&](Specs& specs, const std::vector<int>& slots) {
    for (size_t i = 0; i < specs.size(); ++i) {
      std::optional<TensorSpec>& spec = specs[i];
      if (spec) spec = program.slots[slots[i]].spec.WithLayout(spec->layout());
    }
  };
  resize(summary.given.specs, program.inputs);
  resize(summary.inputs.specs, program.inputs);
  resize(summary.outputs.specs, program.outputs);
  resize(summary.pinned, program.outputs);
  if (const OpCall* call = SoleCall(summary.op, program)) {
    summary.attrs = call->attrs;
  }
  SW_RETURN_IF_ERROR(CheckPlan(summary, program));
  return MakePlan(std::move(summary), std::move(program));
}

std::vector<std::string> Changes(const Plan& before, const Plan& after) {
  std::vector<std::string> changes;
  if (before.mesh() != after.mesh()) {
    changes.push_back(absl::StrCat("mesh ", before.mesh().ToString(), " to ",
                                   after.mesh().ToString()));
  }
  const auto add = [&](const Operands& large, const Operands& small) {
    for (size_t i = 0; i < large.size(); ++i) {
      const std::optional<TensorSpec>& from = large[i];
      const std::optional<TensorSpec>& to = small[i];
      if (!from || !to || from->shape() == to->shape()) continue;
      changes.push_back(absl::StrCat(Printable(large.names[i]), " ",
                                     ShapeText(from->shape()), " to ",
                                     ShapeText(to->shape())));
    }
  };
  add(before.given(), after.given());
  add(before.outputs(), after.outputs());
  return changes;
}

}  // namespace

absl::StatusOr<std::optional<Shrunk>> Shrink(const Plan& plan,
                                             bool may_drop_devices) {
  Plan best = plan;
  for (const int longest : {kMaxDevices, 16, 8, 4, 3, 2}) {
    const Program& so_far = best.source().program();
    if (IsSmall(so_far)) break;
    const Mesh mesh = Capped(plan.mesh(), longest);
    if (longest < kMaxDevices && (!may_drop_devices || mesh == plan.mesh())) {
      continue;
    }
    if (mesh.num_devices() > kMaxExecutedDevices) continue;
    absl::StatusOr<Plan> smaller = OnMesh(plan, mesh);
    if (absl::IsCancelled(smaller.status())) return smaller.status();
    if (smaller.ok() &&
        (!CheckRanks(so_far).ok() ||
         Weight(smaller->source().program()) < Weight(so_far))) {
      best = *std::move(smaller);
    }
  }
  std::vector<std::string> changes = Changes(plan, best);
  if (changes.empty()) return std::nullopt;
  if (changes.size() > kMaxNamedTensors + 1) {
    changes[kMaxNamedTensors] =
        absl::StrCat("and ", changes.size() - kMaxNamedTensors, " more");
    changes.resize(kMaxNamedTensors + 1);
  }
  return Shrunk{std::move(best), absl::StrJoin(changes, ", ")};
}

}  // namespace shardwise
