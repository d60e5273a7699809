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
constexpr int kMostMicrobatches = 2;

// Every rank's shards at their peak, and every tensor twice in float64.
double Weight(const Program& program) {
  double bytes =
      static_cast<double>(program.MemoryBytes()) * Places(program).size();
  for (const auto& [tensor, spec, across] : program.slots) {
    bytes += 16 * static_cast<double>(NumElements(spec.shape())) *
             (across.varies() ? program.pipeline.microbatches : 1);
  }
  return bytes;
}

bool IsSmall(const Program& program) {
  double points = 0;
  for (const Site& site : program.sites) {
    points += LoopPoints(site.space->whole().declaration());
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

// With the program's meshes, and then with ever smaller ones.
std::vector<Pipeline> PipelinesFor(const Program& program,
                                   bool may_drop_devices) {
  std::vector<Pipeline> all = {
      {program.Stages(), program.pipeline.chunks,
       std::min(program.pipeline.microbatches, kMostMicrobatches)}};
  for (const AxisSizes& shorter : kShorterAxes) {
    if (!may_drop_devices) break;
    Pipeline smaller = all[0];
    int64_t devices = 0;
    bool is_new = false;
    for (size_t s = 0; s < smaller.stages.size(); ++s) {
      Mesh& mesh = smaller.stages[s];
      std::vector<int64_t> shape = mesh.shape();
      std::set<int64_t> distinct(shape.begin(), shape.end());
      distinct.erase(1);
      for (int64_t& size : shape) {
        size =
            std::min(size, shorter[std::distance(distinct.begin(),
                                                 distinct.lower_bound(size))]);
      }
      is_new |= shape != mesh.shape() && shape != all.back().stages[s].shape();
      mesh = Mesh::Create(shape, mesh.names())->From(devices);
      devices += mesh.num_devices();
    }
    if (is_new) all.push_back(std::move(smaller));
  }
  return all;
}

Step Resized(Step step, const Program& program, bool same_mesh) {
  step.target = program.slots[step.writes].spec;
  step.comm_seconds = 0;
  if (step.kind == StepKind::kKernel) {
    step.source = step.target;
    return step;
  }
  step.source = program.slots[step.reads[0]].spec;
  const Mesh& mesh = step.source.mesh();
  // Which shards coincide depends on the sizes of the axes.
  if (step.source.layout().HasWindows() || step.target.layout().HasWindows()) {
    step.kind = Router(step.source.shape(), step.source.dtype(), mesh, nullptr)
                    .Moves(step.source.layout(), step.target.layout())[0]
                    .kind;
  } else if (!same_mesh && Communicates(step.kind) &&
             step.kind != StepKind::kDispatch &&
             step.kind != StepKind::kTransfer) {
    const AxisSet wide = mesh.wide_axes();
    step.axes =
        SpannedAxes(step.source.shape(), mesh, step.source.layout().Only(wide),
                    step.target.layout().Only(wide));
    if (step.kind == StepKind::kPermute) step.kind = StepKind::kExchange;
  }
  step.comm_bytes = BytesOf(step, program);
  return step;
}

absl::StatusOr<Plan> Within(const Plan& plan, const Pipeline& smaller) {
  SW_ASSIGN_OR_RETURN(Program program,
                      Resize(plan.source().program(), smaller));
  const bool same_meshes = smaller.stages == plan.stages();
  for (const Step& step : plan.steps())
    program.steps.push_back(Resized(step, program, same_meshes));
  PlanSource::Summary summary = plan.source().summary();
  summary.cost.reset();
  const auto resize = [&](Specs& specs, const std::vector<int>& slots) {
    for (size_t i = 0; i < specs.size(); ++i) {
      std::optional<TensorSpec>& spec = specs[i];
      if (spec) spec = program.BatchSpec(slots[i]);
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
  if (before.microbatches() != after.microbatches()) {
    changes.push_back(absl::StrCat(before.microbatches(), " micro-batches to ",
                                   after.microbatches()));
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
  const Program& program = plan.source().program();
  may_drop_devices &=
      Places(program).has_one_mesh() || !program.pipeline.stages.empty();
  for (const Pipeline& pipeline : PipelinesFor(program, may_drop_devices)) {
    const Program& so_far = best.source().program();
    if (IsSmall(so_far)) break;
    int64_t devices = 0;
    for (const Mesh& mesh : pipeline.stages) devices += mesh.num_devices();
    if (devices > kMaxExecutedDevices) continue;
    absl::StatusOr<Plan> smaller = Within(plan, pipeline);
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
