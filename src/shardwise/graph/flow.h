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
#include "shardwise/infer/program.h"

namespace shardwise {

struct FlowTensor {
  std::string name;
  int type = 0;  // An index into Flow::types.
  std::optional<Layout> annotation;
  std::optional<Layout> grad_annotation;
  // For a gradient that enters or leaves the plan: the tensor that it lies as.
  int like = kAbsent;
  bool wants_grad = false;
  // It stands for the gradient of this input until there is a backward pass,
  int grad_of = kAbsent;
  bool is_update = false;  // or it is that, or follows from one.
  // A copy that starts from its source's home, and not from any other version.
  bool is_regathered = false;
  // A gradient on its way to a weight of a wider dtype, in which it is reduced.
  bool keeps_terms = false;
  // An index into the pipeline's. In a graph, that of its annotation's mesh.
  int stage = 0;
  Across across;
  // It follows from sums over the micro-batches, and so is made only once.
  bool is_settled = false;

  // The rest is for the flow of one stage.
  struct Arrival {
    int from;  // A stage.
    bool is_once;
    bool is_backward;
  };
  int origin = kAbsent;            // Its number in the whole flow.
  std::optional<Arrival> arrival;  // For an input that another stage sends.
  bool is_only_sent = false;       // It is no output of the whole.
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
  int segment = kAbsent;  // See graph/segments.h.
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
    std::vector<bool> settled;  // The same for FlowTensor::is_settled.

    bool IsLive(int tensor) const { return live.empty() || live[tensor]; }
    bool IsSettled(int tensor) const {
      return !settled.empty() && settled[tensor];
    }
    // Those of the reshards inside it, for each micro-batch, with 0 for a local
    // one.
    absl::InlinedVector<double, 4> InnerPrices(const Strategy& strategy,
                                               const CostModel* cost,
                                               int microbatches) const;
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

  int StageOf(const FlowNode& node) const;
  // Whether it copies a tensor to another stage.
  bool Crosses(const FlowNode& node) const {
    return node.call == kAbsent &&
           tensors[node.inputs[0]].stage != tensors[node.outputs[0]].stage;
  }

  Mesh mesh;
  Pipeline pipeline;
  bool pins_stages = false;  // An annotation's mesh says where its tensor is.
  int stage = 0;             // That of new tensors.
  std::vector<TensorSpec> types;  // Replicated, and of one micro-batch.
  std::vector<Call> calls;
  std::vector<FlowTensor> tensors;
  std::vector<FlowNode> nodes;
  // Those that read gradients. They join `nodes` after the backward pass.
  std::vector<FlowNode> updates;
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
// The updates follow.
absl::Status AddBackward(Flow& flow, bool regather);

// Leaves out the nodes that no output depends on. With `stages`, it also leaves
// out the stages of the others that none does, as for a frozen weight.
void DropUnused(Flow& flow, bool stages);

absl::Status NoMesh(absl::string_view what);

// Readies it for a network: adds the backward pass if `options` ask for it, and
// drops what is unused.
absl::Status Complete(Flow& flow, const PropagateOptions& options);

// Gives kFloat32Terms to each node that has the flag, if `reduces` says that
// the plan may reduce its result. Returns whether there were any.
absl::StatusOr<bool> WidenSums(Flow& flow,
                               absl::FunctionRef<bool(size_t node)> reduces);

// Makes it the flow of one of `count` micro-batches, with nodes that add up
// their terms. It names an op that couples the samples of a batch.
absl::Status CutIntoMicrobatches(Flow& flow, int count);
// The largest count that divides the batch of each input, or 0 if none has one.
int64_t CommonBatch(const Flow& flow);

// As for a graph, from a copy of its flow.
absl::StatusOr<Plan> Propagate(Flow flow, const PropagateOptions& options);

}  // namespace shardwise

#endif  // SHARDWISE_GRAPH_FLOW_H_
