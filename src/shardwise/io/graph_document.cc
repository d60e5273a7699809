#include "shardwise/io/graph_document.h"

#include "shardwise/infer/infer.h"
#include "shardwise/infer/program.h"
#include "shardwise/io/messages.h"

namespace shardwise {
namespace {

// The fields of a tensor that say how it lies, if `message` has any.
template <typename Message>
std::optional<proto::Tensor> LayoutPart(const Message& message) {
  proto::Tensor tensor;
  if (message.has_dims_mapping())
    *tensor.mutable_dims_mapping() = message.dims_mapping();
  if (message.has_partial()) *tensor.mutable_partial() = message.partial();
  if (message.has_reduce()) tensor.set_reduce(message.reduce());
  if (message.has_placements())
    *tensor.mutable_placements() = message.placements();
  if (message.has_mesh()) *tensor.mutable_mesh() = message.mesh();
  if (tensor.ByteSizeLong() == 0) return std::nullopt;
  return tensor;
}

absl::Status Annotate(Graph& graph, const std::string& name,
                      const proto::Tensor& layout) {
  if (!graph.has_mesh()) {
    return Invalid("the key 'mesh' is missing, which the layout of ",
                   Quoted(name), " needs");
  }
  SW_ASSIGN_OR_RETURN(const TensorSpec type, graph.TypeOf(name));
  SW_ASSIGN_OR_RETURN(const TensorSpec spec,
                      At("the annotation of " + Quoted(name),
                         Read(layout, graph.mesh(), &type)));
  return graph.Annotate(name, spec.dist_attr());
}

absl::Status AddInput(Graph& graph, const proto::Graph::Input& message) {
  proto::Tensor tensor;
  if (message.has_shape()) *tensor.mutable_shape() = message.shape();
  if (message.has_dtype()) tensor.set_dtype(message.dtype());
  SW_ASSIGN_OR_RETURN(
      const TensorSpec type,
      At("input " + Quoted(message.name()), Read(tensor, graph.mesh())));
  Role role = message.grad() ? Role::kWeight : Role::kInput;
  if (message.has_role()) {
    SW_ASSIGN_OR_RETURN(
        role, At("input " + Quoted(message.name()), ParseRole(message.role())));
  }
  SW_RETURN_IF_ERROR(graph.AddInput(
      {message.name(), type.shape(), type.dtype(), message.grad(), role,
       ToVector(message.dims()), message.limit()}));
  const std::optional<proto::Tensor> layout = LayoutPart(message);
  return layout ? Annotate(graph, message.name(), *layout) : absl::OkStatus();
}

absl::StatusOr<Graph::Node> ReadNode(const proto::Graph::Node& message) {
  Graph::Node node{message.name(),
                   message.op(),
                   {},
                   Read(message.attrs()),
                   !message.has_grad() || message.grad()};
  for (const auto& input : message.inputs().listed().list())
    node.inputs.push_back(input.name());
  for (const auto& entry : message.inputs().named().list()) {
    size_t index = 0;
    if (node.op != kReshardOp || entry.key() != "x") {
      SW_ASSIGN_OR_RETURN(const OpDef* op, FindOp(node.op));
      SW_ASSIGN_OR_RETURN(index,
                          OperandIndex(op->inputs, entry.key(), "input"));
    }
    node.inputs.resize(std::max(node.inputs.size(), index + 1));
    node.inputs[index] = entry.value().name();
  }
  return node;
}

absl::StatusOr<Graph> ReadGraph(const proto::Document& document) {
  const proto::Graph& message = document.graph();
  std::optional<Mesh> mesh;
  if (message.has_mesh()) {
    SW_ASSIGN_OR_RETURN(mesh, At("mesh", Read(message.mesh())));
  } else if (message.has_cost()) {
    return Invalid("the key 'mesh' is missing, which a cost model needs");
  }
  PropagateOptions options{message.backward(), message.strict(),
                           message.regather()};
  SW_ASSIGN_OR_RETURN(options.cost, ReadCost(message, mesh.value_or(Mesh())));
  for (const auto& entry : message.stationary())
    options.stationary.emplace_back(entry.key(), entry.value());
  for (const auto& entry : message.strategies())
    options.strategies.emplace_back(entry.key(), entry.value());
  if (message.has_microbatches()) options.microbatches = message.microbatches();
  SW_RETURN_IF_ERROR(CheckPipeline({.microbatches = options.microbatches}));
  Graph graph(mesh, options);
  for (const auto& input : message.inputs())
    SW_RETURN_IF_ERROR(AddInput(graph, input));
  std::vector<Graph::Node> nodes;
  for (const auto& node : message.nodes()) {
    SW_ASSIGN_OR_RETURN(nodes.emplace_back(),
                        At("node " + Quoted(node.name()), ReadNode(node)));
  }
  SW_RETURN_IF_ERROR(graph.AddNodes(std::move(nodes)));
  for (const auto& annotation : message.annotations()) {
    const std::optional<proto::Tensor> layout = LayoutPart(annotation);
    if (!layout) {
      return Invalid("the annotation of ", Quoted(annotation.tensor()),
                     " has no layout; give placements or a dims_mapping");
    }
    SW_RETURN_IF_ERROR(Annotate(graph, annotation.tensor(), *layout));
  }
  SW_RETURN_IF_ERROR(
      graph.AddOutputs(ToVector(message.outputs().one_or_list())));
  return graph;
}

void WriteEntries(const NamedTexts& texts,
                  Repeated<proto::Graph::Entry>* message) {
  for (const auto& [key, value] : texts) {
    proto::Graph::Entry* entry = message->Add();
    entry->set_key(key);
    entry->set_value(value);
  }
}

}  // namespace

Document ToDocument(const Graph& graph) {
  proto::Document document;
  proto::Graph& message = *document.mutable_graph();
  if (graph.has_mesh())
    Write(graph.mesh(), message.mutable_mesh()->mutable_mesh());
  for (const Graph::Input& input : graph.inputs()) {
    proto::Graph::Input& written = *message.add_inputs();
    written.set_name(input.name);
    Fill(input.shape, written.mutable_shape()->mutable_list());
    written.set_dtype(std::string(Name(input.dtype)));
    written.set_grad(input.grad);
    written.set_role(Name(input.role));
    Fill(input.dims, written.mutable_dims());
    if (input.limit > 0) written.set_limit(input.limit);
  }
  for (const Graph::Node& node : graph.nodes()) {
    proto::Graph::Node& written = *message.add_nodes();
    written.set_name(node.name);
    written.set_op(node.op);
    if (!node.grad) written.set_grad(false);
    for (const std::string& input : node.inputs) {
      proto::Graph::TensorRef& ref =
          *written.mutable_inputs()->mutable_listed()->add_list();
      if (!input.empty()) ref.set_name(input);
    }
    Write(node.attrs, written.mutable_attrs());
  }
  for (const Graph::Annotation& annotation : graph.annotations()) {
    proto::Graph::Annotation& written = *message.add_annotations();
    written.set_tensor(annotation.tensor);
    WriteLayout(annotation.layout, &written);
    if (annotation.layout.mesh() != graph.mesh())
      Write(annotation.layout.mesh(), written.mutable_mesh()->mutable_mesh());
  }
  Fill(graph.outputs(), message.mutable_outputs()->mutable_one_or_list());
  const auto& [backward, strict, regather, cost, stationary, strategies,
               microbatches] = graph.options();
  WriteEntries(stationary, message.mutable_stationary());
  WriteEntries(strategies, message.mutable_strategies());
  message.set_backward(backward);
  message.set_strict(strict);
  message.set_regather(regather);
  if (microbatches != 1) message.set_microbatches(microbatches);
  if (cost) Write(*cost, message.mutable_cost());
  return Document(std::move(document));
}

template <>
absl::StatusOr<Graph> FromDocument(const Document& document) {
  return ReadAs(document, "graph", ReadGraph);
}

}  // namespace shardwise
