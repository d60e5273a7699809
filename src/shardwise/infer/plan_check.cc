#include "shardwise/infer/plan_check.h"

#include <cmath>
#include <map>

#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/dispatch.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/reshard/receipt.h"
#include "shardwise/reshard/transfer.h"

namespace shardwise {
namespace {

bool IsWindowStep(const Step& step, const Layout& from, const Layout& to) {
  const bool spills = from.HasWindows();
  return (spills ? !from.Has(Blocks::kWindow) && from.WithoutWindows() == to
                 : !to.Has(Blocks::kSpill) && to.WithoutWindows() == from) &&
         step.kind ==
             (LargestReceipt(step.source, {StepKind::kExchange, from, to}) != 0
                  ? StepKind::kExchange
                  : StepKind::kSlice);
}

// Whether a step of this kind, over these axes, takes its source to its target.
bool IsSound(const Step& step) {
  const Mesh& mesh = step.source.mesh();
  const Shape shape = WithStandIns(step.source.shape(), mesh);
  const Layout from = step.source.layout().Only(mesh.wide_axes());
  const Layout to = step.target.layout().Only(mesh.wide_axes());
  if (step.kind == StepKind::kTransfer) {
    return mesh != step.target.mesh() && step.axes.empty() &&
           !from.HasWindows() && !step.target.layout().HasWindows() &&
           CanTransfer(step.source, step.target);
  }
  if (mesh != step.target.mesh()) return false;
  if (step.kind == StepKind::kAccumulate) {
    return step.source == step.target && step.axes.empty() &&
           !from.HasWindows() && from.reduce == Reduce::kSum;
  }
  if (from == to) return !Communicates(step.kind) && step.axes.empty();
  const AxisSet spanned = SpannedAxes(shape, mesh, from, to);
  if (from.HasWindows() || to.HasWindows())
    return step.axes == spanned && IsWindowStep(step, from, to);
  const AxisSet fresh = to.partial - from.partial;
  const Change change(shape, mesh, from, to);
  if (!from.partial.empty() && !to.partial.empty() &&
      from.reduce != to.reduce) {
    return false;
  }
  if (step.kind == StepKind::kMakePartial) {
    const AxisSet padded = to.reduce == Reduce::kAvg ? AxisSet() : fresh;
    return change.nested && step.axes == fresh &&
           (change.reduced | change.gained | (change.lost - padded)).empty();
  }
  if (!fresh.empty() || !change.IsA(step.kind)) return false;
  if (step.kind == StepKind::kSlice) return step.axes == change.gained;
  return !step.axes.empty() && step.axes == spanned;
}

bool SameTensor(const TensorSpec& a, const TensorSpec& b) {
  return a.shape() == b.shape() && a.dtype() == b.dtype();
}

class Checker {
 public:
  Checker(const PlanSource::Summary& summary, const Program& program)
      : summary_(summary),
        program_(program),
        values_(program.slots.size(), kAbsent) {
    for (const Site& site : program.sites) {
      site_values_.emplace_back(site.space->declaration().tensors.size(),
                                kAbsent);
    }
  }

  absl::Status Check() {
    SW_RETURN_IF_ERROR(CheckSlots());
    for (int slot : program_.inputs) {
      if (slot == kAbsent) continue;
      SW_RETURN_IF_ERROR(WithContext(Define(slot, slot), "input_slots"));
    }
    for (size_t i = 0; i < program_.steps.size(); ++i) {
      SW_RETURN_IF_ERROR(WithContext(CheckStep(program_.steps[i]),
                                     absl::StrCat("steps[", i, "]")));
    }
    if (!Matches(summary_.given, program_.inputs)) {
      return Invalid("given, input_names and input_slots do not agree");
    }
    if (!Matches(summary_.outputs, program_.outputs)) {
      return Invalid("outputs, output_names and output_slots do not agree");
    }
    for (const Site& site : program_.sites) {
      const auto known = [&](int slot) {
        return slot == kAbsent || ValueOf(slot) != kAbsent;
      };
      if (site.inputs.size() != site.space->declaration().inputs.size() ||
          !absl::c_all_of(site.inputs, known)) {
        return Invalid("a site's input_slots do not agree with its inputs");
      }
    }
    for (const GraphFact& fact : program_.facts) {
      if (ValueOf(fact.slot) == kAbsent || fact.limit < 0 ||
          program_.slots[fact.slot].spec.layout().HasWindows())
        return Invalid("no slot holds the tensor ", Quoted(fact.tensor));
    }
    return CheckSummary();
  }

