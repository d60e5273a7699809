#include "shardwise/infer/infer.h"

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/op_plan.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/infer/search.h"
#include "shardwise/rule/gradient.h"

namespace shardwise {
namespace {

using Reductions = absl::InlinedVector<Reduce, 8>;

void AddReductions(const Specs& specs, Reductions& reductions) {
  for (const auto& spec : specs) {
    if (spec && spec->layout().reduce != Reduce::kSum) {
      reductions.push_back(spec->layout().reduce);
    }
  }
}

absl::StatusOr<std::shared_ptr<const StrategySpace>> MakeSpace(
    const OpDef& op, const Specs& inputs, const Specs& outputs,
    const Attrs& attrs, const std::optional<CostModel>& cost,
    Reductions carried, const std::optional<Mesh>& mesh = {},
    bool for_ids = false) {
  absl::StatusOr<OpCall> call = Declare(
      op, inputs, attrs, mesh || !inputs.empty() ? mesh : MeshOf(outputs));
  if (!call.ok()) return call.status();
  SW_RETURN_IF_ERROR(CheckOutputs(*call, outputs));
  if (cost)
    SW_RETURN_IF_ERROR(WithContext(cost->CheckFor(call->mesh), op.name));
  AddReductions(outputs, carried);
  absl::StatusOr<StrategySpace> space =
      for_ids ? StrategySpace::CreateForIds(*std::move(call))
              : StrategySpace::Create(*std::move(call), carried);
  if (!space.ok()) return space.status();
  return std::make_shared<const StrategySpace>(*std::move(space));
}

}  // namespace

absl::StatusOr<Plan> InferForward(absl::string_view op, Specs inputs,
                                  const Attrs& attrs, ForwardOptions options) {
  SW_ASSIGN_OR_RETURN(const OpDef* def, FindOp(op));
  return InferForward(*def, std::move(inputs), attrs, std::move(options));
}

absl::StatusOr<Plan> InferForward(const OpDef& op, Specs inputs,
                                  const Attrs& attrs, ForwardOptions options) {
  auto& [pinned, id, cost, mesh] = options;
  Reductions carried;
  AddReductions(inputs, carried);
  SW_ASSIGN_OR_RETURN(auto space, MakeSpace(op, inputs, pinned, attrs, cost,
                                            carried, mesh, !id.empty()));
  for (size_t i = 0; i < pinned.size(); ++i) {
    std::optional<TensorSpec>& goal = pinned[i];
    if (goal)
      goal =
          space->call().SpecOf(space->declaration().outputs[i], goal->layout());
  }
  SW_ASSIGN_OR_RETURN(Strategy strategy,
                      id.empty() ? SearchForward(*space, inputs, pinned,
                                                 cost ? &*cost : nullptr)
                                 : space->Parse(id));
  if (const TensorSpec* goal =
          pinned.empty() || !pinned[0] ? nullptr : &*pinned[0]) {
    const std::optional<Attrs> wide = WithFloat32Terms(space->call());
    if (wide && space->mesh().Count(
                    space->Made(strategy, space->declaration().outputs[0])
                        .ReducedFor(goal->layout())) > 1) {
      return InferForward(op, std::move(inputs), *wide, std::move(options));
    }
  }
  return MakeOpPlan(std::move(space), std::move(strategy), std::move(inputs),
                    std::move(pinned), std::move(cost));
}

absl::StatusOr<Plan> InferBackward(absl::string_view op, const Specs& inputs,
                                   const Specs& outputs, const Attrs& attrs,
                                   std::optional<CostModel> cost) {
  SW_ASSIGN_OR_RETURN(const OpDef* def, FindOp(op));
  SW_ASSIGN_OR_RETURN(auto space,
                      MakeSpace(*def, inputs, outputs, attrs, cost, {}));
  if (absl::c_none_of(outputs, [](auto& spec) { return spec.has_value(); })) {
    return Invalid(op, ": reverse inference needs the layout of an output");
  }
  SW_ASSIGN_OR_RETURN(Strategy strategy,
                      SearchBackward(*space, outputs, cost ? &*cost : nullptr));
  return MakeOpPlan(std::move(space), std::move(strategy), {}, {},
                    std::move(cost));
}

absl::StatusOr<Plan> InferGrad(const Plan& plan, const Specs& out_grads,
                               std::optional<CostModel> cost) {
  const OpCall* call = plan.source().call();
  if (call == nullptr) return Invalid(plan.op(), " has no gradient op");
  SW_ASSIGN_OR_RETURN(const GradientCall gradient, GradientOf(*call));
  const Operands& outputs = plan.outputs();
  if (out_grads.size() > outputs.size()) {
    return Invalid(plan.op(), ": has ", outputs.size(), " outputs, but ",
                   out_grads.size(), " gradients are given");
  }
  Specs unused = out_grads;
  unused.resize(outputs.size());
  Specs inputs;
  for (const GradientInput& input : gradient.inputs) {
    std::optional<TensorSpec>& spec = inputs.emplace_back();
    if (input.kind == GradientInput::kInput) spec = plan.inputs()[input.index];
    if (input.kind == GradientInput::kOutput) spec = outputs[input.index];
    if (input.kind != GradientInput::kOutputGrad) continue;
    std::swap(spec, unused[input.index]);
    const std::optional<TensorSpec>& output = outputs[input.index];
    if (!spec && !input.optional && output) {
      spec = output->WithLayout(
          output->layout().Only(output->layout().split_axes()));
    }
  }
  for (size_t i = 0; i < unused.size(); ++i) {
    if (unused[i]) {
      return Invalid(gradient.op->name, ": takes no gradient for the output ",
                     outputs.names[i], "; leave it out");
    }
  }
  if (!cost) cost = plan.cost();
  return InferForward(*gradient.op, std::move(inputs), gradient.attrs,
                      {.cost = std::move(cost)});
}

absl::StatusOr<std::vector<Plan>> Strategies(
    absl::string_view op, const Specs& inputs, const Attrs& attrs,
    const StrategyFilter& filter, const std::optional<CostModel>& cost,
    const std::optional<Mesh>& mesh) {
  SW_ASSIGN_OR_RETURN(const OpDef* def, FindOp(op));
  SW_ASSIGN_OR_RETURN(const auto space,
                      MakeSpace(*def, inputs, {}, attrs, cost, {}, mesh));
  Offers offers;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const std::optional<TensorSpec>& input = inputs[i])
      space->AddOffers(space->declaration().inputs[i], input->layout(), offers);
  }
  SW_ASSIGN_OR_RETURN(std::vector<Strategy> strategies,
                      space->List(filter, offers));
  std::vector<Plan> plans;
  plans.reserve(strategies.size());
  for (Strategy& strategy : strategies) {
    SW_ASSIGN_OR_RETURN(Plan plan,
                        MakeOpPlan(space, std::move(strategy), {}, {}, cost));
    plans.push_back(std::move(plan));
  }
  return plans;
}

}  // namespace shardwise
