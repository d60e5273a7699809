#include "shardwise/graph/graph.h"

#include <fnmatch.h>

#include <tuple>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "shardwise/base/status.h"
#include "shardwise/graph/flow.h"
#include "shardwise/infer/infer.h"
#include "shardwise/layout/placements.h"

namespace shardwise {
namespace {

// FNV-1a, which unlike Abseil's hash is the same in every process. It is cut to
// what every reader of JSON holds.
int64_t SeedFrom(absl::string_view name) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const unsigned char byte : name) hash = (hash ^ byte) * 0x100000001B3;
  return static_cast<int64_t>(hash >> 11);
}

}  // namespace

absl::Status NoMesh(absl::string_view what) {
  return Invalid(what,
                 " needs a mesh, and the graph has none yet; give it one with "
                 "on(mesh), or with --mesh on the command line");
}

absl::StatusOr<DistAttr> Graph::Fit(const std::string& tensor,
                                    const Shape& shape,
                                    const DistAttr& attr) const {
  const std::string context = "the annotation of " + Quoted(tensor);
  if (!has_mesh_) return NoMesh(context);
  Pipeline pipeline = flow_->pipeline;
  if (attr.mesh() != mesh() &&
      !absl::c_linear_search(pipeline.stages, attr.mesh())) {
    if (pipeline.stages.empty()) pipeline.stages = {mesh()};
    pipeline.stages.push_back(attr.mesh());
    SW_RETURN_IF_ERROR(WithContext(CheckPipeline(pipeline), context));
  }
  SW_RETURN_IF_ERROR(WithContext(CheckOperand(attr.layout()), context));
  const absl::StatusOr<TensorSpec> spec = TensorSpec::Create(shape, attr);
  if (!spec.ok()) return WithContext(spec.status(), context);
  return spec->dist_attr();
}

Graph::OwnedFlow::OwnedFlow(Flow flow)
    : shared_ptr(std::make_shared<Flow>(std::move(flow))) {}

Graph::OwnedFlow::OwnedFlow(const OwnedFlow& other)
    : shared_ptr(other ? std::make_shared<Flow>(*other) : nullptr) {}

Graph::Graph(const std::optional<Mesh>& mesh, PropagateOptions options)
    : flow_(Flow(mesh.value_or(Mesh()))),
      has_mesh_(mesh.has_value()),
      options_(std::move(options)) {}

absl::StatusOr<std::vector<std::string>> Graph::Matching(
    const std::string& glob) const {
  const std::string pattern(absl::StripSuffix(glob, kGradSuffix));
  const std::string suffix = glob.substr(pattern.size());
  if (Has(pattern)) return std::vector{glob};
  std::vector<std::string> names;
  const auto add = [&](const std::string& name) {
    if (fnmatch(pattern.c_str(), name.c_str(), 0) == 0)
      names.push_back(name + suffix);
  };
  for (const Input& input : inputs_) add(input.name);
  if (!names.empty()) return names;
  for (const FlowTensor& tensor : flow_->tensors) {
    if (tensor.grad_of == kAbsent) add(tensor.name);
  }
  if (!names.empty()) return names;
  if (pattern.find_first_of("*?[") == std::string::npos)
    return Find(pattern).status();
  return Invalid("the pattern ", Quoted(glob), " matches no tensor",
                 inputs_.empty() ? ""
                                 : "; names are whole, such as " +
                                       Quoted(inputs_.back().name));
}

absl::StatusOr<Graph> Graph::On(const std::optional<Mesh>& mesh,
                                const std::vector<Pattern>& layouts,
                                PropagateOptions options) const {
  Graph graph(mesh, std::move(options));
  for (const Input& input : inputs_) SW_RETURN_IF_ERROR(graph.AddInput(input));
  for (const Node& node : nodes_)
    SW_RETURN_IF_ERROR(graph.AddNode(node).status());
  SW_RETURN_IF_ERROR(graph.AddOutputs(outputs_));
  std::vector<Pattern> all;
  all.reserve(annotations_.size() + layouts.size());
  for (const auto& [tensor, layout] : annotations_) {
    all.push_back({tensor, absl::StrJoin(layout.placements(), ","),
                   layout.mesh() == this->mesh() ? mesh : layout.mesh()});
  }
  for (const auto& [glob, placements, on] : layouts) {
    SW_ASSIGN_OR_RETURN(const std::vector<std::string> names, Matching(glob));
    for (const std::string& name : names) all.push_back({name, placements, on});
  }
  absl::flat_hash_map<absl::string_view, const Pattern*> last;
  for (const Pattern& one : all) last[one.glob] = &one;
  for (const Pattern& one : all) {
    const auto& [tensor, placements, on] = *last[one.glob];
    SW_RETURN_IF_ERROR(graph.Annotate(tensor, placements, on));
  }
  return graph;
}

