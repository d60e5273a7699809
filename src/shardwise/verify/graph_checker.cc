#include "shardwise/verify/graph_checker.h"

#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/executor.h"
#include "shardwise/exec/limits.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/op_plan.h"
#include "shardwise/infer/phrases.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/io/request_json.h"
#include "shardwise/rule/gradient.h"
#include "shardwise/verify/derivative.h"
#include "shardwise/verify/floats.h"
#include "shardwise/verify/plan_checker.h"
#include "shardwise/verify/shares.h"
#include "shardwise/verify/traffic.h"
#include "shardwise/verify/wiring.h"

namespace shardwise {
namespace {

// What the readers of a slot need of its values.
struct Wish {
  Domain domain;
  double magnitude = 1;

  void Narrow(const Domain& other) {
    if (domain.kind == Domain::kIndex && other.kind == Domain::kIndex) {
      domain.limit = std::min(domain.limit, other.limit);
      if (domain.special != other.special) domain.special.reset();
    } else if (other.kind != Domain::kAny && domain.kind != Domain::kIndex) {
      domain = other;
    }
  }
};

// A tensor as the run left it.
struct Actual {
  Actual() = default;
  Actual(const TensorSpec& spec, const Shards& shards)
      : values(Gather(spec, shards)), is_finite(IsFinite(values)) {
    if (!spec.layout().partial.empty())
      terms = Gather(spec, shards, /*magnitudes=*/true);
  }

  // What its rounding errors are relative to.
  const Values& reach() const { return terms ? *terms : values; }

  Values values;
  std::optional<Values> terms;
  bool is_finite = true;
};

class GraphChecker {
 public:
  GraphChecker(const Plan& plan, const VerifyOptions& options, Report& report)
      : plan_(plan),
        program_(plan.source().program()),
        options_(options),
        backend_(options.backend),
        report_(report),
        random_(options.seed),
        actual_(program_.slots.size()) {}

  absl::Status Run() {
    SW_RETURN_IF_ERROR(CheckExecutable(program_, backend_));
    for (const Site& site : program_.sites) {
      SW_ASSIGN_OR_RETURN(
          oracles_.emplace_back(),
          Oracle::For(site.space->whole().call(), *backend_.device));
      if (site.space->is_portion())
        oracles_.back().ranks *= site.space->mesh().num_devices();
    }
    for (int slot = 0; slot < std::ssize(program_.slots); ++slot)
      specs_.push_back(program_.Unrolled(slot));
    SW_RETURN_IF_ERROR(
        CheckRoom({.bytes = ReferenceBytes()}, program_, backend_));
    SW_RETURN_IF_ERROR(RunWhole());
    // A graph without steps has nothing that could go wrong.
    verdict_.compared |= program_.steps.empty();
    if (!verdict_.failure) verdict_.failure = FindLostShare(plan_);
    for (size_t i = 0; i < program_.sites.size() && !verdict_.failure; ++i)
      SW_RETURN_IF_ERROR(CheckSite(program_.sites[i]));
    for (size_t i = 0; i < unconfirmed_.size() && !verdict_.failure; ++i) {
      const Step& step = *unconfirmed_[i];
      SW_ASSIGN_OR_RETURN(const Plan alone, Reshard(step.source, step.target));
      SW_RETURN_IF_ERROR(CheckAlone(
          AmongStages(alone), "the move of " + Quoted(step.tensor), options_));
    }
    SW_RETURN_IF_ERROR(CheckGradients());
    std::move(verdict_).AddTo(report_);
    return absl::OkStatus();
  }

 private:
  // Those that the graph runs, each with its forward call's attributes.
  absl::Status CheckGradients() {
    absl::flat_hash_set<const OpDef*> ops;
    absl::flat_hash_set<const OpCall*> seen;
    for (const Site& site : program_.sites) ops.insert(site.space->call().op);
    for (const Site& site : program_.sites) {
      const OpCall& call = site.space->whole().call();
      if (verdict_.failure || !seen.insert(&call).second) continue;
      const absl::StatusOr<GradientCall> gradient = GradientOf(call);
      if (!gradient.ok() || !ops.contains(gradient->op)) continue;
      SW_ASSIGN_OR_RETURN(verdict_.failure, CheckGradientOf(call));
    }
    return absl::OkStatus();
  }

