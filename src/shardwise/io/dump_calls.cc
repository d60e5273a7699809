// The calls in a plan, as a dump takes them.
#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/io/dump.h"

namespace shardwise {

std::vector<DumpCall> CallsOf(const Plan& plan) {
  const Program& program = plan.source().program();
  if (plan.op() == kReshardOp) {
    return {{{.op = plan.op(),
              .inputs = plan.given().specs,
              .outputs = plan.outputs().specs,
              .cost = plan.cost()}}};
  }
  // For each slot, the one in which its tensor first stood; and for each site,
  // the names of what its stages make.
  std::vector<int> origins(program.slots.size());
  absl::c_iota(origins, 0);
  absl::flat_hash_map<std::pair<int, int>, std::string> made;
  absl::flat_hash_set<std::pair<int, int>> is_read;
  for (const Step& step : program.steps) {
    if (step.kind == StepKind::kKernel) {
      made[{step.site, step.stage}] = step.tensor;
      for (const int id : program.sites[step.site]
                              .space->declaration()
                              .stages[step.stage]
                              .inputs)
        is_read.insert({step.site, id});
    } else if (!step.source.layout().HasWindows() &&
               step.kind != StepKind::kDispatch) {
      origins[step.writes] = origins[step.reads[0]];
    }
  }
  std::vector<DumpCall> calls;
  for (int s = 0; s < std::ssize(program.sites); ++s) {
    const Site& site = program.sites[s];
    const OpCall& call = site.space->call();
    DumpCall& entry = calls.emplace_back(DumpCall{{.op = call.op->name,
                                                   .attrs = call.attrs,
                                                   .cost = plan.cost(),
                                                   .name = site.name,
                                                   .mesh = program.mesh}});
    for (size_t i = 0; i < site.inputs.size(); ++i) {
      const int id = call.declaration.inputs[i];
      std::optional<TensorSpec>& spec = entry.request.inputs.emplace_back();
      if (id == kAbsent || site.inputs[i] == kAbsent) continue;
      const Slot& slot = program.slots[origins[site.inputs[i]]];
      spec = slot.spec;
      entry.reads.push_back(is_read.contains({s, id}) ? slot.tensor : "");
    }
    for (int id : call.declaration.outputs) {
      if (id == kAbsent) continue;
      entry.writes.push_back(made[{s, call.declaration.tensors[id].producer}]);
    }
    entry.strategy = site.space->Id(site.strategy);
    if (plan.source().call() != nullptr) {
      entry.request.outputs = plan.source().summary().pinned;
    } else if (s == 0) {
      entry.graph = plan;
    }
  }
  return calls;
}

}  // namespace shardwise
