#include "shardwise/verify/plan_checker.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/executor.h"
#include "shardwise/exec/limits.h"
#include "shardwise/graph/graph.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/io/phrases.h"
#include "shardwise/io/request_json.h"
#include "shardwise/verify/compare.h"
#include "shardwise/verify/graph_checker.h"
#include "shardwise/verify/inputs.h"
#include "shardwise/verify/shrink.h"

namespace shardwise {
namespace {

// A reshard must give back its input.
Oracle ReshardOracle(const TensorSpec& spec) {
  return {.compute = [](const ValueList& inputs) { return inputs; },
          .domains = {Domain()},
          .exact = true,
          .coarsest = spec.dtype(),
          .bytes = 24.0 * static_cast<double>(NumElements(spec.shape()))};
}

bool Fuses(const Plan& plan, const Backend& backend) {
  return backend.device != nullptr &&
         absl::c_any_of(plan.source().program().sites, [&](const Site& site) {
           return backend.device->Fuses(site.space->call().op->name);
         });
}

// One plan on one trial.
class Case {
 public:
  Case(const Plan& plan, const Trial& trial, const ShardedInputs& inputs,
       const Backend& backend)
      : plan_(plan),
        program_(plan.source().program()),
        trial_(trial),
        inputs_(inputs),
        backend_(backend),
        expected_(program_.slots.size()) {
    for (size_t i = 0; i < program_.inputs.size(); ++i) {
      if (program_.inputs[i] == kAbsent) continue;
      if (const auto& values = trial.inputs[i]) {
        expected_[program_.inputs[i]] = {&*values, 1};
      }
    }
    for (const Step& step : program_.steps) {
      if (step.kind != StepKind::kKernel) {
        expected_[step.writes] = expected_[step.reads[0]];
        continue;
      }
      const int id = program_.sites[step.site]
                         .space->declaration()
                         .stages[step.stage]
                         .output;
      if (const auto& values = trial.expected[id]) {
        expected_[step.writes] = {&*values, trial.scales[id]};
      }
    }
  }

  absl::Status AddTo(Report& report) const {
    SW_ASSIGN_OR_RETURN(
        const Execution execution,
        Execute(program_, inputs_, backend_, {.coverage = &report.coverage}));
    Comparison all;
    for (size_t i = 0; i < program_.outputs.size(); ++i) {
      if (program_.outputs[i] == kAbsent) continue;
      Comparison one = CompareSlot(program_.outputs[i], execution.outputs[i]);
      all.compared |= one.compared;
      all.error = std::max(all.error, one.error);
      if (!all.failure) all.failure = std::move(one.failure);
    }
    if (all.failure && report.failures.size() < Report::kMaxFailures) {
      SW_RETURN_IF_ERROR(TraceBack(*all.failure));
    }
    if (!all.failure && execution.comm_bytes != plan_.comm_bytes()) {
      const std::vector<int64_t>& received = execution.received_bytes;
      all.failure =
          Failure{.message = absl::StrCat(
                      "the run moved ", execution.comm_bytes,
                      " bytes, but the plan says ", plan_.comm_bytes()),
                  .rank = static_cast<int>(absl::c_max_element(received) -
                                           received.begin())};
    }
    if (!all.failure && !all.compared) {
      report.Skip("the outputs hold no number to compare");
      return absl::OkStatus();
    }
    ++report.cases;
    report.exact_cases += trial_.integers ? 1 : 0;
    report.max_error = std::max(report.max_error, all.error);
    report.tolerance = std::max(report.tolerance, trial_.tolerance);
    if (all.failure) {
      SW_ASSIGN_OR_RETURN(all.failure->card, CardOf(all.failure->rank));
      all.failure->request = RequestJson(plan_, report.seed);
      report.Fail(*std::move(all.failure));
    }
    return absl::OkStatus();
  }

 private:
  // Only a rank's own process knows which card its launcher gave it.
  absl::StatusOr<std::string> CardOf(int rank) const {
    Communicator& communicator = *backend_.communicator;
    if (communicator.processes() == 1) return backend_.device->Card(rank);
    SW_ASSIGN_OR_RETURN(
        const auto cards,
        communicator.Collect(backend_.device->Card(communicator.process())));
    return cards[rank];
  }

  Comparison CompareSlot(int slot, const Shards& shards) const {
    const auto& [tensor, spec] = program_.slots[slot];
    const auto& [values, scale] = expected_[slot];
    Comparison result;
    if (values != nullptr) {
      result =
          Compare({tensor, spec, *values, trial_.tolerance, scale}, shards);
    }
    if (!result.failure)
      result.failure = FindUnequalReplica(tensor, spec, shards);
    for (size_t i = 0; result.failure && i < program_.steps.size(); ++i) {
      if (program_.steps[i].writes != slot) continue;
      result.failure->step =
          absl::StrCat("step ", i + 1, " (", StepText(program_.steps[i]), ")");
    }
    return result;
  }

  // Runs again, looking after each step, for the first that goes wrong.
  absl::Status TraceBack(Failure& failure) const {
    bool found = false;
    const auto look = [&](int step, const Shards& shards) {
      if (found) return absl::OkStatus();
      if (auto first =
              CompareSlot(program_.steps[step].writes, shards).failure) {
        failure = *std::move(first);
        found = true;
      }
      return absl::OkStatus();
    };
    return Execute(program_, inputs_, backend_, {.observer = look}).status();
  }