  // Every tensor is kept, with its terms' magnitudes.
  double ReferenceBytes() const {
    double kept = 0;
    double op = 0;
    for (const Oracle& oracle : oracles_) op = std::max(op, oracle.bytes);
    for (const TensorSpec& spec : specs_) {
      kept += static_cast<double>(NumElements(spec.shape())) *
              (spec.layout().partial.empty() ? 1 : 2);
      // So are its shards, until the last micro-batch is done.
      if (program_.pipeline.microbatches > 1)
        kept += static_cast<double>(spec.LargestShardBytes()) *
                spec.mesh().num_devices() / sizeof(double);
    }
    return sizeof(double) * kept + op;
  }

  static std::string NameOf(const Site& site) {
    return absl::StrCat(site.space->call().op->name, " ", Quoted(site.name));
  }

  absl::Status RunWhole() {
    SW_ASSIGN_OR_RETURN(const ShardedInputs inputs, DrawInputs());
    const auto look = [this](int step, const Shards& shards) {
      return Look(step, shards);
    };
    const absl::StatusOr<Execution> execution =
        Execute(program_, inputs, backend_,
                {.observer = look, .coverage = &report_.coverage});
    std::optional<Failure>& failure = verdict_.failure;
    if (!failure) SW_RETURN_IF_ERROR(execution.status());
    if (!failure) failure = CheckTraffic(*execution, expected_bytes_);
    if (failure) failure->card = backend_.device->Card(failure->rank);
    actual_.clear();
    trial_.reset();
    return absl::OkStatus();
  }

  // So that its ranks are the processes and cards that the graph gives them.
  Plan AmongStages(const Plan& alone) const {
    if (program_.pipeline.stages.empty()) return alone;
    Program program = alone.source().program();
    program.pipeline.stages = program_.pipeline.stages;
    return MakePlan(alone.source().summary(), std::move(program));
  }

  // A portion is checked in two halves: with the micro-batches as ranks on the
  // host, and with its own strategy on the whole batch.
  absl::Status CheckSite(const Site& site) {
    const auto check = [&](const StrategySpace& space, const Strategy& strategy,
                           const VerifyOptions& options) -> absl::Status {
      SW_ASSIGN_OR_RETURN(
          const Plan alone,
          MakeOpPlan(std::make_shared<const StrategySpace>(space), strategy, {},
                     {}, {}));
      return CheckAlone(&options == &options_ ? AmongStages(alone) : alone,
                        NameOf(site), options);
    };
    const StrategySpace& space = *site.space;
    if (!space.is_portion()) return check(space, site.strategy, options_);
    SW_RETURN_IF_ERROR(
        check(space.whole(), space.across(), {.seed = options_.seed}));
    OpCall call = space.whole().call();
    call.mesh = space.mesh();
    SW_ASSIGN_OR_RETURN(const StrategySpace batch,
                        StrategySpace::CreateForIds(std::move(call)));
    // Blocks that fit a micro-batch may not fit the batch.
    const absl::StatusOr<Strategy> same = batch.Parse(space.Id(site.strategy));
    if (!same.ok() || verdict_.failure) return absl::OkStatus();
    return check(batch, *same, options_);
  }

  // Repeated layers are checked once.
  absl::Status CheckAlone(const Plan& alone, const std::string& name,
                          const VerifyOptions& options) {
    std::string key = absl::StrCat(alone.op(), " ", alone.strategy(), " ",
                                   alone.mesh().ToString());
    for (const auto& attr : alone.attrs())
      absl::StrAppend(&key, " ", AttrText(attr.second));
    for (const Operands* operands : {&alone.given(), &alone.outputs()}) {
      for (const auto& spec : operands->specs)
        absl::StrAppend(&key, " ", spec ? spec->ToString() : "");
    }
    if (!checked_.insert(std::move(key)).second) return absl::OkStatus();
    Report own;
    absl::StatusOr<Verdict> part = PlanChecker(options, own).Judge(alone);
    SW_RETURN_IF_ERROR(WithContext(part.status(), name));
    for (const std::string& gap : own.gaps) report_.Gap(gap);
    verdict_.AddPart(*std::move(part), name);
    return absl::OkStatus();
  }

