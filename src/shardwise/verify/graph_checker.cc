#include "shardwise/verify/graph_checker.h"

#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/executor.h"
#include "shardwise/exec/limits.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/io/phrases.h"
#include "shardwise/io/request_json.h"
#include "shardwise/verify/compare.h"
#include "shardwise/verify/inputs.h"
#include "shardwise/verify/trial.h"

namespace shardwise {
namespace {

// The relative change of the inputs by which sensitivity is measured.
constexpr double kNudge = 0x1p-24;

// What the readers of a slot need of its values.
struct Wish {
  Domain domain;
  double magnitude = 1;

  void Narrow(const Domain& other) {
    if (domain.kind == Domain::kIndex && other.kind == Domain::kIndex) {
      domain.limit = std::min(domain.limit, other.limit);
      if (domain.special != other.special) domain.special.reset();
    } else if (other.kind != Domain::kAny) {
      domain = other;
    }
  }
};

// A tensor as the run left it.
struct Actual {
  Values values;
  double largest = 0;  // Of the values, and of their terms if it is partial.
};

absl::StatusOr<Actual> Gather(const TensorSpec& spec, Shards shards) {
  Actual actual;
  const DType dtype = IsFloat(spec.dtype()) ? DType::kFloat64 : spec.dtype();
  for (Array& shard : shards) {
    const Values term{shard.shape(), shard.ToDoubles()};
    actual.largest = std::max(actual.largest, LargestMagnitude(term));
    SW_ASSIGN_OR_RETURN(shard,
                        Array::FromDoubles(dtype, term.shape, term.data));
  }
  SW_ASSIGN_OR_RETURN(
      const Array global,
      Assemble(TensorSpec(spec.shape(), dtype, spec.dist_attr()), shards));
  actual.values = {spec.shape(), global.ToDoubles()};
  actual.largest = std::max(actual.largest, LargestMagnitude(actual.values));
  return actual;
}

class GraphChecker {
 public:
  GraphChecker(const Plan& plan, const VerifyOptions& options, Report& report)
      : plan_(plan),
        program_(plan.source().program()),
        backend_(options.backend),
        report_(report),
        random_(options.seed),
        actual_(program_.slots.size()) {}

  absl::Status Run() {
    SW_RETURN_IF_ERROR(CheckExecutable(program_, backend_));
    for (const Site& site : program_.sites) {
      SW_ASSIGN_OR_RETURN(oracles_.emplace_back(),
                          Oracle::For(site.space->call()));
    }
    SW_RETURN_IF_ERROR(
        CheckRoom({.bytes = ReferenceBytes()}, program_, backend_));
    SW_ASSIGN_OR_RETURN(const ShardedInputs inputs, DrawInputs());
    const auto look = [this](int step, const Shards& shards) {
      return Look(step, shards);
    };
    const absl::StatusOr<Execution> execution =
        Execute(program_, inputs, backend_, {.observer = look});
    if (!failure_) SW_RETURN_IF_ERROR(execution.status());
    if (!failure_ && execution->comm_bytes != plan_.comm_bytes()) {
      failure_ = Failure{.message = absl::StrCat(
                             "the run moved ", execution->comm_bytes,
                             " bytes, but the plan says ", plan_.comm_bytes())};
    }
    if (failure_) {
      failure_->card = backend_.device->Card(failure_->rank);
      report_.Fail(*std::move(failure_));
    } else if (!blind_.empty()) {
      report_.Skip(
          absl::StrCat(Printable(blind_), " holds no number to compare"));
      return absl::OkStatus();
    }
    ++report_.cases;
    return absl::OkStatus();
  }