 private:
  absl::Status CheckSlots() const {
    SW_RETURN_IF_ERROR(CheckPipeline(program_.pipeline));
    const int count = program_.pipeline.microbatches;
    const std::vector<Mesh> stages = program_.Stages();
    if (stages[0] != program_.mesh || program_.pipeline.stages.size() == 1 ||
        (summary_.op != kGraphOp && program_.pipeline != Pipeline()))
      return Invalid("the plan cannot have these stages and micro-batches");
    for (const auto& [tensor, spec, across] : program_.slots) {
      if (summary_.op != kReshardOp &&
          !absl::c_linear_search(stages, spec.mesh()))
        return Invalid(Quoted(tensor), " lies on none of the plan's meshes");
      if (!across.varies()) continue;
      const auto bytes = static_cast<double>(NumElements(spec.shape()));
      if (count == 1 || spec.mesh().num_axes() == kMaxMeshAxes ||
          !IsKnown(spec.shape()) || bytes * count > 0x1p59 ||
          across.blocks.kind() != Blocks::kFactor ||
          (across.dim >= 0 &&
           spec.shape()[across.dim] % across.blocks.factor() != 0) ||
          (across.is_partial && spec.layout().reduce != Reduce::kSum))
        return Invalid("the micro-batches cannot share ", Quoted(tensor),
                       " so");
    }
    return absl::OkStatus();
  }

  // The slot in which this slot's tensor first stood, or kAbsent if there is no
  // such slot or it is not written yet.
  int ValueOf(int slot) const {
    return slot >= 0 && slot < std::ssize(values_) ? values_[slot] : kAbsent;
  }

  bool Holds(int slot, const TensorSpec& spec) const {
    return ValueOf(slot) != kAbsent && program_.slots[slot].spec == spec;
  }

  absl::Status Define(int slot, int value) {
    if (slot < 0 || slot >= std::ssize(values_) || values_[slot] != kAbsent) {
      return Invalid("slot ", slot, " does not exist, or is written twice");
    }
    values_[slot] = value;
    return absl::OkStatus();
  }

  bool Matches(const Operands& operands, const std::vector<int>& slots) const {
    return operands.names.size() == slots.size() &&
           absl::c_equal(operands.specs, slots, [&](auto& spec, int slot) {
             return spec ? ValueOf(slot) != kAbsent && IsWhole(slot) &&
                               program_.BatchSpec(slot) == *spec &&
                               !program_.slots[slot].across.is_partial
                         : slot == kAbsent;
           });
  }

  absl::Status CheckStep(const Step& step) {
    const bool kernel = step.kind == StepKind::kKernel;
    if (!absl::c_all_of(step.reads, [&](int slot) {
          return IsWhole(slot, kernel ? step.site : kAbsent);
        }))
      return Invalid("it reads the rows that were dispatched for another call");
    if (step.sends_rows()) dispatched_[step.writes] = step.site;
    SW_RETURN_IF_ERROR(kernel                             ? CheckKernel(step)
                       : step.kind == StepKind::kDispatch ? CheckDispatch(step)
                                                          : CheckMove(step));
    SW_RETURN_IF_ERROR(
        Define(step.writes, kernel ? step.writes : ValueOf(step.reads[0])));
    if (!Holds(step.writes, step.target)) {
      return Invalid("its target is not what slot ", step.writes, " holds");
    }
    if (!SharesRightly(step)) {
      return Invalid(
          "it does not take the micro-batches' parts and terms as it must");
    }
    const int64_t bytes = kernel ? 0 : BytesOf(step, program_);
    if (step.comm_bytes != bytes) {
      return Invalid("comm_bytes is ", step.comm_bytes, ", but the step moves ",
                     bytes);
    }
    const std::optional<CostModel>& cost = summary_.cost;
    if (!Agree(step.comm_seconds,
               SecondsOf(step, program_, cost ? &*cost : nullptr))) {
      return Invalid("comm_seconds does not agree with the cost model");
    }
    return absl::OkStatus();
  }