  // Works back from the ops to the inputs: indices must stay in range, and a
  // weight is scaled down by its fan-in, so that a deep stack stays in range
  // too.
  std::vector<Wish> Wishes() const {
    std::vector<Wish> wishes(program_.slots.size());
    for (size_t s = program_.steps.size(); s-- > 0;) {
      const Step& step = program_.steps[s];
      const Wish made = wishes[step.writes];
      if (step.kind != StepKind::kKernel) {
        wishes[step.reads[0]].Narrow(made.domain);
        if (made.magnitude != 1)
          wishes[step.reads[0]].magnitude = made.magnitude;
        continue;
      }
      const Declaration& declaration =
          program_.sites[step.site].space->whole().declaration();
      const Stage& stage = *program_.sites[step.site].space->Running(
          program_.sites[step.site].strategy, step.stage);
      const std::vector<Domain>& domains = oracles_[step.site].domains;
      const bool looks_up = absl::c_any_of(
          domains, [](auto& d) { return d.kind == Domain::kIndex; });
      for (size_t i = 0; i < stage.inputs.size(); ++i) {
        const size_t input = absl::c_find(declaration.inputs, stage.inputs[i]) -
                             declaration.inputs.begin();
        if (stage.inputs[i] == kAbsent || input == declaration.inputs.size())
          continue;
        Wish& wish = wishes[step.reads[i]];
        wish.Narrow(domains[input]);
        if (PassesValuesOn(stage)) wish.Narrow(made.domain);
        const DType dtype = declaration.tensors[stage.inputs[i]].dtype;
        if (!PassesValuesOn(stage) && made.domain.kind == Domain::kIndex &&
            !IsFloat(dtype)) {
          // Computed indices: those of a cast or a sum stay in range this way.
          wish.Narrow(
              {Domain::kIndex,
               CeilDiv(made.domain.limit, std::ssize(declaration.inputs))});
        }
        double fan_in = 1;
        for (const Dim& dim : declaration.tensors[stage.inputs[i]].dims) {
          if (HasFactor(stage.reduced, dim.label()))
            fan_in *= static_cast<double>(dim.size);
        }
        const bool is_weight = i == 1 && fan_in > 0 && !looks_up;
        wish.magnitude = is_weight ? std::ldexp(1, -std::ilogb(fan_in) / 2) : 1;
      }
    }
    for (const GraphFact& fact : program_.facts) {
      if (fact.limit > 0)
        wishes[fact.slot].Narrow({Domain::kIndex, fact.limit});
    }
    return wishes;
  }

  absl::StatusOr<ShardedInputs> DrawInputs() {
    const std::vector<Wish> wishes = Wishes();
    ValueList drawn;
    for (int slot : program_.inputs) {
      const TensorSpec& spec = given_.emplace_back().emplace(specs_[slot]);
      const auto& [domain, magnitude] = wishes[slot];
      Values values = DrawValues(spec, domain, Recipe(), random_);
      if (IsFloat(spec.dtype()) && domain.kind == Domain::kAny) {
        for (double& value : values.data) value *= magnitude;
      }
      drawn.emplace_back(std::move(values));
    }
    SW_ASSIGN_OR_RETURN(
        ShardedInputs inputs,
        ShardedInputs::Draw(given_, drawn,
                            /*integers=*/false, /*wide=*/false, random_));
    for (size_t i = 0; i < program_.inputs.size(); ++i) {
      const int slot = program_.inputs[i];
      Shards shards(specs_[slot].mesh().num_devices());
      for (int rank = 0; rank < std::ssize(shards); ++rank) {
        SW_ASSIGN_OR_RETURN(shards[rank], inputs(i, rank));
      }
      actual_[slot] = {specs_[slot], shards};
    }
    return inputs;
  }

