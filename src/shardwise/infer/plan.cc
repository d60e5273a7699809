#include "shardwise/infer/plan.h"

#include <tuple>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/plan_source.h"

namespace shardwise {
namespace {

class ReadyPlan : public PlanSource {
 public:
  ReadyPlan(Summary summary, Program program)
      : call_(SoleCall(summary.op, program)),
        ready_summary_(std::move(summary)),
        ready_program_(std::move(program)) {
    if (call_ != nullptr) ready_summary_.attrs = call_->attrs;
  }

  const OpCall* call() const override { return call_; }

 private:
  Summary MakeSummary() const override { return std::move(ready_summary_); }
  Program MakeProgram() const override { return std::move(ready_program_); }

  const OpCall* call_;  // The program's site keeps it alive.
  mutable Summary ready_summary_;
  mutable Program ready_program_;
};

}  // namespace

const TensorSpec* Operands::Find(absl::string_view name) const {
  const size_t index = absl::c_find(names, name) - names.begin();
  if (index == size()) return nullptr;
  const std::optional<TensorSpec>& spec = specs[index];
  return spec ? &*spec : nullptr;
}

const PlanSource::Summary& PlanSource::summary() const {
  return summary_.Get([this] { return MakeSummary(); });
}

const Program& PlanSource::program() const {
  return program_.Get([this] { return MakeProgram(); });
}

Plan MakePlan(PlanSource::Summary summary, Program program) {
  return Plan(
      std::make_shared<ReadyPlan>(std::move(summary), std::move(program)));
}

const OpCall* SoleCall(absl::string_view op, const Program& program) {
  if (program.sites.size() != 1) return nullptr;
  const OpCall& call = program.sites[0].space->call();
  return call.op->name == op ? &call : nullptr;
}

const std::string& Plan::op() const { return source_->summary().op; }
const Attrs& Plan::attrs() const { return source_->summary().attrs; }
const Operands& Plan::given() const { return source_->summary().given; }
const Operands& Plan::inputs() const { return source_->summary().inputs; }
const Operands& Plan::outputs() const { return source_->outputs(); }
const std::string& Plan::strategy() const {
  return source_->summary().strategy;
}
const std::optional<CostModel>& Plan::cost() const {
  return source_->summary().cost;
}
const std::vector<Step>& Plan::steps() const {
  return source_->program().steps;
}
int64_t Plan::comm_bytes() const { return source_->program().CommBytes(); }
double Plan::comm_seconds() const { return source_->program().Seconds(); }
double Plan::flops() const { return source_->program().Flops(); }
int64_t Plan::memory_bytes() const { return source_->program().MemoryBytes(); }

std::vector<Mesh> Plan::stages() const { return source_->program().Stages(); }
int Plan::chunks() const { return source_->program().pipeline.chunks; }
int Plan::microbatches() const {
  return source_->program().pipeline.microbatches;
}

const Mesh& Plan::mesh() const {
  const OpCall* call = source_->call();
  return call != nullptr ? call->mesh : source_->program().mesh;
}

std::vector<std::pair<std::string, std::string>> Plan::strategies() const {
  std::vector<std::pair<std::string, std::string>> chosen;
  for (const Site& site : source_->program().sites) {
    if (!site.name.empty() && !site.is_recomputed)
      chosen.emplace_back(site.name, site.space->Id(site.strategy));
  }
  return chosen;
}

Operands Plan::layouts() const {
  const Program& program = source_->program();
  Operands all;
  absl::flat_hash_map<std::string, size_t> places;
  const auto set = [&](const std::string& name, const TensorSpec& spec) {
    const auto [place, added] = places.try_emplace(name, all.size());
    if (added) all.names.push_back(name);
    (added ? all.specs.emplace_back() : all.specs[place->second]) = spec;
  };
  const auto set_all = [&](const Operands& operands) {
    for (size_t i = 0; i < operands.size(); ++i) {
      if (const auto& spec = operands[i]) set(operands.names[i], *spec);
    }
  };
  set_all(given());
  for (const Step& step : program.steps) {
    if (step.kind != StepKind::kKernel) continue;
    const Site& site = program.sites[step.site];
    const Declaration& declaration = site.space->declaration();
    const int id = declaration.stages[step.stage].output;
    if (absl::c_linear_search(declaration.outputs, id)) {
      set(step.tensor, program.BatchSpec(step.writes)
                           .WithLayout(site.space->Used(site.strategy, id)));
    }
  }
  for (const GraphFact& fact : program.facts)
    set(fact.tensor, program.BatchSpec(fact.slot));
  set_all(outputs());
  return all;
}

int64_t Plan::parameters() const {
  const Program& program = source_->program();
  int64_t count = 0;
  for (const GraphFact& fact : program.facts) {
    if (fact.role != Role::kWeight) continue;
    count = SaturatingAdd(count,
                          NumElements(program.slots[fact.slot].spec.shape()));
  }
  return count;
}

int64_t Plan::worst_bytes() const {
  return source_->program().CommBytes(/*at_worst=*/true);
}

bool Plan::operator==(const Plan& other) const {
  const auto fields = [](const Plan& plan) {
    return std::tie(plan.op(), plan.attrs(), plan.given(), plan.inputs(),
                    plan.outputs(), plan.strategy(), plan.cost());
  };
  const auto same_step = [](const Step& a, const Step& b) {
    return std::tie(a.kind, a.tensor, a.kernel, a.target, a.reads, a.is_once) ==
           std::tie(b.kind, b.tensor, b.kernel, b.target, b.reads, b.is_once);
  };
  return fields(*this) == fields(other) &&
         source_->program().pipeline == other.source_->program().pipeline &&
         absl::c_equal(steps(), other.steps(), same_step);
}

absl::StatusOr<Plan> CheckFigures(Plan plan, const Mesh& mesh, double bytes) {
  if (bytes * mesh.num_devices() <= 0x1p58) return plan;
  return CheckFigures(std::move(plan));
}

absl::StatusOr<Plan> CheckFigures(Plan plan) {
  if (plan.comm_bytes() != kSaturated && plan.memory_bytes() != kSaturated) {
    return plan;
  }
  return Invalid(plan.op(),
                 ": the tensors are too large: the plan's bytes a device "
                 "overflow 64 bits");
}

}  // namespace shardwise
