// A graph as the planner sees it: numbered tensors, and nodes in an order in
// which they can run.
#ifndef SHARDWISE_GRAPH_FLOW_H_
#define SHARDWISE_GRAPH_FLOW_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "shardwise/graph/graph.h"
#include "shardwise/infer/strategy.h"

namespace shardwise {

struct FlowTensor {
  std::string name;
  int type = 0;  // An index into Flow::types.
  std::optional<Layout> annotation;
  std::optional<Layout> grad_annotation;
  // For a gradient that enters or leaves the plan: the tensor that it lies as.
  int like = kAbsent;
  bool wants_grad = false;
  // A copy that starts from its source's home, and not from any other version.
  bool is_regathered = false;
  // A gradient on its way to a weight of a wider dtype, in which it is reduced.
  bool keeps_terms = false;
};

struct FlowNode {
  // An index into Flow::calls. Without one, the node hands its input on to an
  // output with a layout of its own.
  int call = kAbsent;
  std::string name;
  TensorIds inputs;  // In the op's order, with kAbsent for a missing one.
  TensorIds outputs;
  bool passes_grad = true;
  bool is_backward = false;
};

// Repeated layers share their types and calls, so most of the work on a model
// is done once.
class Flow {
 public:
  explicit Flow(Mesh on) : mesh(std::move(on)) {}

  const TensorSpec& TypeOf(int tensor) const {
    return types[tensors[tensor].type];
  }
  int AddType(const Shape& shape, DType dtype);
  int AddTensor(std::string name, int type);
  // The call of `op` on tensors of the types of `inputs`.
  absl::StatusOr<int> AddCall(absl::string_view op, const TensorIds& inputs,
                              const Attrs& attrs);
  // Its first result takes `name`, and the others "<name>.<result>".
  const FlowNode& AddNode(int call, std::string name, TensorIds inputs);
  int AddCopy(int source, std::string name);
  // Or more.
  double BytesOfAll() const;

  struct Call {
    std::shared_ptr<const StrategySpace> space;
    TensorIds output_types;
    // As LiveTensors gives it, if some results have no use. Otherwise empty.
    std::vector<bool> live;

    bool IsLive(int tensor) const { return live.empty() || live[tensor]; }
    // Those of the reshards inside it, with 0 for a local one.
    absl::InlinedVector<double, 4> InnerPrices(const Strategy& strategy,
                                               const CostModel* cost) const;
  };

  // What a graph says of one of its own inputs.
  struct Given {
    Role role;
    std::vector<std::string> dims;
    int64_t limit;
  };

  // Whether some stage that runs reads input `i` of `node`.
  bool Reads(const FlowNode& node, size_t i) const {
    return node.inputs[i] != kAbsent &&
           (node.call == kAbsent ||
            calls[node.call].IsLive(
                calls[node.call].space->declaration().inputs[i]));
  }

  Mesh mesh;
  std::vector<TensorSpec> types;  // Replicated.
  std::vector<Call> calls;
  std::vector<FlowTensor> tensors;
  std::vector<FlowNode> nodes;
  std::vector<int> inputs;
  std::vector<Given> given;  // Beside the first of `inputs`.
  std::vector<int> outputs;

 private:
  absl::flat_hash_map<TensorSpec, int> type_ids_;
  absl::flat_hash_map<std::string, int> call_ids_;
};

// The name that the gradient of `tensor` has.
inline constexpr absl::string_view kGradSuffix = ".grad";

// Appends the backward pass. The outputs' gradients become inputs, and those of
// the inputs that want one become outputs. With `regather` the backward pass
// shares no reshard of an input or an annotated tensor with the forward pass.
absl::Status AddBackward(Flow& flow, bool regather);

// Leaves out the nodes that no output depends on. With `stages`, it also leaves
// out the stages of the others that none does, as for a frozen weight.
void DropUnused(Flow& flow, bool stages);

absl::Status NoMesh(absl::string_view what);

// `attr` as the tensor `name` of `type` would have it, if it fits.
absl::StatusOr<DistAttr> FitAnnotation(const std::string& name,
                                       const TensorSpec& type,
                                       const DistAttr& attr);

// Readies it for a network: adds the backward pass if `options` ask for it, and
// drops what is unused.
absl::Status Complete(Flow& flow, const PropagateOptions& options);

// Gives kFloat32Terms to each node that has the flag, if `reduces` says that
// the plan may reduce its result. Returns whether there were any.
absl::StatusOr<bool> WidenSums(Flow& flow,
                               absl::FunctionRef<bool(size_t node)> reduces);

// As for a graph, from a copy of its flow.
absl::StatusOr<Plan> Propagate(Flow flow, const PropagateOptions& options);

}  // namespace shardwise

#endif  // SHARDWISE_GRAPH_FLOW_H_