  // For a step that is sound otherwise.
  bool SharesRightly(const Step& step) const {
    const auto across = [&](int slot) {
      return slot == kAbsent ? Across() : program_.slots[slot].across;
    };
    const Across made = across(step.writes);
    if (step.kind == StepKind::kAccumulate)
      return step.is_once && across(step.reads[0]).is_partial && !made.varies();
    const auto varies = [&](int slot) { return across(slot).varies(); };
    if (step.is_once && (program_.pipeline.microbatches == 1 || made.varies() ||
                         absl::c_any_of(step.reads, varies)))
      return false;
    if (step.kind != StepKind::kKernel) return made == across(step.reads[0]);
    const Site& site = program_.sites[step.site];
    const Stage& stage = *site.space->Running(site.strategy, step.stage);
    return made == site.space->MadeAcross(stage.output) &&
           absl::c_equal(stage.inputs, step.reads, [&](int id, int slot) {
             return id == kAbsent || across(slot) == site.space->UsedAcross(id);
           });
  }

  absl::Status CheckMove(const Step& step) const {
    if (step.reads.size() != 1 || !Holds(step.reads[0], step.source)) {
      return Invalid("it must read one earlier slot, which holds its source");
    }
    if (step.site != -1 || step.stage != -1 || !step.kernel.empty()) {
      return Invalid("only a kernel step has a kernel, a site or a stage");
    }
    if (SameTensor(step.source, step.target) && IsSound(step)) {
      return absl::OkStatus();
    }
    return Invalid("no ", Name(step.kind), " over these axes takes ",
                   step.source.ToString(), " to ", step.target.ToString());
  }

  // It must move a tensor of its own call, by that call's ids.
  absl::Status CheckDispatch(const Step& step) const {
    if (step.site < 0 || step.site >= std::ssize(program_.sites))
      return Invalid("there is no site ", step.site);
    const auto& [space, strategy, name, inputs, is_recomputed] =
        program_.sites[step.site];
    const Declaration& declaration = space->declaration();
    const Dispatch dispatch(*space, strategy);
    const auto holds = [&](int slot, int id, const Layout& layout) {
      const size_t input =
          absl::c_find(declaration.inputs, id) - declaration.inputs.begin();
      return Holds(slot, space->SpecOf(strategy, id, layout)) &&
             ValueOf(slot) ==
                 (input < std::min(inputs.size(), declaration.inputs.size())
                      ? ValueOf(inputs[input])
                      : site_values_[step.site][id]);
    };
    const int ids = declaration.routing.ids;
    for (int id = 0;
         step.reads.size() == 2 && id < std::ssize(declaration.tensors); ++id) {
      if (!dispatch.Moves(id)) continue;
      const Move move = dispatch.MoveOf(id);
      if (holds(step.reads[0], id, move.from) &&
          Holds(step.reads[0], step.source) &&
          holds(step.reads[1], ids, space->Read(strategy, ids)) &&
          step.target == step.source.WithLayout(move.to) &&
          step.axes == move.axes && step.stage == -1)
        return absl::OkStatus();
    }
    return Invalid("strategy ", Quoted(space->Id(strategy)),
                   " has no such dispatch");
  }

  // The slot must not be one that a dispatch has left rows out of.
  bool IsWhole(int slot, int site = kAbsent) const {
    const auto found = dispatched_.find(slot);
    return found == dispatched_.end() || found->second == site;
  }

  absl::Status CheckKernel(const Step& step) {
    if (step.site < 0 || step.site >= std::ssize(program_.sites)) {
      return Invalid("there is no site ", step.site);
    }
    const Site& site = program_.sites[step.site];
    const StrategySpace& space = *site.space;
    const Declaration& declaration = space.declaration();
    const Stage* running =
        step.stage >= 0 && step.stage < std::ssize(declaration.stages)
            ? space.Running(site.strategy, step.stage)
            : nullptr;
    if (running == nullptr || running->kernel != step.kernel) {
      return Invalid("stage ", step.stage, " of ", space.call().op->name,
                     " is not the kernel ", Quoted(step.kernel));
    }
    const Stage& stage = *running;
    std::vector<int>& values = site_values_[step.site];
    for (size_t i = 0; i < site.inputs.size() && i < declaration.inputs.size();
         ++i) {
      if (declaration.inputs[i] == kAbsent) continue;
      values[declaration.inputs[i]] = ValueOf(site.inputs[i]);
    }
    const auto wired = [&](int id, int slot) {
      if (id == kAbsent) return slot == kAbsent;
      return ValueOf(slot) == values[id] &&
             Holds(slot, space.SpecOf(site.strategy, id,
                                      space.Read(site.strategy, id)));
    };
    if (!absl::c_equal(stage.inputs, step.reads, wired)) {
      return Invalid("it does not read what strategy ",
                     Quoted(space.Id(site.strategy)), " needs");
    }
    const TensorSpec made = space.SpecOf(
        site.strategy, stage.output, space.Made(site.strategy, stage.output));
    if (step.target != made || step.source != made || !step.axes.empty()) {
      return Invalid("the kernel makes ", made.ToString(), ", over no axes");
    }
    values[stage.output] = step.writes;
    return absl::OkStatus();
  }