const Mesh& Graph::mesh() const { return flow_->mesh; }

absl::Status Graph::CheckNewName(const std::string& name) const {
  if (name.empty()) return Invalid("a tensor's name cannot be empty");
  if (Has(name))
    return Invalid("two tensors are named ", Quoted(name), "; rename one");
  if (absl::EndsWith(name, kGradSuffix)) {
    return Invalid("the name ", Quoted(name),
                   " is kept for a gradient; choose another");
  }
  if (ids_.size() >= kMaxGraphTensors) {
    return TooLarge("the graph is past the limit of ", kMaxGraphTensors,
                    " tensors");
  }
  return absl::OkStatus();
}

absl::StatusOr<int> Graph::Find(absl::string_view tensor) const {
  if (const auto found = ids_.find(tensor); found != ids_.end())
    return found->second;
  std::vector<std::string> names;
  names.reserve(flow_->tensors.size());
  for (const FlowTensor& known : flow_->tensors) names.push_back(known.name);
  return UnknownName("tensor", tensor, names);
}

absl::Status Graph::AddInput(Input input) {
  SW_RETURN_IF_ERROR(CheckNewName(input.name));
  const std::string context = "input " + Quoted(input.name);
  SW_RETURN_IF_ERROR(
      WithContext(CheckShape(input.shape, input.dtype), context));
  if (input.grad && !IsFloat(input.dtype)) {
    return Invalid(context, " is ", Name(input.dtype),
                   ", which has no gradient");
  }
  if (!input.dims.empty() && input.dims.size() != input.shape.size()) {
    return Invalid(context, " has ", input.shape.size(), " dims, but ",
                   input.dims.size(), " names for them");
  }
  // Every float type holds the whole numbers up to 256.
  const int64_t most =
      IsFloat(input.dtype) ? 256 : IntegerRange(input.dtype).second;
  if (input.limit < 0 || input.limit - 1 > most) {
    return Invalid(context, " has the limit ", input.limit, ", but ",
                   Name(input.dtype), " takes numbers from 0 to ", most);
  }
  const int id =
      flow_->AddTensor(input.name, flow_->AddType(input.shape, input.dtype));
  flow_->tensors[id].wants_grad = input.grad;
  flow_->given.push_back({input.role, input.dims, input.limit});
  flow_->inputs.push_back(id);
  ids_[input.name] = id;
  inputs_.push_back(std::move(input));
  return absl::OkStatus();
}

absl::StatusOr<int> Graph::Operand(const std::string& tensor) {
  if (Has(tensor) || !absl::EndsWith(tensor, kGradSuffix)) return Find(tensor);
  SW_ASSIGN_OR_RETURN(const int of,
                      Find(absl::StripSuffix(tensor, kGradSuffix)));
  if (!flow_->tensors[of].wants_grad) {
    return Invalid(
        "an op cannot read ", Quoted(tensor),
        ", which is not the gradient of a weight or of an input with grad");
  }
  const int id = flow_->AddTensor(tensor, flow_->tensors[of].type);
  flow_->tensors[id].grad_of = of;
  flow_->tensors[id].is_update = true;
  return ids_[tensor] = id;
}