  // Works out what `oracle` must give for the values in `slots`, unless they
  // have left the range in which it knows.
  absl::StatusOr<std::optional<Trial>> TrialFor(const Oracle& oracle,
                                                const TensorIds& slots) const {
    Specs specs(slots.size());
    ValueList values(slots.size());
    ValueList reach(slots.size());
    double bound = oracle.length;
    double limit = 0x1p53;
    for (size_t i = 0; i < slots.size(); ++i) {
      if (slots[i] == kAbsent) continue;
      const Actual& actual = actual_[slots[i]];
      const TensorSpec& spec = specs[i].emplace(specs_[slots[i]]);
      if (!actual.is_finite) return std::nullopt;
      values[i] = actual.values;
      if (IsFloat(spec.dtype())) {
        reach[i] = actual.reach();
      } else if (oracle.domains[i].kind != Domain::kIndex) {
        bound *= std::max(LargestMagnitude(actual.reach()), 1.0);
        limit = std::min(limit, TwoTo(Precision(spec.dtype())));
      }
    }
    if (bound > limit) return std::nullopt;
    return Trial::On(oracle, specs, std::move(values), std::move(reach));
  }

  // A reference trusts its indices, and only a kernel that reads them has
  // checked them. This is whether one that `step` does not read may be wrong.
  bool HasStrayIndex(const Step& step) const {
    const Site& site = program_.sites[step.site];
    const Stage& stage = *site.space->Running(site.strategy, step.stage);
    const TensorIds& inputs = site.space->declaration().inputs;
    for (size_t i = 0; i < site.inputs.size(); ++i) {
      const Domain& domain = oracles_[step.site].domains[i];
      if (domain.kind != Domain::kIndex || site.inputs[i] == kAbsent ||
          absl::c_linear_search(stage.inputs, inputs[i]))
        continue;
      for (const double index : actual_[site.inputs[i]].values.data) {
        if ((index < 0 || index >= domain.limit) && index != domain.special)
          return true;
      }
    }
    return false;
  }

  absl::StatusOr<Comparison> CompareKernel(const Step& step,
                                           const Shards& shards) {
    const Site& site = program_.sites[step.site];
    if (site_ != step.site) {
      if (HasStrayIndex(step)) return Comparison();
      site_ = step.site;
      auto trial = TrialFor(oracles_[site_], site.inputs);
      SW_RETURN_IF_ERROR(
          WithContext(trial.status(), "the reference of " + Quoted(site.name)));
      trial_ = *std::move(trial);
    }
    const auto overflowed = [&](int slot) {
      return slot != kAbsent && !actual_[slot].is_finite;
    };
    if (absl::c_any_of(step.reads, overflowed)) trial_.reset();
    if (!trial_) return Comparison();
    return Compare(*trial_, site.space->declaration().stages[step.stage].output,
                   step.tensor, step.target, shards);
  }

  absl::StatusOr<Comparison> CompareMove(const Step& step,
                                         const Shards& shards) {
    const AxisSet partial =
        step.source.layout().partial | step.target.layout().partial;
    const Actual& before = actual_[step.reads[0]];
    if (partial.empty())
      return CompareExactly(before.values, step.tensor, step.target, shards);
    // Whatever is or becomes partial is rounded where it is reduced.
    Oracle oracle = Oracle::ForReshard(step.source);
    oracle.stages = 1;
    oracle.length = std::max(
        step.source.mesh().Count(step.source.layout().partial),
        step.target.mesh().Count(partial & step.target.mesh().wide_axes()));
    SW_ASSIGN_OR_RETURN(std::optional<Trial> trial,
                        TrialFor(oracle, {step.reads[0]}));
    if (!trial) return Comparison();
    return Compare(*trial, 0, step.tensor, step.target, shards);
  }