  absl::Status CheckSummary() const {
    const auto alike = [](const auto& a, const auto& b) {
      return a && b ? SameTensor(*a, *b) : a == b;
    };
    if (!absl::c_equal(summary_.given.specs, summary_.inputs.specs, alike)) {
      return Invalid("inputs and given are not the same tensors");
    }
    for (size_t i = 0; i < summary_.pinned.size(); ++i) {
      if (i >= summary_.outputs.size() ||
          (summary_.pinned[i] && summary_.pinned[i] != summary_.outputs[i])) {
        return Invalid("pinned[", i, "] is not outputs[", i, "]");
      }
    }
    for (const Operands* operands : {&summary_.given, &summary_.outputs}) {
      for (const auto& spec : operands->specs) {
        if (spec) SW_RETURN_IF_ERROR(CheckOperand(spec->layout()));
      }
    }
    // A graph's summary says no more than its operands.
    if (summary_.op == kGraphOp && summary_.attrs.empty() &&
        summary_.strategy.empty() && summary_.pinned.empty()) {
      return absl::OkStatus();
    }
    if (summary_.op != kReshardOp) {
      SW_RETURN_IF_ERROR(FindOp(summary_.op).status());
    }
    if (summary_.op == kReshardOp ? IsReshard() : IsOneCall()) {
      return absl::OkStatus();
    }
    return Invalid("the steps are not one ", summary_.op,
                   " with these attrs, operands and strategy");
  }

  bool IsReshard() const {
    return program_.sites.empty() && program_.inputs == std::vector{0} &&
           program_.outputs.size() == 1 && program_.outputs[0] != kAbsent &&
           program_.slots[0].spec.mesh() == program_.mesh &&
           summary_.inputs == summary_.given && summary_.attrs.empty() &&
           summary_.strategy.empty();
  }

  bool IsOneCall() const {
    const OpCall* call = SoleCall(summary_.op, program_);
    if (call == nullptr) return false;
    const Site& site = program_.sites[0];
    const auto wired = [&](const TensorIds& ids,
                           const std::vector<int>& slots) {
      return absl::c_equal(ids, slots, [&](int id, int slot) {
        if (id == kAbsent || slot == kAbsent) return id == slot;
        return ValueOf(slot) == site_values_[0][id];
      });
    };
    const auto named = [](const Operands& operands, const auto& names) {
      for (size_t i = 0; i < operands.size(); ++i) {
        if (operands.names[i] != OperandName(names, i)) return false;
      }
      return true;
    };
    const absl::StatusOr<Attrs> attrs =
        ResolveAttrs(call->op->attrs, summary_.attrs);
    return attrs.ok() && *attrs == call->attrs &&
           summary_.strategy == site.space->Id(site.strategy) &&
           named(summary_.given, call->op->inputs) &&
           named(summary_.outputs, call->op->outputs) &&
           Matches(summary_.inputs, {site.inputs.begin(), site.inputs.end()}) &&
           wired(call->declaration.inputs, program_.inputs) &&
           wired(call->declaration.outputs, program_.outputs);
  }

  const PlanSource::Summary& summary_;
  const Program& program_;
  std::vector<int> values_;        // See ValueOf.
  std::map<int, int> dispatched_;  // Slots, with their sites.
  // For each site, the value of each tensor of its declaration.
  std::vector<std::vector<int>> site_values_;
};

}  // namespace

absl::Status CheckPlan(const PlanSource::Summary& summary,
                       const Program& program) {
  return Checker(summary, program).Check();
}

bool Agree(double a, double b) {
  return std::abs(a - b) <= 1e-12 * std::min(std::abs(a), std::abs(b));
}

}  // namespace shardwise
