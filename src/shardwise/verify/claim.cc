// Checks a claimed rule with no help from ours.
#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "shardwise/base/interrupt.h"
#include "shardwise/base/status.h"
#include "shardwise/exec/executor.h"
#include "shardwise/exec/limits.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/op_plan.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/io/request_json.h"
#include "shardwise/verify/floats.h"
#include "shardwise/verify/plan_checker.h"
#include "shardwise/verify/shares.h"

namespace shardwise {
namespace {

// A way to run a claim: in its own dtypes, or with floats as float64.
struct Runner {
  Oracle oracle;
  TensorIds expected;  // The outputs' places among the oracle's values.
  // The unsharded computation, on one rank's shards.
  std::function<absl::StatusOr<Arrays>(const Arrays&, int rank)> run;
  bool wide = false;
};

struct Claim {
  const Specs& inputs;
  const Specs& outputs;
  Mesh mesh;
  std::vector<std::string> names;  // Of the outputs.
  uint64_t seed = 0;
};

std::string ArrayText(DType dtype, const Shape& shape) {
  return absl::StrCat(Name(dtype), ShapeText(shape));
}

// Runs every rank, unless one cannot make what is claimed of it.
absl::StatusOr<std::optional<Failure>> RunRanks(const Claim& claim,
                                                const Runner& runner,
                                                const ShardedInputs& inputs,
                                                std::vector<Shards>& outputs) {
  outputs.assign(claim.outputs.size(), {});
  for (int rank = 0; rank < claim.mesh.num_devices(); ++rank) {
    SW_RETURN_IF_ERROR(CheckInterrupt());
    Arrays local(claim.inputs.size());
    for (size_t i = 0; i < local.size(); ++i) {
      if (!claim.inputs[i]) continue;
      SW_ASSIGN_OR_RETURN(local[i], inputs(i, rank));
    }
    absl::StatusOr<Arrays> made = runner.run(local, rank);
    if (absl::IsInvalidArgument(made.status())) {
      return Failure{.message = absl::StrCat("the kernel refuses its shards: ",
                                             made.status().message()),
                     .rank = rank};
    }
    SW_RETURN_IF_ERROR(made.status());
    made->resize(claim.outputs.size());
    for (size_t i = 0; i < claim.outputs.size(); ++i) {
      const std::optional<TensorSpec>& spec = claim.outputs[i];
      const std::optional<Array>& array = (*made)[i];
      if (!spec) continue;
      if (!array || array->shape() != spec->LocalShape(rank)) {
        return Failure{
            .message = absl::StrCat(
                "the kernel makes ", claim.names[i], " as ",
                array ? ArrayText(array->dtype(), array->shape()) : "nothing",
                ", but the claim gives this rank ",
                ArrayText(spec->dtype(), spec->LocalShape(rank))),
            .tensor = claim.names[i],
            .rank = rank};
      }
      outputs[i].push_back(*array);
    }
  }
  return std::nullopt;
}

absl::Status TryOnce(const Claim& claim, const Runner& runner, Trial& trial,
                     Verdict& verdict) {
  Random random(~SeedFor(trial.recipe(), claim.seed));
  // No integer stands for a NaN.
  const bool lone_nans = std::ranges::all_of(
      claim.outputs,
      [](const auto& spec) { return !spec || IsFloat(spec->dtype()); });
  SW_ASSIGN_OR_RETURN(
      const ShardedInputs inputs,
      ShardedInputs::Draw(claim.inputs, trial.inputs(), trial.is_exact(),
                          runner.wide, random, lone_nans));
  std::vector<Shards> shards;
  SW_ASSIGN_OR_RETURN(verdict.failure, RunRanks(claim, runner, inputs, shards));
  for (size_t i = 0; i < shards.size() && !verdict.failure; ++i) {
    const std::optional<TensorSpec>& spec = claim.outputs[i];
    if (!spec) continue;
    SW_ASSIGN_OR_RETURN(
        Comparison one,
        Compare(trial, runner.expected[i], claim.names[i], *spec, shards[i]));
    verdict.Add(trial, i, claim.names[i], std::move(one));
    // So that a function's last calls are the failing ones, which audits show.
    if (verdict.failure)
      return RunRanks(claim, runner, inputs, shards).status();
  }
  verdict.EndDraw();
  return absl::OkStatus();
}

// The first draw, or with `every` all of them, up to the first that fails.
absl::Status TryDraws(const Claim& claim, const Runner& runner, bool every,
                      Verdict& verdict) {
  const std::vector<Recipe> recipes =
      runner.oracle.Recipes(claim.inputs, /*carries=*/false, claim.seed);
  for (size_t i = 0; i < (every ? recipes.size() : 1) && !verdict.failure;
       ++i) {
    absl::StatusOr<Trial> trial =
        Trial::Draw(runner.oracle, claim.inputs, recipes[i],
                    SeedFor(recipes[i], claim.seed));
    // The reference may refuse values that it was not written for.
    if (i > 0 && absl::IsInvalidArgument(trial.status())) continue;
    SW_RETURN_IF_ERROR(trial.status());
    SW_RETURN_IF_ERROR(TryOnce(claim, runner, *trial, verdict));
  }
  return absl::OkStatus();
}

// Claims have the limits of plans: on devices, memory and reductions.
absl::Status CheckLimits(const Claim& claim, const Oracle& oracle,
                         const Backend& backend) {
  if (absl::c_none_of(claim.outputs,
                      [](auto& spec) { return spec.has_value(); })) {
    return Invalid("a claim needs the layout of at least one output");
  }
  ProgramBuilder builder(claim.mesh, nullptr);
  for (const Specs* specs : {&claim.inputs, &claim.outputs}) {
    for (const auto& spec : *specs) {
      if (!spec) continue;
      SW_RETURN_IF_ERROR(CheckOperand(spec->layout()));
      builder.AddInput("a claimed tensor", *spec);
    }
  }
  SW_RETURN_IF_ERROR(CheckExecutable(builder.program(), backend));
  return CheckRoom(oracle, builder.program(), backend);
}

void Conclude(Verdict verdict, const Device& device, Report& report) {
  if (verdict.failure) {
    verdict.failure->step = "the unsharded kernel on each shard";
    verdict.failure->card = device.Card(verdict.failure->rank);
  }
  std::move(verdict).AddTo(report);
}

Specs Widened(Specs specs) {
  for (std::optional<TensorSpec>& spec : specs) {
    if (spec && IsFloat(spec->dtype()))
      spec = TensorSpec(spec->shape(), DType::kFloat64, spec->dist_attr());
  }
  return specs;
}

// Makes a list of the pieces' sizes that of their shards, as a framework does.
void CutPieces(const OpCall& call, const Specs& inputs, const Specs& outputs,
               int rank, AttrValue& list) {
  auto* sizes = std::get_if<std::vector<int64_t>>(&list);
  const Declaration& declaration = call.declaration;
  std::optional<AxisList> axes;
  std::vector<int64_t> sections;
  for (const auto& [specs, ids] : {std::pair(&inputs, &declaration.inputs),
                                   {&outputs, &declaration.outputs}}) {
    for (size_t i = 0; i < specs->size(); ++i) {
      const std::optional<TensorSpec>& spec = (*specs)[i];
      for (int d = 0; spec && d < spec->num_dims(); ++d) {
        const Dim& dim = declaration.tensors[(*ids)[i]].dims[d];
        if (dim.own && !axes) axes = spec->layout().dims[d];
      }
    }
  }
  for (const TensorDecl& tensor : declaration.tensors) {
    for (const Dim& dim : tensor.dims) {
      if (dim.blocks.kind() == Blocks::kSections)
        sections = dim.blocks.numbers();
    }
  }
  if (sizes == nullptr || !axes) return;
  // A count of equal pieces is the same on every rank.
  if (sections.size() != sizes->size()) return;
  for (size_t i = 0; i < sections.size(); ++i)
    (*sizes)[i] = ShardRange(sections[i], *axes, call.mesh, rank).size;
}

// The op on one device, as a framework's plain kernel would run it.
absl::StatusOr<Plan> PlanAlone(const OpCall& call, const Specs& inputs,
                               const Specs& outputs, const Backend& backend,
                               int rank) {
  Specs specs = inputs;
  for (std::optional<TensorSpec>& spec : specs) {
    if (!spec) continue;
    SW_ASSIGN_OR_RETURN(spec, TensorSpec::Replicated(spec->LocalShape(rank),
                                                     Mesh(), spec->dtype()));
  }
  Attrs attrs = call.attrs;
  for (size_t i = 0; i < attrs.size(); ++i) {
    if (call.op->attrs[i].lists_pieces)
      CutPieces(call, inputs, outputs, rank, attrs[i].second);
    if (call.op->attrs[i].type != AttrType::kShape) continue;
    const size_t index = OutputShapedBy(*call.op, call.op->attrs[i]);
    if (index >= outputs.size()) continue;
    const std::optional<TensorSpec>& output = outputs[index];
    if (!output) continue;
    const Shape shape = output->LocalShape(rank);
    attrs[i].second = std::vector(shape.begin(), shape.end());
  }
  SW_ASSIGN_OR_RETURN(
      Plan plan, InferForward(call.op->name, specs, attrs, {.mesh = Mesh()}));
  SW_RETURN_IF_ERROR(CheckExecutable(plan.source().program(), backend));
  return plan;
}

absl::StatusOr<Arrays> RunAlone(const Program& program, const Arrays& arrays,
                                const Backend& backend, int rank) {
  const auto input = [&](size_t i, int /*rank*/) -> absl::StatusOr<Array> {
    return arrays[i].value_or(Array());
  };
  SW_ASSIGN_OR_RETURN(const Execution execution,
                      Execute(program, input, backend, {.first_rank = rank}));
  Arrays results(execution.outputs.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (!execution.outputs[i].empty()) results[i] = execution.outputs[i][0];
  }
  return results;
}

// The results of a rank with nothing but empty shards, if an attribute gives
// their shape: a 0 there may mean something else, as it does in a reshape.
std::optional<Arrays> EmptyResults(const OpCall& call,
                                   const std::vector<Shape>& shapes,
                                   const Specs& outputs, int rank) {
  const auto has_elements = [](const Shape& shape) {
    return NumElements(shape) > 0;
  };
  if (absl::c_any_of(shapes, has_elements) ||
      std::ranges::count(call.op->attrs, AttrType::kShape, &AttrDef::type) == 0)
    return std::nullopt;
  Arrays results;
  for (const auto& spec : outputs) {
    results.emplace_back();
    if (spec)
      results.back() = *Array::Allocate(spec->dtype(), spec->LocalShape(rank));
  }
  return results;
}

// It refers to `call` and `outputs`.
absl::StatusOr<Runner> RunnerFor(const OpCall& call, const Specs& inputs,
                                 const Specs& outputs, const Backend& backend) {
  SW_ASSIGN_OR_RETURN(Oracle oracle, Oracle::For(call, *backend.device));
  // By the local shapes, which most ranks share.
  absl::flat_hash_map<std::vector<Shape>, Plan> plans;
  auto run = [&call, inputs, &outputs, backend, plans](
                 const Arrays& arrays,
                 int rank) mutable -> absl::StatusOr<Arrays> {
    std::vector<Shape> shapes;
    for (const Specs* specs : {&inputs, &outputs}) {
      for (const auto& spec : *specs) {
        if (spec) shapes.push_back(spec->LocalShape(rank));
      }
    }
    if (std::optional<Arrays> none = EmptyResults(call, shapes, outputs, rank))
      return *std::move(none);
    auto known = plans.find(shapes);
    if (known == plans.end()) {
      SW_ASSIGN_OR_RETURN(Plan plan,
                          PlanAlone(call, inputs, outputs, backend, rank));
      known = plans.emplace(std::move(shapes), std::move(plan)).first;
    }
    return RunAlone(known->second.source().program(), arrays, backend, rank);
  };
  return Runner{std::move(oracle), call.declaration.outputs, std::move(run)};
}

// `call` with every float as float64, as far as the op allows.
OpCall WideCall(const OpCall& call, const Specs& inputs) {
  Attrs attrs = call.attrs;
  for (size_t i = 0; i < attrs.size(); ++i) {
    const auto* name = std::get_if<std::string>(&attrs[i].second);
    if (call.op->attrs[i].type == AttrType::kDType && name != nullptr &&
        IsFloat(ParseDType(*name).value_or(DType::kBool))) {
      attrs[i].second = std::string(Name(DType::kFloat64));
    }
  }
  return Declare(*call.op, Widened(inputs), attrs, call.mesh)
      .value_or(OpCall());
}

absl::Status JudgeOp(const Claim& claim, const OpCall& call,
                     const Backend& backend, Report& report) {
  SW_ASSIGN_OR_RETURN(const Runner own,
                      RunnerFor(call, claim.inputs, claim.outputs, backend));
  SW_RETURN_IF_ERROR(CheckLimits(claim, own.oracle, backend));
  const OpCall wide_call = WideCall(call, claim.inputs);
  const bool widens = wide_call.op != nullptr;
  // A card's kernels are in question too, as far as a claim can see why they
  // fail.
  const bool tests_kernels =
      backend.device->name() != "host" && !own.oracle.has_float16_intermediate;
  Verdict verdict;
  SW_RETURN_IF_ERROR(TryDraws(claim, own, !widens || tests_kernels, verdict));
  if (widens) {
    SW_ASSIGN_OR_RETURN(Runner wide, RunnerFor(wide_call, Widened(claim.inputs),
                                               claim.outputs, HostBackend()));
    wide.wide = wide.oracle.is_claim = true;
    wide.oracle.exact = false;
    SW_RETURN_IF_ERROR(TryDraws(claim, wide, /*every=*/true, verdict));
  }
  Conclude(std::move(verdict), *backend.device, report);
  return absl::OkStatus();
}

// A claim about the caller's own function.
class FunctionClaim {
 public:
  FunctionClaim(const Claim& claim, const ArrayFunction& function,
                const ArrayFunction& on_shards)
      : claim_(claim), function_(function) {
    // Nothing is known of the function, so it is allowed a few stages, each of
    // which may sum over a whole tensor.
    wide_.oracle = {.compute = [this](const ValueList& values,
                                      double) { return Call(values); },
                    .domains = std::vector<Domain>(claim.inputs.size()),
                    .stages = 4,
                    .ranks = claim.mesh.num_devices(),
                    .foreign = true,
                    .is_claim = true};
    wide_.run = [&on_shards](const Arrays& arrays, int) {
      return on_shards(arrays);
    };
    wide_.wide = true;
    for (int i = 0; i < std::ssize(claim.outputs); ++i)
      wide_.expected.push_back(i);
    for (const Specs* specs : {&claim.inputs, &claim.outputs}) {
      for (const auto& spec : *specs) {
        if (!spec) continue;
        const auto size = static_cast<double>(NumElements(spec->shape()));
        wide_.oracle.length = std::max(wide_.oracle.length, size);
        wide_.oracle.bytes += Oracle::kBytesAnElement * size;
        if (IsFloat(spec->dtype())) Narrow(own_dtype_, spec->dtype());
      }
    }
  }

