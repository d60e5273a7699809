#include "shardwise/verify/plan_checker.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/executor.h"
#include "shardwise/exec/limits.h"
#include "shardwise/graph/graph.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/phrases.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/io/request_json.h"
#include "shardwise/verify/derivative.h"
#include "shardwise/verify/graph_checker.h"
#include "shardwise/verify/report_setup.h"
#include "shardwise/verify/shares.h"
#include "shardwise/verify/shrink.h"
#include "shardwise/verify/traffic.h"

namespace shardwise {
namespace {

bool Fuses(const Plan& plan, const Backend& backend) {
  return backend.device != nullptr &&
         absl::c_any_of(plan.source().program().sites, [&](const Site& site) {
           return backend.device->Fuses(site.space->call().op->name);
         });
}

bool CarriesTerms(const Program& program) {
  return absl::c_any_of(program.steps, [&](const Step& step) {
    return step.kind == StepKind::kKernel &&
           absl::c_any_of(step.reads, [&](int slot) {
             return slot != kAbsent && HasTerms(program.slots[slot].spec);
           });
  });
}

// One plan on one trial.
class Case {
 public:
  Case(const Plan& plan, Trial& trial, const ShardedInputs& inputs,
       const Backend& backend)
      : plan_(plan),
        program_(plan.source().program()),
        trial_(trial),
        inputs_(inputs),
        backend_(backend),
        sources_(program_.slots.size()) {
    for (int i = 0; i < std::ssize(program_.inputs); ++i) {
      if (program_.inputs[i] != kAbsent)
        sources_[program_.inputs[i]] = {true, i};
    }
    for (const Step& step : program_.steps) {
      sources_[step.writes] = step.kind != StepKind::kKernel
                                  ? sources_[step.reads[0]]
                                  : Source{false, program_.sites[step.site]
                                                      .space->declaration()
                                                      .stages[step.stage]
                                                      .output};
    }
  }

  // `coverage` may be null.
  absl::Status AddTo(Verdict& verdict, Coverage* coverage) {
    SW_ASSIGN_OR_RETURN(
        const Execution execution,
        Execute(program_, inputs_, backend_, {.coverage = coverage}));
    for (size_t i = 0; i < program_.outputs.size(); ++i) {
      const int slot = program_.outputs[i];
      if (slot == kAbsent) continue;
      SW_ASSIGN_OR_RETURN(Comparison one,
                          CompareSlot(slot, execution.outputs[i]));
      if (one.failure) {
        SW_RETURN_IF_ERROR(TraceBack(one.failure));
        if (!one.failure) return absl::OkStatus();
      }
      verdict.Add(trial_, i, program_.slots[slot].tensor, std::move(one));
      if (verdict.failure) return absl::OkStatus();
    }
    int64_t expected = plan_.comm_bytes();
    for (const Step& step : program_.steps) {
      if (step.kind != StepKind::kDispatch) continue;
      const Values ids =
          trial_.inputs()[sources_[step.reads[1]].index].value_or(Values());
      expected += RoutedBytes(program_, step, ids) - step.comm_bytes;
    }
    verdict.failure = CheckTraffic(execution, expected);
    return absl::OkStatus();
  }

 private:
  // What a slot must hold: an input, or a tensor of the declaration.
  struct Source {
    bool is_input = false;
    int index = 0;
  };

  absl::StatusOr<Comparison> CompareSlot(int slot, const Shards& shards) {
    const auto& [tensor, spec, across] = program_.slots[slot];
    const auto [is_input, index] = sources_[slot];
    Comparison result;
    // The step that adds it up shows whether it was right.
    if (spec.layout().Has(Blocks::kSpill)) return result;
    if (!is_input) {
      SW_ASSIGN_OR_RETURN(result, Compare(trial_, index, tensor, spec, shards));
    } else if (const auto& values = trial_.inputs()[index]) {
      result = CompareExactly(*values, tensor, spec, shards);
    }
    if (!result.failure)
      result.failure = FindUnequalReplica(tensor, spec, shards);
    if (result.failure)
      result.failure->rank =
          Places(program_).Of(spec.mesh(), result.failure->rank);
    for (size_t i = 0; result.failure && i < program_.steps.size(); ++i) {
      if (program_.steps[i].writes != slot) continue;
      result.failure->step =
          absl::StrCat("step ", i + 1, " (", StepText(program_.steps[i]), ")");
    }
    return result;
  }

  // Runs again, looking after each step, for the first that goes wrong. If the
  // draw has overflowed a float16 intermediate before that, there is no
  // failure.
  absl::Status TraceBack(std::optional<Failure>& failure) {
    bool settled = false;
    const auto look = [&](int index, const Shards& shards) -> absl::Status {
      if (settled) return absl::OkStatus();
      const Step& step = program_.steps[index];
      // The kernels show whether they got their rows.
      if (step.sends_rows()) return absl::OkStatus();
      SW_ASSIGN_OR_RETURN(Comparison one, CompareSlot(step.writes, shards));
      settled = one.failure || Overflowed(step, shards);
      if (settled) failure = std::move(one.failure);
      return absl::OkStatus();
    };
    return Execute(program_, inputs_, backend_, {.observer = look}).status();
  }

