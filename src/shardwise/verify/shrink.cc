#include "shardwise/verify/shrink.h"

#include <array>
#include <set>

#include "absl/strings/str_join.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/limits.h"
#include "shardwise/infer/plan_check.h"
#include "shardwise/reshard/route.h"
#include "shardwise/verify/oracle.h"
#include "shardwise/verify/resizer.h"

namespace shardwise {
namespace {

// They do not depend on the machine, so that all the processes of a job agree.
constexpr double kSmallBytes = 0x1p28;
constexpr double kSmallLoops = 0x1p28;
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
  double points = 0;
  for (const Site& site : program.sites) {
    points += LoopPoints(site.space->declaration());
  }
  return points <= kSmallLoops && Weight(program) <= kSmallBytes &&
         CheckRanks(program).ok();
}

// For the shortest of a mesh's distinct sizes, the next, and so on. Axes of
// unlike sizes may have to stay so, for one to cut a dim evenly and one not.
using AxisSizes = std::array<int64_t, kMaxMeshAxes>;
constexpr AxisSizes kShorterAxes[] = {
    {16, 16, 16, 16, 16, 16, 16, 16}, {8, 8, 8, 8, 8, 8, 8, 8},
    {4, 6, 10, 14, 22, 26, 34, 38},   {4, 4, 4, 4, 4, 4, 4, 4},
    {2, 4, 8, 16, 32, 64, 128, 256},  {2, 3, 5, 7, 11, 13, 17, 19},
    {2, 2, 2, 2, 2, 2, 2, 2}};

// `mesh`, then ever smaller ones.
std::vector<Mesh> MeshesFor(const Mesh& mesh, bool may_drop_devices) {
  std::vector<Mesh> meshes = {mesh};
  if (!may_drop_devices) return meshes;
  std::set<int64_t> distinct(mesh.shape().begin(), mesh.shape().end());
  distinct.erase(1);
  for (const AxisSizes& shorter : kShorterAxes) {
    std::vector<int64_t> shape = mesh.shape();
    for (int64_t& size : shape) {
      size = std::min(
          size,
          shorter[std::distance(distinct.begin(), distinct.lower_bound(size))]);
    }
    if (shape != mesh.shape() && shape != meshes.back().shape()) {
      meshes.push_back(*Mesh::Create(shape, mesh.names()));
    }
  }
  return meshes;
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
  if (step.source.layout().HasWindows() || step.target.layout().HasWindows()) {
    step.kind =
        Router(step.source.shape(), step.source.dtype(), program.mesh, nullptr)
            .Moves(step.source.layout(), step.target.layout())[0]
            .kind;
  } else if (!same_mesh && Communicates(step.kind) &&
             step.kind != StepKind::kDispatch) {
    const AxisSet wide = program.mesh.wide_axes();
    step.axes = SpannedAxes(step.source.shape(), program.mesh,
                            step.source.layout().Only(wide),
                            step.target.layout().Only(wide));
    if (step.kind == StepKind::kPermute) step.kind = StepKind::kExchange;
  }
  step.comm_bytes = BytesOf(step, program);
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
      if (spec) spec = program.slots[slots[i]].spec;
    }
  };
  resize(summary.given.specs, program.inputs);
  const OpCall* call = SoleCall(summary.op, program);
  resize(summary.inputs.specs,
         call != nullptr ? std::vector(program.sites[0].inputs.begin(),
                                       program.sites[0].inputs.end())
                         : program.inputs);
  resize(summary.outputs.specs, program.outputs);
  resize(summary.pinned, program.outputs);
  if (call != nullptr) {
    summary.attrs = call->attrs;
    summary.strategy = program.sites[0].space->Id(program.sites[0].strategy);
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
  may_drop_devices &= Places(plan.source().program()).has_one_mesh();
  for (const Mesh& mesh : MeshesFor(plan.mesh(), may_drop_devices)) {
    const Program& so_far = best.source().program();
    if (IsSmall(so_far)) break;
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
