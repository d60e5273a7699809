// The plan that takes one tensor from a layout to another.
#include "shardwise/base/status.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/layout/placements.h"

namespace shardwise {
namespace {

class ReshardPlan : public PlanSource {
 public:
  ReshardPlan(TensorSpec source, TensorSpec target,
              std::optional<CostModel> cost)
      : source_(std::move(source)),
        target_(std::move(target)),
        cost_(std::move(cost)) {}

 private:
  Summary MakeSummary() const override {
    const Operands given{{"x"}, {source_}};
    return {.op = std::string(kReshardOp),
            .given = given,
            .inputs = given,
            .outputs = {{"out"}, {target_}},
            .pinned = {target_},
            .cost = cost_};
  }

  Program MakeProgram() const override {
    ProgramBuilder builder(source_.mesh(), cost_ ? &*cost_ : nullptr);
    builder.program().outputs = {builder.Reshard(
        builder.AddInput("x", source_), target_.layout(),
        "the target is " + PlacementsText(target_.layout(), target_.mesh()))};
    return std::move(builder.program());
  }

  TensorSpec source_;
  TensorSpec target_;
  std::optional<CostModel> cost_;
};

}  // namespace

absl::StatusOr<Plan> Reshard(TensorSpec source, TensorSpec target,
                             std::optional<CostModel> cost) {
  if (source.mesh() != target.mesh()) {
    return Invalid("reshard: the source is on mesh ", source.mesh().ToString(),
                   " and the target on another, ", target.mesh().ToString(),
                   "; transfers between meshes are not covered yet");
  }
  if (source.shape() != target.shape() || source.dtype() != target.dtype()) {
    return Invalid("reshard: the source is ", Name(source.dtype()),
                   ShapeText(source.shape()), " but the target is ",
                   Name(target.dtype()), ShapeText(target.shape()),
                   "; a reshard changes only the layout");
  }
  if (cost) {
    SW_RETURN_IF_ERROR(WithContext(cost->CheckFor(source.mesh()), kReshardOp));
  }
  return CheckFigures(Plan(std::make_shared<ReshardPlan>(
      std::move(source), std::move(target), std::move(cost))));
}

}  // namespace shardwise