absl::StatusOr<TensorIds> Graph::Connect(const Node& node) {
  SW_RETURN_IF_ERROR(CheckNewName(node.name));
  TensorIds inputs(node.inputs.size(), kAbsent);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (node.inputs[i].empty()) continue;
    SW_ASSIGN_OR_RETURN(inputs[i], Operand(node.inputs[i]));
  }
  if (node.op == kReshardOp) {
    if (inputs.size() != 1 || inputs[0] == kAbsent || !node.attrs.empty()) {
      return Invalid("reshard takes one input and no attributes");
    }
    return TensorIds{flow_->AddCopy(inputs[0], node.name)};
  }
  SW_ASSIGN_OR_RETURN(int call, flow_->AddCall(node.op, inputs, node.attrs));
  // Two nodes with one seed would draw the same numbers.
  const OpCall& declared = flow_->calls[call].space->call();
  if (declared.declaration.draws &&
      FindAttr<int64_t>(declared.attrs, kSeed) == nullptr) {
    Attrs attrs = declared.attrs;
    SetAttr(attrs, kSeed, SeedFrom(node.name));
    SW_ASSIGN_OR_RETURN(call, flow_->AddCall(node.op, inputs, attrs));
  }
  const auto& [space, types, live, settled] = flow_->calls[call];
  for (size_t i = 1; i < types.size(); ++i) {
    if (types[i] == kAbsent) continue;
    SW_RETURN_IF_ERROR(CheckNewName(absl::StrCat(
        node.name, ".", OperandName(space->call().op->outputs, i))));
  }
  return flow_->AddNode(call, node.name, inputs).outputs;
}

absl::StatusOr<std::vector<std::string>> Graph::AddNode(Node node) {
  const absl::StatusOr<TensorIds> results = Connect(node);
  if (!results.ok())
    return WithContext(results.status(), "node " + Quoted(node.name));
  flow_->nodes.back().passes_grad = node.grad;
  const bool is_update = absl::c_any_of(
      flow_->nodes.back().inputs,
      [&](int id) { return id != kAbsent && flow_->tensors[id].is_update; });
  std::vector<std::string> names;
  for (int id : *results) {
    names.push_back(id == kAbsent ? "" : flow_->tensors[id].name);
    if (id == kAbsent) continue;
    ids_[names.back()] = id;
    flow_->tensors[id].is_update = is_update;
  }
  if (is_update) {
    flow_->updates.push_back(std::move(flow_->nodes.back()));
    flow_->nodes.pop_back();
  }
  nodes_.push_back(std::move(node));
  return names;
}

absl::StatusOr<std::vector<std::string>> Graph::AddNode(
    Node node, const std::vector<Node>& operands) {
  const size_t nodes = nodes_.size();
  const size_t updates = flow_->updates.size();
  const size_t tensors = flow_->tensors.size();
  absl::StatusOr<std::vector<std::string>> names = std::vector<std::string>();
  for (size_t i = 0; i < operands.size() && names.ok(); ++i)
    names = AddNode(operands[i]);
  if (names.ok()) names = AddNode(std::move(node));
  if (names.ok()) return names;
  for (; flow_->tensors.size() > tensors; flow_->tensors.pop_back())
    ids_.erase(flow_->tensors.back().name);
  nodes_.resize(nodes);
  flow_->updates.resize(updates);
  flow_->nodes.resize(nodes - updates);
  return names;
}