  absl::Status Judge(Report& report) {
    const Backend host = HostBackend();
    SW_RETURN_IF_ERROR(CheckLimits(claim_, wide_.oracle, host));
    Verdict verdict;
    SW_RETURN_IF_ERROR(TryDraws(claim_, wide_, /*every=*/true, verdict));
    if (verdict.failure) {
      SW_ASSIGN_OR_RETURN(const DType dtype, WorkingDType());
      if (dtype != DType::kFloat64) {
        wide_.oracle.Involve(dtype);
        wide_.oracle.rounds_alike = true;
        SW_RETURN_IF_ERROR(
            TryDraws(claim_, wide_, /*every=*/true, verdict = {}));
      }
    }
    if (!verdict.failure && own_dtype_ != DType::kFloat64)
      SW_RETURN_IF_ERROR(TryOwnDTypes(verdict));
    Conclude(std::move(verdict), *host.device, report);
    return absl::OkStatus();
  }

 private:
  static void Narrow(DType& dtype, DType other) {
    if (Precision(other) < Precision(dtype)) dtype = other;
  }

  // On global values, with floats as float64.
  absl::StatusOr<ValueList> Call(const ValueList& values) {
    Arrays arrays(claim_.inputs.size());
    for (size_t i = 0; i < arrays.size(); ++i) {
      const auto& spec = claim_.inputs[i];
      const auto& drawn = values[i];
      if (!spec || !drawn) continue;
      const DType dtype =
          IsFloat(spec->dtype()) ? DType::kFloat64 : spec->dtype();
      SW_ASSIGN_OR_RETURN(arrays[i],
                          Array::FromDoubles(dtype, drawn->shape, drawn->data));
    }
    SW_ASSIGN_OR_RETURN(Arrays made, function_(arrays));
    made.resize(claim_.outputs.size());
    ValueList results(made.size());
    for (size_t i = 0; i < made.size(); ++i) {
      const auto& spec = claim_.outputs[i];
      const auto& array = made[i];
      if (!spec) continue;
      if (!array || array->shape() != spec->shape()) {
        return Invalid("output ", i, " is claimed with shape ",
                       ShapeText(spec->shape()),
                       ", but on the global inputs the function gives ",
                       array ? ShapeText(array->shape()) : "no such output");
      }
      if (IsFloat(array->dtype())) Narrow(returned_dtype_, array->dtype());
      results[i] = Values{array->shape(), array->ToDoubles()};
    }
    return results;
  }