  const Plan& plan_;
  const Program& program_;
  const Trial& trial_;
  const ShardedInputs& inputs_;
  const Backend& backend_;
  // For each slot, its values if the reference gives them, and their scale.
  std::vector<std::pair<const Values*, double>> expected_;
};

}  // namespace

absl::StatusOr<const Trial*> PlanChecker::TrialFor(const Plan& plan) {
  std::vector<double> key;
  for (const auto& spec : plan.given().specs) {
    key.push_back(spec ? ShareExcess(*spec, true) : 0);
  }
  auto found = trials_.find(key);
  if (found == trials_.end()) {
    const Program& program = plan.source().program();
    SW_ASSIGN_OR_RETURN(const Oracle oracle,
                        program.sites.empty()
                            ? ReshardOracle(program.slots[0].spec)
                            : Oracle::For(program.sites[0].space->call()));
    SW_RETURN_IF_ERROR(CheckRoom(oracle, program, options_.backend));
    // Seeded afresh, so that a failing plan meets the same data on its own.
    Random random(options_.seed);
    SW_ASSIGN_OR_RETURN(
        Trial trial,
        Trial::Draw(oracle, plan.given().specs,
                    options_.backend.device->arithmetic(), random));
    found = trials_.emplace(std::move(key), std::move(trial)).first;
  }
  return &found->second;
}

absl::Status PlanChecker::RunCase(const Plan& plan, Report& report) {
  if (plan.op() == kGraphOp) return CheckGraph(plan, options_, report);
  SW_RETURN_IF_ERROR(
      CheckExecutable(plan.source().program(), options_.backend));
  SW_ASSIGN_OR_RETURN(const Trial* trial, TrialFor(plan));
  Random random(~options_.seed);
  SW_ASSIGN_OR_RETURN(const ShardedInputs inputs,
                      ShardedInputs::Draw(*trial, plan.given().specs, random));
  return Case(plan, *trial, inputs, options_.backend).AddTo(report);
}

absl::StatusOr<bool> PlanChecker::CheckUnsharded(const Plan& plan) {
  // Replicated on the plan's mesh, so that every card runs the whole op.
  Specs whole = plan.given().specs;
  for (std::optional<TensorSpec>& spec : whole) {
    if (!spec) continue;
    SW_ASSIGN_OR_RETURN(spec, TensorSpec::Replicated(spec->shape(), plan.mesh(),
                                                     spec->dtype()));
  }
  SW_ASSIGN_OR_RETURN(const Plan unsharded,
                      InferForward(plan.op(), whole, plan.attrs()));
  Report alone;
  SW_RETURN_IF_ERROR(RunCase(unsharded, alone));
  if (alone.failed == 0) return true;
  Failure& failure = alone.failures[0];
  failure.message =
      "the kernel is wrong even unsharded, so no rule is at fault: " +
      failure.message;
  ++report_.cases;
  report_.Fail(std::move(failure));
  return false;
}

absl::Status PlanChecker::Check(const Plan& plan) {
  if (plan.source().call() != nullptr && Fuses(plan, options_.backend)) {
    if (!kernel_is_sound_) {
      SW_ASSIGN_OR_RETURN(kernel_is_sound_, CheckUnsharded(plan));
    }
    if (kernel_is_sound_ == false) {
      report_.Skip("the kernel failed unsharded");
      return absl::OkStatus();
    }
  }
  return UnlessOutOfMemory([&] { return RunCase(plan, report_); });
}

Report NewReport(absl::string_view subject, const VerifyOptions& options) {
  const auto& [device, communicator] = options.backend;
  Report report{.subject = std::string(subject), .seed = options.seed};
  if (device == nullptr || communicator == nullptr) return report;
  report.device = device->name();
  report.communicator = communicator->name();
  report.gemm = device->arithmetic().gemm;
  return report;
}

absl::Status FinishReport(const Backend& backend, bool fusing, Report& report) {
  Coverage& coverage = report.coverage;
  SW_RETURN_IF_ERROR(coverage.Gather(*backend.communicator));
  for (const std::string& note : backend.communicator->Notes()) {
    report.Note(note);
  }
  if (fusing && coverage.fused.empty() && report.failed == 0) {
    report.gaps.emplace_back(
        "fused kernels were asked for, but none ran: the device lists none for "
        "this op and dtype, or no local shape was allowed");
  }
  for (const std::string& kernel : coverage.OnlyFellBack()) {
    report.gaps.push_back(
        absl::StrCat(kernel, " never ran on a card; the CPU stood in"));
  }
  return absl::OkStatus();
}

absl::StatusOr<Report> Verify(const Plan& plan, const VerifyOptions& options) {
  Report report = NewReport(plan.op(), options);
  std::optional<Shrunk> shrunk;
  if (options.shrink) {
    SW_ASSIGN_OR_RETURN(shrunk, Shrink(plan, report.communicator == "local"));
  }
  if (shrunk) {
    report.Note("shrunk, with the same layouts and uneven splits: " +
                shrunk->changes);
  }
  absl::Status status =
      PlanChecker(options, report).Check(shrunk ? shrunk->plan : plan);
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