absl::Status Graph::AddNodes(std::vector<Node> nodes) {
  absl::flat_hash_map<std::string, size_t> by_name;
  for (size_t n = 0; n < nodes.size(); ++n)
    by_name.try_emplace(nodes[n].name, n);
  // The node that has yet to make `tensor`, as its own name or
  // "<name>.<result>".
  const auto maker = [&](absl::string_view tensor) -> std::optional<size_t> {
    if (tensor.empty() || Has(tensor)) return std::nullopt;
    auto found = by_name.find(tensor);
    if (found == by_name.end())
      found = by_name.find(tensor.substr(0, tensor.rfind('.')));
    return found == by_name.end() ? std::nullopt : std::optional(found->second);
  };
  enum State : uint8_t { kNew, kOpen, kDone };
  std::vector<State> states(nodes.size(), kNew);
  std::vector<std::pair<size_t, size_t>> path;  // A node, and its next input.
  for (size_t root = 0; root < nodes.size(); ++root) {
    if (states[root] == kNew) path.emplace_back(root, 0);
    while (!path.empty()) {
      const size_t n = path.back().first;
      const size_t next = path.back().second++;
      states[n] = kOpen;
      if (next == nodes[n].inputs.size()) {
        SW_RETURN_IF_ERROR(AddNode(std::move(nodes[n])).status());
        states[n] = kDone;
        path.pop_back();
      } else if (const auto needed = maker(nodes[n].inputs[next])) {
        if (states[*needed] == kOpen) {
          return Invalid(
              "the graph has a cycle: tensor ", Quoted(nodes[n].inputs[next]),
              " depends on itself, through node ", Quoted(nodes[n].name));
        }
        if (states[*needed] == kNew) path.emplace_back(*needed, 0);
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<TensorSpec> Graph::TypeOf(const std::string& tensor) const {
  SW_ASSIGN_OR_RETURN(const int id,
                      Find(absl::StripSuffix(tensor, kGradSuffix)));
  return flow_->TypeOf(id);
}

absl::Status Graph::Annotate(const std::string& tensor, const DistAttr& attr) {
  if (!has_mesh_) return NoMesh("the annotation of " + Quoted(tensor));
  SW_ASSIGN_OR_RETURN(const int id,
                      Find(absl::StripSuffix(tensor, kGradSuffix)));
  SW_ASSIGN_OR_RETURN(const DistAttr layout,
                      Fit(tensor, flow_->TypeOf(id).shape(), attr));
  FlowTensor& annotated = flow_->tensors[id];
  std::vector<Mesh>& stages = flow_->pipeline.stages;
  const Mesh before = stages.empty() ? mesh() : stages[annotated.stage];
  if ((annotated.annotation || annotated.grad_annotation) &&
      attr.mesh() != before) {
    const auto [one, another] = Contrast(before, attr.mesh());
    return Invalid("tensor ", Quoted(annotated.name),
                   " has annotations on mesh ", one, " and on mesh ", another,
                   "; keep one, or add a reshard node for the other");
  }
  std::optional<Layout>& slot = annotated.name == tensor
                                    ? annotated.annotation
                                    : annotated.grad_annotation;
  if (slot && *slot != layout.layout()) {
    return Invalid("tensor ", Quoted(tensor), " has clashing annotations, ",
                   PlacementsText(*slot, before), " and ",
                   PlacementsText(layout.layout(), before),
                   "; keep one, or add a reshard node for the other");
  }
  if (!slot) annotations_.push_back({tensor, layout});
  slot = layout.layout();
  if (attr.mesh() == before) return absl::OkStatus();
  if (stages.empty()) stages = {mesh()};
  if (!absl::c_linear_search(stages, attr.mesh()))
    stages.push_back(attr.mesh());
  annotated.stage =
      static_cast<int>(absl::c_find(stages, attr.mesh()) - stages.begin());
  return absl::OkStatus();
}

absl::Status Graph::Annotate(const std::string& tensor,
                             absl::string_view placements,
                             const std::optional<Mesh>& mesh) {
  if (!has_mesh_) return NoMesh("the annotation of " + Quoted(tensor));
  SW_ASSIGN_OR_RETURN(const TensorSpec type, TypeOf(tensor));
  const absl::StatusOr<DistAttr> layout = DistAttr::FromPlacements(
      mesh.value_or(this->mesh()), type.num_dims(), placements);
  if (!layout.ok())
    return WithContext(layout.status(), "the annotation of " + Quoted(tensor));
  return Annotate(tensor, *layout);
}

absl::Status Graph::AddOutputs(const std::vector<std::string>& tensors) {
  std::vector<int> outputs = flow_->outputs;
  for (const std::string& tensor : tensors) {
    if (absl::EndsWith(tensor, kGradSuffix)) {
      return Invalid("the gradient ", Quoted(tensor),
                     " cannot be named as an output; with backward=True it is "
                     "one by itself");
    }
    const absl::StatusOr<int> id = Find(tensor);
    if (!id.ok()) return WithContext(id.status(), "the graph's outputs");
    if (absl::c_linear_search(outputs, *id)) {
      return Invalid("tensor ", Quoted(tensor), " is an output twice");
    }
    outputs.push_back(*id);
  }
  flow_->outputs = std::move(outputs);
  outputs_.insert(outputs_.end(), tensors.begin(), tensors.end());
  return absl::OkStatus();
}

bool Graph::operator==(const Graph& other) const {
  return has_mesh_ == other.has_mesh_ && mesh() == other.mesh() &&
         options_ == other.options_ && inputs_ == other.inputs_ &&
         nodes_ == other.nodes_ && outputs_ == other.outputs_ &&
         absl::c_is_permutation(annotations_, other.annotations_);
}

}  // namespace shardwise