  // Whether most results that follow input `i` over a relative step of
  // `long_step` stay exactly as they are over a 64th of that, which float64
  // would show.
  absl::StatusOr<bool> Rounds(const Trial& trial, size_t i, double long_step) {
    std::array<ValueList, 2> results;
    for (const int side : {0, 1}) {
      ValueList moved = trial.inputs();
      if (auto& values = moved[i]) {
        for (double& value : values->data)
          value *= 1 + (side == 0 ? long_step : long_step / 64);
      }
      SW_ASSIGN_OR_RETURN(results[side], Call(moved));
    }
    int64_t balance = 0;
    for (size_t id = 0; id < results[0].size(); ++id) {
      const auto& base = trial.expected()[id];
      const auto& far = results[0][id];
      const auto& near = results[1][id];
      for (size_t e = 0; base && far && near && e < base->data.size(); ++e) {
        const double value = base->data[e];
        if (std::abs(far->data[e] - value) > 0x1p-40 * std::abs(value))
          balance += near->data[e] == value ? 1 : -1;
      }
    }
    return balance > 0;
  }

  // What it computes in when it is given float64. Many a function casts.
  absl::StatusOr<DType> WorkingDType() {
    DType dtype = returned_dtype_;
    SW_ASSIGN_OR_RETURN(
        const Trial trial,
        Trial::Draw(wide_.oracle, claim_.inputs, {}, claim_.seed));
    for (size_t i = 0; i < claim_.inputs.size(); ++i) {
      const auto& spec = claim_.inputs[i];
      if (!spec || !IsFloat(spec->dtype())) continue;
      for (const DType guess : {DType::kFloat32, own_dtype_}) {
        if (guess == DType::kFloat64) continue;
        SW_ASSIGN_OR_RETURN(const bool rounds,
                            Rounds(trial, i, TwoTo(3 - Precision(guess))));
        if (rounds) Narrow(dtype, guess);
      }
    }
    return dtype;
  }