 private:
  // Every tensor is kept. An op's reference runs on three sets of inputs, and
  // Gather widens every rank's shard.
  double ReferenceBytes() const {
    double kept = 0;
    double op = 0;
    double gathered = 0;
    for (const Oracle& oracle : oracles_) op = std::max(op, 2 * oracle.bytes);
    for (const Slot& slot : program_.slots) {
      kept += static_cast<double>(NumElements(slot.spec.shape()));
      gathered = std::max(
          gathered, static_cast<double>(NumElements(slot.spec.LocalSlices(0))) *
                        program_.mesh.num_devices());
    }
    return sizeof(double) * (kept + gathered) + op;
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
          program_.sites[step.site].space->declaration();
      const Stage& stage = declaration.stages[step.stage];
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
        if (stage.moves) wish.Narrow(made.domain);
        const DType dtype = declaration.tensors[stage.inputs[i]].dtype;
        if (!stage.moves && made.domain.kind == Domain::kIndex &&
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
    return wishes;
  }

  absl::StatusOr<ShardedInputs> DrawInputs() {
    const std::vector<Wish> wishes = Wishes();
    Trial trial;
    for (int slot : program_.inputs) {
      const TensorSpec& spec = program_.slots[slot].spec;
      const auto& [domain, magnitude] = wishes[slot];
      Values values = DrawValues(spec, domain, /*integers=*/false, 1, random_);
      if (IsFloat(spec.dtype()) && domain.kind == Domain::kAny) {
        for (double& value : values.data) value *= magnitude;
      }
      trial.inputs.emplace_back(std::move(values));
    }
    SW_ASSIGN_OR_RETURN(
        ShardedInputs inputs,
        ShardedInputs::Draw(trial, plan_.given().specs, random_));
    for (size_t i = 0; i < program_.inputs.size(); ++i) {
      Shards shards(program_.mesh.num_devices());
      for (int rank = 0; rank < std::ssize(shards); ++rank) {
        SW_ASSIGN_OR_RETURN(shards[rank], inputs(i, rank));
      }
      SW_ASSIGN_OR_RETURN(
          actual_[program_.inputs[i]],
          Gather(program_.slots[program_.inputs[i]].spec, std::move(shards)));
    }
    return inputs;
  }

  // Works out what the op at `index` must give.
  absl::Status StartSite(int index) {
    const Oracle& oracle = oracles_[site_ = index];
    ValueList inputs;
    int shared = 0;
    double cancellation = 1;
    for (int slot : program_.sites[index].inputs) {
      inputs.emplace_back();
      if (slot == kAbsent) continue;
      inputs.back() = actual_[slot].values;
      if (program_.slots[slot].spec.layout().partial.empty()) continue;
      ++shared;
      const double largest = LargestMagnitude(actual_[slot].values);
      if (largest > 0) cancellation *= actual_[slot].largest / largest;
    }
    trial_ = {.tolerance =
                  oracle.Tolerance(backend_.device->arithmetic(), shared) *
                  cancellation};
    SW_ASSIGN_OR_RETURN(trial_.expected, oracle.compute(inputs));
    const auto scaled = [&](Random random, bool any_domain, auto factor) {
      ValueList changed = inputs;
      for (size_t i = 0; i < changed.size(); ++i) {
        auto& values = changed[i];
        if (!values ||
            !(any_domain || oracle.domains[i].kind == Domain::kAny) ||
            !IsFloat(
                program_.slots[program_.sites[index].inputs[i]].spec.dtype())) {
          continue;
        }
        for (double& value : values->data) value *= factor(random.NonZero(1));
      }
      return changed;
    };
    // Other signs show how large a small result that cancelled would usually
    // be.
    SW_RETURN_IF_ERROR(trial_.MeasureScales(oracle, [&] {
      return scaled(Random(random_.Next()), false,
                    [](double sign) { return sign; });
    }));
    // Real values can cancel throughout, as in the gradient of a saturated
    // softmax. No kernel can then beat the effect of rounding its inputs. Both
    // nudges break any tie in the same way, so a jump drops out of the slope.
    // One pattern of signs can cancel too, so a small op gets several.
    const int patterns = oracle.bytes < 0x1p16 ? 16 : 1;
    for (int pattern = 0; pattern < patterns; ++pattern) {
      const Random signs(random_.Next());
      const auto nudged = [&](double size) {
        return oracle.compute(
            scaled(signs, true, [=](double sign) { return 1 + sign * size; }));
      };
      SW_ASSIGN_OR_RETURN(const ValueList near, nudged(kNudge));
      SW_ASSIGN_OR_RETURN(ValueList far, nudged(2 * kNudge));
      RaiseScales(near, far, oracle.coarsest);
    }
    return absl::OkStatus();
  }

  void RaiseScales(const ValueList& near, ValueList& far, DType dtype) {
    const double least = LeastNormal(dtype);
    for (size_t id = 0; id < far.size(); ++id) {
      auto& slope = far[id];
      const auto& base = near[id];
      if (!slope || !base) continue;
      for (size_t i = 0; i < slope->data.size(); ++i) {
        slope->data[i] -= base->data[i];
      }
      trial_.scales[id] = std::max(
          {trial_.scales[id], LargestMagnitude(*slope) / kNudge, least});
    }
  }

  absl::Status Look(int index, const Shards& shards) {
    const Step& step = program_.steps[index];
    const bool is_kernel = step.kind == StepKind::kKernel;
    if (is_kernel && step.site != site_) {
      SW_RETURN_IF_ERROR(WithContext(
          StartSite(step.site),
          "the reference of " + Quoted(program_.sites[step.site].name)));
    }
    SW_ASSIGN_OR_RETURN(actual_[step.writes], Gather(step.target, shards));
    const Values* expected = nullptr;
    double tolerance = 0;
    double scale = 0;
    if (is_kernel) {
      const int id =
          program_.sites[site_].space->declaration().stages[step.stage].output;
      if (const auto& values = trial_.expected[id]) expected = &*values;
      tolerance = trial_.tolerance;
      scale = std::max(trial_.scales[id], step.target.layout().partial.empty()
                                              ? 0
                                              : actual_[step.writes].largest);
    } else {
      expected = &actual_[step.reads[0]].values;
      scale = actual_[step.reads[0]].largest;
      // A move rounds only where it reduces, once a term at worst.
      if (!step.source.layout().partial.empty()) {
        tolerance =
            std::ldexp(program_.mesh.Count(step.source.layout().partial),
                       -Precision(step.target.dtype()));
      }
    }
    if (expected != nullptr) {
      Comparison result = Compare(
          {step.tensor, step.target, *expected, tolerance, scale}, shards);
      if (!result.compared && !expected->data.empty() && blind_.empty())
        blind_ = step.tensor;
      report_.max_error = std::max(report_.max_error, result.error);
      report_.tolerance = std::max(report_.tolerance, tolerance);
      failure_ = std::move(result.failure);
    }
    if (!failure_)
      failure_ = FindUnequalReplica(step.tensor, step.target, shards);
    if (!failure_) return absl::OkStatus();
    Describe(index, *failure_);
    return absl::AbortedError("the first failure is found");
  }

  // The request is for the one op or move, which reproduces it most briefly.
  void Describe(int index, Failure& failure) const {
    const Step& step = program_.steps[index];
    failure.step = absl::StrCat("step ", index + 1, " (", StepText(step), ")");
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
      if (site.inputs[i] != kAbsent)
        inputs[i] = program_.slots[site.inputs[i]].spec;
    }
    failure.step =
        absl::StrCat(call.op->name, " ", Quoted(site.name), ", ", failure.step);
    failure.request =
        RequestJson(Request{.op = call.op->name,
                            .inputs = inputs,
                            .attrs = call.attrs,
                            .strategy = site.space->Id(site.strategy)},
                    report_.seed);
  }

  const Plan& plan_;
  const Program& program_;
  const Backend& backend_;
  Report& report_;
  Random random_;
  std::vector<Oracle> oracles_;  // By site.
  std::vector<Actual> actual_;   // By slot.
  int site_ = -1;  // The op that is running, and what it must give.
  Trial trial_;
  std::string blind_;  // The first tensor that is all NaN.
  std::optional<Failure> failure_;
};

}  // namespace

absl::Status CheckGraph(const Plan& plan, const VerifyOptions& options,
                        Report& report) {
  return GraphChecker(plan, options, report).Run();
}

}  // namespace shardwise