  bool Overflowed(const Step& step, const Shards& shards) const {
    const auto [is_input, id] = sources_[step.writes];
    return trial_.recipe().is_far() && !is_input &&
           step.target.dtype() == DType::kFloat16 &&
           program_.sites[0].space->declaration().tensors[id].consumed &&
           !IsFinite(Gather(step.target, shards));
  }

  const Plan& plan_;
  const Program& program_;
  Trial& trial_;
  const ShardedInputs& inputs_;
  const Backend& backend_;
  std::vector<Source> sources_;  // By slot.
};

}  // namespace

absl::StatusOr<const Oracle*> PlanChecker::OracleFor(const Plan& plan) {
  // The planner may have set an attribute, and with it changed the stages.
  if (oracle_ && first_plan_ && first_plan_->attrs() == plan.attrs())
    return &*oracle_;
  trials_.clear();
  const Program& program = first_plan_.emplace(plan).source().program();
  if (program.sites.empty())
    return &oracle_.emplace(Oracle::ForReshard(program.slots[0].spec));
  SW_ASSIGN_OR_RETURN(Oracle oracle, Oracle::For(program.sites[0].space->call(),
                                                 *options_.backend.device));
  return &oracle_.emplace(std::move(oracle));
}

absl::StatusOr<Trial*> PlanChecker::TrialFor(const Oracle& oracle,
                                             const Specs& inputs,
                                             const Recipe& recipe,
                                             bool is_first) {
  std::vector<uint64_t> key = {SeedFor(recipe, options_.seed)};
  for (const auto& spec : inputs) {
    if (!spec) continue;
    key.push_back(spec->mesh().Count(spec->layout().partial));
    key.push_back(static_cast<uint64_t>(spec->layout().reduce));
  }
  if (const auto found = trials_.find(key); found != trials_.end())
    return &found->second;
  if (!many_ || oracle.is_large()) trials_.clear();
  // Seeded afresh, so that a failing plan meets the same data on its own.
  absl::StatusOr<Trial> trial = Trial::Draw(oracle, inputs, recipe, key[0]);
  if (!is_first && absl::IsInvalidArgument(trial.status())) return nullptr;
  SW_RETURN_IF_ERROR(trial.status());
  return &trials_.emplace(std::move(key), *std::move(trial)).first->second;
}

absl::Status PlanChecker::Describe(const Plan& plan, Failure& failure) const {
  failure.request = RequestJson(plan, options_.seed);
  // Only a rank's own process knows which card its launcher gave it.
  const auto& [device, communicator] = options_.backend;
  if (communicator->processes() == 1) {
    failure.card = device->Card(failure.rank);
    return absl::OkStatus();
  }
  SW_ASSIGN_OR_RETURN(
      const auto cards,
      communicator->Collect(device->Card(communicator->process())));
  failure.card = cards[failure.rank];
  return absl::OkStatus();
}

absl::StatusOr<Verdict> PlanChecker::Judge(const Plan& plan, int draws) {
  const Program& program = plan.source().program();
  const Specs& given = plan.given().specs;
  SW_RETURN_IF_ERROR(CheckExecutable(program, options_.backend));
  const bool is_new = !oracle_;
  SW_ASSIGN_OR_RETURN(const Oracle* oracle, OracleFor(plan));
  SW_RETURN_IF_ERROR(CheckRoom(*oracle, program, options_.backend));
  const std::vector<Recipe> recipes =
      oracle->Recipes(given, CarriesTerms(program), options_.seed);
  const int others = static_cast<int>(recipes.size()) - 1;
  Verdict verdict;
  for (int i = 0; i <= others && !verdict.failure; ++i) {
    const bool asked = i == 0 || draws == kEveryDraw ||
                       (draws > kFirstDraw && i == 1 + draws % others);
    if (!asked && verdict.unconfirmed() == nullptr) continue;
    SW_ASSIGN_OR_RETURN(Trial * trial,
                        TrialFor(*oracle, given, recipes[i], i == 0));
    if (trial == nullptr) continue;
    Random random(~SeedFor(recipes[i], options_.seed));
    SW_ASSIGN_OR_RETURN(
        const ShardedInputs inputs,
        ShardedInputs::Draw(given, trial->inputs(), trial->is_exact(),
                            /*wide=*/false, random));
    SW_RETURN_IF_ERROR(
        Case(plan, *trial, inputs, options_.backend)
            .AddTo(verdict, i == 0 ? &report_.coverage : nullptr));
    verdict.EndDraw();
  }
  if (is_new && !verdict.failure && !program.sites.empty()) {
    SW_ASSIGN_OR_RETURN(
        verdict.failure,
        CheckDerivative(program.sites[0].space->call(), report_));
  }
  if (verdict.failure) SW_RETURN_IF_ERROR(Describe(plan, *verdict.failure));
  return verdict;
}

absl::StatusOr<bool> PlanChecker::CheckUnsharded(const Plan& plan, int draws) {
  // Replicated on the plan's mesh, so that every card runs the whole op.
  Specs whole = plan.given().specs;
  for (std::optional<TensorSpec>& spec : whole) {
    if (!spec) continue;
    SW_ASSIGN_OR_RETURN(spec, TensorSpec::Replicated(spec->shape(), plan.mesh(),
                                                     spec->dtype()));
  }
  SW_ASSIGN_OR_RETURN(
      const Plan unsharded,
      InferForward(plan.op(), whole, plan.attrs(), {.mesh = plan.mesh()}));
  Report alone;
  SW_ASSIGN_OR_RETURN(Verdict verdict,
                      PlanChecker(options_, alone).Judge(unsharded, draws));
  if (!verdict.failure) return true;
  verdict.failure->message =
      "the kernel is wrong even unsharded, so no rule is at fault: " +
      verdict.failure->message;
  std::move(verdict).AddTo(report_);
  return false;
}

absl::Status PlanChecker::Check(const Plan& plan, int draws) {
  return UnlessOutOfMemory([&]() -> absl::Status {
    if (plan.op() == kGraphOp) return CheckGraph(plan, options_, report_);
    if (plan.source().call() != nullptr && Fuses(plan, options_.backend)) {
      if (!kernel_is_sound_) {
        SW_ASSIGN_OR_RETURN(kernel_is_sound_, CheckUnsharded(plan, draws));
      }
      if (kernel_is_sound_ == false) {
        report_.Skip("the kernel failed unsharded");
        return absl::OkStatus();
      }
    }
    SW_ASSIGN_OR_RETURN(Verdict verdict, Judge(plan, draws));
    std::move(verdict).AddTo(report_);
    return absl::OkStatus();
  });
}

Report NewReport(absl::string_view subject, const VerifyOptions& options) {
  const auto& [device, communicator] = options.backend;
  Report report{.subject = std::string(subject), .seed = options.seed};
  report.setup = SetupOf(options.backend);
  if (device == nullptr || communicator == nullptr) return report;
  communicator->TakeShortfalls();  // Those of earlier runs.
  report.device = device->name();
  report.communicator = communicator->name();
  report.gemm = device->arithmetic().gemm;
  return report;
}

absl::Status FinishReport(const Backend& backend, bool fusing, Report& report) {
  Coverage& coverage = report.coverage;
  SW_RETURN_IF_ERROR(coverage.Gather(*backend.communicator));
  SW_RETURN_IF_ERROR(GatherHosts(*backend.communicator, report.setup));
  for (const auto& [text, wrong] : backend.communicator->TakeShortfalls()) {
    (wrong ? report.faults : report.notes).push_back(text);
  }
  if (fusing && coverage.fused.empty() && report.failed == 0) {
    report.gaps.emplace_back(
        "fused kernels were asked for, but none ran: the device lists none for "
        "this op and dtype, or no local shape was allowed");
  }
  for (const std::string& gap : coverage.Gaps()) report.Gap(gap);
  return absl::OkStatus();
}

absl::StatusOr<Report> Verify(const Plan& plan, const VerifyOptions& options) {
  Report report = NewReport(plan.op(), options);
  SW_RETURN_IF_ERROR(
      WithContext(CheckSizesKnown(plan.source().program(), "verify"),
                  Printable(plan.op())));
  std::optional<Shrunk> shrunk;
  if (options.shrink) {
    SW_ASSIGN_OR_RETURN(shrunk, Shrink(plan, report.communicator == "local"));
  }
  if (shrunk) {
    report.Note("shrunk, with the same layouts and uneven splits: " +
                shrunk->changes);
  }
  const Plan& checked = shrunk ? shrunk->plan : plan;
  report.setup.meshes.clear();
  for (const Mesh& mesh : checked.stages())
    report.setup.meshes.push_back(mesh.ToString());
  absl::Status status = PlanChecker(options, report).Check(checked);
  if (absl::IsResourceExhausted(status)) {
    status = TooLarge(status.message(),
                      options.shrink ? " (shrink could not make it fit)"
                                     : ", or turn on verify's shrink option");
  }
  SW_RETURN_IF_ERROR(WithContext(status, Printable(plan.op())));
  SW_RETURN_IF_ERROR(
      FinishReport(options.backend, Fuses(plan, options.backend), report));
  return report;
}

}  // namespace shardwise