  absl::Status Look(int index, const Shards& shards) {
    Step step = program_.steps[index];
    step.target = specs_[step.writes];
    if (step.kind != StepKind::kKernel) step.source = specs_[step.reads[0]];
    const bool dispatches = step.kind == StepKind::kDispatch;
    if (dispatches)
      expected_bytes_ += RoutedBytes(program_, program_.steps[index],
                                     actual_[step.reads[1]].values) -
                         step.comm_bytes * program_.Repeats(step);
    // The kernels show whether they got their rows.
    if (program_.steps[index].sends_rows()) {
      actual_[step.writes] = actual_[step.reads[0]];
      return absl::OkStatus();
    }
    // A kernel's spill is judged once it is added up.
    if (step.target.layout().Has(Blocks::kSpill)) return absl::OkStatus();
    if (step.source.layout().Has(Blocks::kSpill)) {
      const auto maker =
          std::ranges::find(program_.steps, step.reads[0], &Step::writes);
      std::tie(step.kind, step.site, step.stage, step.reads) =
          std::tie(maker->kind, maker->site, maker->stage, maker->reads);
    }
    const bool is_kernel = step.kind == StepKind::kKernel;
    SW_ASSIGN_OR_RETURN(Comparison result, is_kernel
                                               ? CompareKernel(step, shards)
                                               : CompareMove(step, shards));
    // A dispatch, or the step to a window, is checked again with its op.
    if (!is_kernel && !dispatches && !result.confirms() &&
        step.kind != StepKind::kAccumulate &&
        !step.target.layout().HasWindows())
      unconfirmed_.push_back(&program_.steps[index]);
    verdict_.compared |= result.numbers > 0;
    actual_[step.writes] = {step.target, shards};
    if (!result.failure)
      result.failure = FindUnequalReplica(step.tensor, step.target, shards);
    if (!result.failure) return absl::OkStatus();
    Describe(index, *result.failure);
    verdict_.failure = std::move(result.failure);
    return absl::AbortedError("the first failure is found");
  }

  // The request is for the one op or move, which reproduces it most briefly.
  void Describe(int index, Failure& failure) const {
    const Step& step = program_.steps[index];
    failure.step = absl::StrCat("step ", index + 1, " (", StepText(step), ")");
    const Mesh& mesh = step.target.mesh();
    const int turns =
        specs_[step.writes].mesh().num_devices() / mesh.num_devices();
    if (turns > 1)
      absl::StrAppend(&failure.step, " for micro-batch ", failure.rank % turns);
    failure.rank = Places(program_).Of(mesh, failure.rank / turns);
    if (step.kind == StepKind::kKernel)
      failure.step =
          absl::StrCat(NameOf(program_.sites[step.site]), ", ", failure.step);
    if (program_.pipeline.microbatches > 1 ||
        step.kind == StepKind::kDispatch || step.source.layout().HasWindows() ||
        step.target.layout().HasWindows()) {
      failure.request = RequestJson(plan_, report_.seed);
      return;
    }
    if (step.kind != StepKind::kKernel) {
      failure.request = RequestJson(Request{.op = std::string(kReshardOp),
                                            .inputs = {step.source},
                                            .outputs = {step.target}},
                                    report_.seed);
      return;
    }
    const Site& site = program_.sites[step.site];
    const OpCall& call = site.space->call();
    Specs inputs(site.inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      const int id = call.declaration.inputs[i];
      if (id != kAbsent)
        inputs[i] = call.SpecOf(id, site.space->Used(site.strategy, id));
    }
    failure.request =
        RequestJson(Request{.op = call.op->name,
                            .inputs = inputs,
                            .attrs = call.attrs,
                            .strategy = site.space->Id(site.strategy),
                            .mesh = call.mesh},
                    report_.seed);
  }

  const Plan& plan_;
  const Program& program_;
  const VerifyOptions& options_;
  const Backend& backend_;
  Report& report_;
  Random random_;
  std::vector<Oracle> oracles_;    // By site.
  std::vector<TensorSpec> specs_;  // By slot, unrolled.
  Specs given_;
  std::vector<Actual> actual_;  // By slot.
  int64_t expected_bytes_ = plan_.comm_bytes();
  int site_ = -1;  // The op that is running, and what it must give.
  std::optional<Trial> trial_;
  std::vector<const Step*>
      unconfirmed_;  // Moves of values that showed nothing.
  absl::flat_hash_set<std::string> checked_;
  Verdict verdict_;
};

}  // namespace

absl::Status CheckGraph(const Plan& plan, const VerifyOptions& options,
                        Report& report) {
  return GraphChecker(plan, options, report).Run();
}

}  // namespace shardwise
