// The questions that Shardwise answers about one op.
#ifndef SHARDWISE_INFER_INFER_H_
#define SHARDWISE_INFER_INFER_H_

#include <optional>
#include <string>
#include <vector>

#include "shardwise/infer/plan.h"
#include "shardwise/infer/strategy_filter.h"

namespace shardwise {

struct ForwardOptions {
  Specs outputs;                  // Pins some or all results.
  std::string strategy;           // Forces one by its id.
  std::optional<CostModel> cost;  // Minimises seconds rather than bytes.
  std::optional<Mesh> mesh;       // For an op without inputs or pinned results.
};

// The plan that communicates least for inputs that lie as given.
absl::StatusOr<Plan> InferForward(absl::string_view op, Specs inputs,
                                  const Attrs& attrs = {},
                                  ForwardOptions options = {});
// For one who has found the op already. The plan refers to it.
absl::StatusOr<Plan> InferForward(const OpDef& op, Specs inputs,
                                  const Attrs& attrs, ForwardOptions options);

// Derives the inputs' layouts from those of some or all outputs. Of the inputs
// it reads only the shapes, the dtypes and the mesh.
absl::StatusOr<Plan> InferBackward(absl::string_view op, const Specs& inputs,
                                   const Specs& outputs,
                                   const Attrs& attrs = {},
                                   std::optional<CostModel> cost = {});

// Plans the gradient op, with the saved tensors where `plan` left them.
// `out_grads` follows the order of the plan's outputs. One that is needed and
// not given lies as its output does, replicated where that is partial. The cost
// model defaults to the plan's.
absl::StatusOr<Plan> InferGrad(const Plan& plan, const Specs& out_grads = {},
                               std::optional<CostModel> cost = {});

// Every strategy, in a stable order, as a plan whose inputs arrive as it needs
// them. Of the inputs it reads only the shapes, the dtypes, the mesh and any
// blocks, which strategies may then keep.
absl::StatusOr<std::vector<Plan>> Strategies(
    absl::string_view op, const Specs& inputs, const Attrs& attrs = {},
    const StrategyFilter& filter = {},
    const std::optional<CostModel>& cost = {},
    const std::optional<Mesh>& mesh = {});

// The op name that a plan from Propagate has.
inline constexpr absl::string_view kGraphOp = "graph";
// The op name that a plan from Reshard has. Its operands are x and out.
inline constexpr absl::string_view kReshardOp = "reshard";

// The target may be on another mesh. `cost` is then the source mesh's.
absl::StatusOr<Plan> Reshard(TensorSpec source, TensorSpec target,
                             std::optional<CostModel> cost = {});

}  // namespace shardwise

#endif  // SHARDWISE_INFER_INFER_H_
