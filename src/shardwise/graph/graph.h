// Many ops, with layouts for some of their tensors, planned as a whole.
#ifndef SHARDWISE_GRAPH_GRAPH_H_
#define SHARDWISE_GRAPH_GRAPH_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "shardwise/infer/plan.h"
#include "shardwise/infer/role.h"

namespace shardwise {

class Flow;

inline constexpr int kMaxGraphTensors = 1 << 20;
// Over all the nodes of a graph that is planned.
inline constexpr size_t kMaxGraphOperands = 1 << 22;

// Names, each with a text.
using NamedTexts = std::vector<std::pair<std::string, std::string>>;

struct PropagateOptions {
  // Plans the backward pass too. It takes "<output>.grad" as further inputs and
  // gives "<input>.grad" as further outputs, each lying as its tensor does.
  bool backward = false;
  // Refuses to communicate a tensor anywhere but to its own annotation.
  bool strict = false;
  // Reshards inputs and annotated tensors anew for the backward pass rather
  // than keeping the forward pass's copies, as fully sharded data parallelism
  // does with weights.
  bool regather = false;
  std::optional<CostModel> cost;
  // Mesh axes, by name or index, with "weights" or "activations": the tensors
  // whose split along that axis is undone only as a last resort.
  NamedTexts stationary;
  // Nodes with the ids of the strategies that they must take. Those of the
  // backward pass go by the names that Plan::strategies has.
  NamedTexts strategies;
  int microbatches = 1;  // They cut dim 0 of the inputs.

  bool operator==(const PropagateOptions&) const = default;
};

// What a backward pass computes again rather than keep.
struct Recomputation {
  bool where_it_pays = false;
  // Globs of modules. All of each that matches is run again, and nothing else.
  std::vector<std::string> modules;

  bool operator==(const Recomputation&) const = default;
};

// Tensors go by name. A call that fails leaves the graph as it was.
class Graph {
 public:
  struct Input {
    std::string name;
    Shape shape;
    DType dtype = DType::kFloat32;
    // The backward pass gives its gradient, as for a weight.
    bool grad = false;
    Role role = Role::kInput;
    // For explanations: a name for each dim, or none.
    std::vector<std::string> dims;
    // If it is not 0, verification draws whole numbers from 0 to below it.
    int64_t limit = 0;

    bool operator==(const Input&) const = default;
  };

  // Its first result takes `name`, and the others "<name>.<result>". The op
  // "reshard" hands its input on under the new name, which must be annotated.
  // One that reads "<input>.grad" runs after the backward pass.
  struct Node {
    std::string name;
    std::string op;
    std::vector<std::string> inputs;  // Empty for an absent one.
    Attrs attrs;
    bool grad = true;  // Gradients pass through it.

    bool operator==(const Node&) const = default;
  };

  struct Annotation {
    std::string tensor;
    DistAttr layout;

    bool operator==(const Annotation&) const = default;
  };

  // Placements for the tensors that a glob matches.
  struct Pattern {
    std::string glob;
    std::string placements;
    std::optional<Mesh> mesh;  // By default the graph's.
  };

  // Without a mesh, it takes no annotation and is not planned until On gives
  // it one.
  explicit Graph(const std::optional<Mesh>& mesh,
                 PropagateOptions options = {});

  // The same ops on `mesh`, with `layouts` on top of the annotations, of which
  // a later one wins. A glob is matched with
  // the inputs' names, and if it finds none, with those of the other tensors.
  absl::StatusOr<Graph> On(const std::optional<Mesh>& mesh,
                           const std::vector<Pattern>& layouts,
                           PropagateOptions options) const;

  absl::Status AddInput(Input input);
  // The names of its results, in the op's order, empty for an absent one.
  absl::StatusOr<std::vector<std::string>> AddNode(Node node);
  // The same after the nodes that make some of its operands: all, or none.
  absl::StatusOr<std::vector<std::string>> AddNode(
      Node node, const std::vector<Node>& operands);
  // The nodes may come in any order. Those before a faulty one stay.
  absl::Status AddNodes(std::vector<Node> nodes);
  // Fixes how a tensor lies, or its gradient as "<tensor>.grad". Another mesh
  // than the graph's is another stage of a pipeline.
  absl::Status Annotate(const std::string& tensor, const DistAttr& attr);
  absl::Status Annotate(const std::string& tensor, absl::string_view placements,
                        const std::optional<Mesh>& mesh = {});
  // `attr` as a tensor of that shape would have it, if it fits.
  absl::StatusOr<DistAttr> Fit(const std::string& tensor, const Shape& shape,
                               const DistAttr& attr) const;
  absl::Status AddOutputs(const std::vector<std::string>& tensors);

  // The shape and dtype of a tensor or of its gradient, replicated.
  absl::StatusOr<TensorSpec> TypeOf(const std::string& tensor) const;
  bool Has(absl::string_view tensor) const { return ids_.contains(tensor); }

  bool has_mesh() const { return has_mesh_; }
  // One device, if it has none.
  const Mesh& mesh() const;
  const std::vector<Input>& inputs() const { return inputs_; }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Annotation>& annotations() const { return annotations_; }
  const std::vector<std::string>& outputs() const { return outputs_; }
  // How to plan it, unless Propagate is told otherwise.
  const PropagateOptions& options() const { return options_; }
  // For the engine alone.
  const Flow& flow() const { return *flow_; }

  bool operator==(const Graph& other) const;

 private:
  // A Flow by value, behind a pointer that keeps its header private.
  struct OwnedFlow : std::shared_ptr<Flow> {
    explicit OwnedFlow(Flow flow);
    OwnedFlow(const OwnedFlow& other);
    OwnedFlow(OwnedFlow&&) = default;
    OwnedFlow& operator=(OwnedFlow other) {
      swap(other);
      return *this;
    }
  };

  absl::Status CheckNewName(const std::string& name) const;
  absl::StatusOr<int> Find(absl::string_view tensor) const;
  absl::StatusOr<int> Operand(const std::string& tensor);
  absl::StatusOr<TensorIds> Connect(const Node& node);

  absl::StatusOr<std::vector<std::string>> Matching(
      const std::string& glob) const;

  OwnedFlow flow_;
  bool has_mesh_;
  PropagateOptions options_;
  absl::flat_hash_map<std::string, int> ids_;
  std::vector<Input> inputs_;
  std::vector<Node> nodes_;
  std::vector<Annotation> annotations_;
  std::vector<std::string> outputs_;
};

// Chooses a strategy for every op and a layout for every tensor without one,
// for the least communication in all. docs/graphs.md has the method.
absl::StatusOr<Plan> Propagate(const Graph& graph);
absl::StatusOr<Plan> Propagate(const Graph& graph,
                               const PropagateOptions& options);

}  // namespace shardwise

#endif  // SHARDWISE_GRAPH_GRAPH_H_