  // For a function that depends on its dtypes. NumPy sums a half type in that
  // type, so this says little else, and nothing where the function is as far
  // off without any sharding.
  absl::Status TryOwnDTypes(Verdict& verdict) {
    Runner own = wide_;
    own.wide = own.oracle.rounds_alike = false;
    own.oracle.Involve(own_dtype_);
    own.oracle.accumulator = own.oracle.coarsest;
    if (own.oracle.Tolerance(/*mixed=*/true) > 0.25) return absl::OkStatus();
    Verdict sharded;
    SW_RETURN_IF_ERROR(TryDraws(claim_, own, /*every=*/false, sharded));
    if (!sharded.failure) return absl::OkStatus();
    Specs inputs = claim_.inputs;
    Specs outputs = claim_.outputs;
    for (Specs* specs : {&inputs, &outputs}) {
      for (auto& spec : *specs) {
        if (spec) spec = spec->WithLayout(Layout::Replicated(spec->num_dims()));
      }
    }
    Verdict whole;
    own.run = [this](const Arrays& arrays, int) { return function_(arrays); };
    SW_RETURN_IF_ERROR(
        TryDraws({inputs, outputs, claim_.mesh, claim_.names, claim_.seed}, own,
                 /*every=*/false, whole));
    if (!whole.failure) verdict = std::move(sharded);
    return absl::OkStatus();
  }

  const Claim& claim_;
  const ArrayFunction& function_;
  Runner wide_;
  DType own_dtype_ = DType::kFloat64;       // The coarsest that is claimed,
  DType returned_dtype_ = DType::kFloat64;  // and that it has made of float64.
};

}  // namespace

absl::StatusOr<Report> CheckClaim(absl::string_view op, const Specs& inputs,
                                  const Specs& outputs, const Attrs& attrs,
                                  const VerifyOptions& options) {
  SW_ASSIGN_OR_RETURN(const OpCall call,
                      Declare(op, inputs, attrs,
                              inputs.empty() ? MeshOf(outputs) : std::nullopt));
  SW_RETURN_IF_ERROR(CheckOutputs(call, outputs));
  if (options.backend.device == nullptr)
    return Invalid("a backend needs a device");
  Claim claim{inputs, outputs, call.mesh, {}, options.seed};
  for (size_t i = 0; i < outputs.size(); ++i) {
    claim.names.push_back(OperandName(call.op->outputs, i));
  }
  Report report = NewReport(absl::StrCat("claim for ", op), options);
  report.setup.meshes = {claim.mesh.ToString()};
  SW_RETURN_IF_ERROR(WithContext(
      UnlessOutOfMemory([&] {
        return JudgeOp(claim, call, Backend{options.backend.device}, report);
      }),
      op));
  for (Failure& failure : report.failures) {
    failure.request = RequestJson(Request{.op = std::string(op),
                                          .inputs = inputs,
                                          .attrs = call.attrs,
                                          .outputs = outputs,
                                          .claim = true},
                                  options.seed);
  }
  return report;
}

absl::StatusOr<Report> CheckClaim(const ArrayFunction& function,
                                  const Specs& inputs, const Specs& outputs,
                                  uint64_t seed,
                                  const ArrayFunction& on_shards) {
  Claim claim{inputs, outputs, {}, {}, seed};
  bool has_mesh = false;
  for (const Specs* specs : {&inputs, &outputs}) {
    for (const auto& spec : *specs) {
      if (!spec) continue;
      if (std::exchange(has_mesh, true) && spec->mesh() != claim.mesh) {
        const auto [one, another] = Contrast(claim.mesh, spec->mesh());
        return Invalid("the claim uses mesh ", one, " and mesh ", another,
                       "; put all operands on one mesh");
      }
      claim.mesh = spec->mesh();
    }
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    claim.names.push_back(outputs.size() == 1 ? "out" : absl::StrCat("out", i));
  }
  Report report = NewReport("claim for a function", {.seed = seed});
  report.setup.meshes = {claim.mesh.ToString()};
  SW_RETURN_IF_ERROR(UnlessOutOfMemory([&] {
    return FunctionClaim(claim, function, on_shards ? on_shards : function)
        .Judge(report);
  }));
  return report;
}

}  // namespace shardwise
