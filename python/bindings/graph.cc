// Graph, and propagate.
#include "python/bindings/graph.h"

#include "absl/hash/hash.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "python/bindings/arrays.h"
#include "python/bindings/convert.h"
#include "python/bindings/stored.h"
#include "shardwise/graph/flow.h"
#include "shardwise/graph/graph.h"
#include "shardwise/infer/infer.h"

namespace shardwise::python {
namespace {

using py::literals::operator""_a;  // NOLINT(misc-unused-using-decls)

struct GraphTensor {
  std::string name;
  TensorSpec type;

  bool operator==(const GraphTensor&) const = default;
};

GraphTensor TensorNamed(const Graph& graph, const std::string& name) {
  return {name, Unwrap(graph.TypeOf(name))};
}

// A tensor or its name. The results of a call stand for the first of them.
std::string ToName(const Graph& graph, py::handle value) {
  if (py::isinstance<py::str>(value)) return ToText(value, "a tensor");
  if (py::isinstance<py::tuple>(value) && py::hasattr(value, "names")) {
    return ToName(graph, value[py::int_(0)]);
  }
  const auto& tensor =
      ToInstance<GraphTensor>(value, "a tensor", "a GraphTensor or its name");
  if (graph.Has(tensor.name) && tensor != TensorNamed(graph, tensor.name)) {
    Raise(Invalid("tensor ", Quoted(tensor.name), " belongs to another graph"));
  }
  return tensor.name;
}

std::string ToPlacements(py::handle layout, const std::string& context) {
  if (py::isinstance<py::str>(layout)) return ToText(layout, context);
  if (py::isinstance<TensorSpec>(layout) || py::isinstance<DistAttr>(layout))
    return ToPlacements(layout.attr("placements"), context);
  if (!IsSequence(layout))
    RaiseWrongType(context, "placements, a DistAttr or a TensorSpec", layout);
  std::vector<std::string> parts;
  for (py::handle item : ToItems(layout, context))
    parts.push_back(ToText(item, "each placement"));
  return absl::StrJoin(parts, ",");
}

// A layout's placements, and its mesh if it names one.
Graph::Pattern ToPattern(std::string glob, py::handle layout,
                         const std::string& context) {
  if (py::isinstance<py::tuple>(layout) && py::len(layout) == 2 &&
      py::isinstance<Mesh>(layout[py::int_(0)])) {
    return {std::move(glob), ToPlacements(layout[py::int_(1)], context),
            layout[py::int_(0)].cast<Mesh>()};
  }
  const bool has_mesh =
      py::isinstance<TensorSpec>(layout) || py::isinstance<DistAttr>(layout);
  return {std::move(glob), ToPlacements(layout, context),
          has_mesh ? ToMesh(layout.attr("mesh")) : std::nullopt};
}

DistAttr ToLayout(const Graph& graph, py::handle layout, const TensorSpec& type,
                  const std::string& tensor) {
  const std::string context = "the annotation of " + Quoted(tensor);
  if (!graph.has_mesh()) Raise(NoMesh(context));
  DistAttr attr;
  if (py::isinstance<TensorSpec>(layout)) {
    attr = layout.cast<const TensorSpec&>().dist_attr();
  } else if (py::isinstance<DistAttr>(layout)) {
    attr = layout.cast<DistAttr>();
  } else {
    const auto [name, placements, mesh] = ToPattern(tensor, layout, context);
    const absl::StatusOr<DistAttr> parsed = DistAttr::FromPlacements(
        mesh.value_or(type.mesh()), type.num_dims(), placements);
    Check(WithContext(parsed.status(), context));
    attr = *parsed;
  }
  return Unwrap(graph.Fit(tensor, type.shape(), attr));
}

GraphTensor Annotate(Graph& graph, py::handle value, py::handle layout) {
  GraphTensor tensor = TensorNamed(graph, ToName(graph, value));
  Check(graph.Annotate(tensor.name,
                       ToLayout(graph, layout, tensor.type, tensor.name)));
  return tensor;
}

template <Role kRole>
GraphTensor AddInput(Graph& graph, py::handle name, py::handle shape,
                     py::handle layout, py::handle dtype, bool grad,
                     py::handle dims, py::handle limit) {
  const std::string text = ToText(name, "name");
  TensorSpec type;
  if (py::isinstance<TensorSpec>(shape)) {
    if (!layout.is_none() || !dtype.is_none()) {
      Raise(Invalid("input ", Quoted(text),
                    ": a TensorSpec has its own layout and dtype"));
    }
    type = shape.cast<TensorSpec>();
    layout = shape;
  } else {
    const std::vector<int64_t> sizes = ToInts(shape, "shape");
    type = TensorSpec({sizes.begin(), sizes.end()},
                      dtype.is_none() ? DType::kFloat32 : ToDType(dtype), {});
    Check(WithContext(CheckShape(type.shape(), type.dtype()),
                      "input " + Quoted(text)));
  }
  type =
      Unwrap(TensorSpec::Replicated(type.shape(), graph.mesh(), type.dtype()));
  const DistAttr attr =
      layout.is_none() ? DistAttr() : ToLayout(graph, layout, type, text);
  Graph::Input input{text, type.shape(), type.dtype(), grad, kRole};
  for (py::handle dim : dims.is_none() ? py::tuple() : ToItems(dims, "dims"))
    input.dims.push_back(ToText(dim, "each entry of dims"));
  if (!limit.is_none()) input.limit = ToInt(limit, "limit");
  Check(graph.AddInput(std::move(input)));
  if (!layout.is_none()) Check(graph.Annotate(text, attr));
  return {text, type};
}

std::string NodeName(const Graph& graph, py::handle name,
                     absl::string_view op) {
  if (!name.is_none()) return ToText(name, "name");
  std::string fresh;
  for (size_t n = graph.nodes().size(); fresh.empty() || graph.Has(fresh);
       ++n) {
    fresh = absl::StrCat(op, "_", n);
  }
  return fresh;
}

py::object AddCall(Graph& graph, py::handle op_name, py::handle inputs,
                   py::handle attrs, py::handle name, bool grad) {
  const OpDef& op = *Unwrap(FindOp(ToText(op_name, "op")));
  Graph::Node node{NodeName(graph, name, op.name),
                   op.name,
                   {},
                   ToAttrs(attrs, op.name),
                   grad};
  // The results of one call stand for the first, unless the op takes any
  // number.
  const bool lone = py::hasattr(inputs, "names") && !IsVariadic(op.inputs);
  const py::tuple given = lone
                              ? py::tuple(py::make_tuple(inputs))
                              : ToOperands(inputs, op.name, op.inputs, "input");
  Specs tensors;
  for (py::handle input : given) {
    const bool is_tensor = !input.is_none() && !IsScalar(input);
    node.inputs.push_back(is_tensor ? ToName(graph, input) : "");
    tensors.emplace_back();
    if (graph.Has(node.inputs.back()))
      tensors.back() = Unwrap(graph.TypeOf(node.inputs.back()));
  }
  if (std::any_of(given.begin(), given.end(), IsScalar))
    tensors = WithScalars(op.name, tensors, given, node.attrs, graph.mesh());
  std::vector<Graph::Node> scalars;
  for (size_t i = 0; i < given.size() && !op.inputs.empty(); ++i) {
    if (!IsScalar(given[i])) continue;
    node.inputs[i] = absl::StrCat(node.name, ".", OperandName(op.inputs, i));
    const py::dict fill("shape"_a = py::list(), "fill_value"_a = given[i],
                        "dtype"_a = std::string(
                            Name(tensors[i].value_or(TensorSpec()).dtype())));
    scalars.push_back({node.inputs[i], "full", {}, ToAttrs(fill, op.name)});
  }
  py::list results;
  std::vector<std::string> names;
  for (const std::string& result :
       Unwrap(graph.AddNode(std::move(node), scalars))) {
    results.append(result.empty() ? py::none()
                                  : py::cast(TensorNamed(graph, result)));
    names.push_back(OperandName(op.outputs, names.size()));
  }
  if (op.outputs.size() == 1 && op.outputs[0].back() != '*') return results[0];
  return Named(names, results);
}

GraphTensor AddConstant(Graph& graph, py::handle name, py::handle value,
                        py::handle layout, py::handle dtype) {
  const std::string text = ToText(name, "name");
  const Array array = ToArray(value, "constant " + Quoted(text));
  if (array.size() > kMaxConstantValues) {
    Raise(Invalid("constant ", Quoted(text), " has ", array.size(),
                  " values, past the limit of ", kMaxConstantValues,
                  "; make it a buffer"));
  }
  const TensorSpec type = Unwrap(
      TensorSpec::Replicated(array.shape(), graph.mesh(),
                             dtype.is_none() ? array.dtype() : ToDType(dtype)));
  const DistAttr attr =
      layout.is_none() ? DistAttr() : ToLayout(graph, layout, type, text);
  AttrValue values = array.ToDoubles();
  if (array.dtype() == DType::kInt64) {
    const auto* first = reinterpret_cast<const int64_t*>(array.data());
    values = std::vector(first, first + array.size());
  }
  Check(graph
            .AddNode({text,
                      "assign_value",
                      {},
                      {{"shape", std::vector(array.shape().begin(),
                                             array.shape().end())},
                       {"dtype", std::string(Name(type.dtype()))},
                       {"values", std::move(values)}}})
            .status());
  if (!layout.is_none()) Check(graph.Annotate(text, attr));
  return {text, type};
}

GraphTensor AddReshard(Graph& graph, py::handle value, py::handle layout,
                       py::handle name) {
  const GraphTensor source = TensorNamed(graph, ToName(graph, value));
  const std::string copy = NodeName(graph, name, kReshardOp);
  const DistAttr attr = ToLayout(graph, layout, source.type, copy);
  Check(graph.AddNode({copy, std::string(kReshardOp), {source.name}}).status());
  Check(graph.Annotate(copy, attr));
  return {copy, source.type};
}

// Each as `read` gives it. A key may be an axis's index.
template <typename Read>
auto ToEntries(py::handle mapping, const std::string& what, Read read) {
  if (!IsMapping(mapping)) RaiseWrongType(what, "a mapping", mapping);
  std::vector<decltype(read(what, mapping, what))> texts;
  for (py::handle key : mapping.attr("keys")()) {
    const std::string name = py::isinstance<py::int_>(key)
                                 ? absl::StrCat(ToInt(key, what))
                                 : ToText(key, "each key of " + what);
    texts.push_back(
        read(name, mapping[key], absl::StrCat(what, "[", Quoted(name), "]")));
  }
  return texts;
}

std::pair<std::string, std::string> ToNamedText(std::string name,
                                                py::handle text,
                                                const std::string& context) {
  return {std::move(name), ToText(text, context)};
}

// Those of the arguments that are not None, and otherwise `own`.
PropagateOptions Overridden(PropagateOptions own,
                            const std::optional<Mesh>& mesh,
                            std::optional<bool> backward,
                            std::optional<bool> strict,
                            std::optional<bool> regather, py::handle cost,
                            py::handle stationary, py::handle strategies,
                            py::handle microbatches) {
  own.backward = backward.value_or(own.backward);
  own.strict = strict.value_or(own.strict);
  own.regather = regather.value_or(own.regather);
  if (!cost.is_none()) {
    if (!mesh) Raise(NoMesh("a cost model"));
    own.cost = ToCostModel(cost, &*mesh);
  }
  if (!stationary.is_none())
    own.stationary = ToEntries(stationary, "stationary", ToNamedText);
  if (!strategies.is_none())
    own.strategies = ToEntries(strategies, "strategies", ToNamedText);
  own.microbatches =
      ToCount(microbatches, "microbatches").value_or(own.microbatches);
  Check(CheckPipeline({.microbatches = own.microbatches}));
  return own;
}

std::optional<Mesh> MeshOf(const Graph& graph) {
  return graph.has_mesh() ? std::optional(graph.mesh()) : std::nullopt;
}

Graph MakeGraph(py::handle mesh, bool backward, bool strict, bool regather,
                py::handle cost, py::handle stationary, py::handle strategies,
                py::handle microbatches) {
  return Graph(ToMesh(mesh),
               Overridden({}, ToMesh(mesh), backward, strict, regather, cost,
                          stationary, strategies, microbatches));
}

Graph GraphOn(const Graph& graph, py::handle on, py::handle layouts,
              std::optional<bool> backward, std::optional<bool> strict,
              std::optional<bool> regather, py::handle cost,
              py::handle stationary, py::handle strategies,
              py::handle microbatches) {
  const std::optional<Mesh> mesh = on.is_none() ? MeshOf(graph) : ToMesh(on);
  return Unwrap(
      graph.On(mesh,
               layouts.is_none() ? std::vector<Graph::Pattern>()
                                 : ToEntries(layouts, "layouts", ToPattern),
               Overridden(graph.options(), mesh, backward, strict, regather,
                          cost, stationary, strategies, microbatches)));
}

Plan PlanGraph(py::handle value, std::optional<bool> backward,
               std::optional<bool> strict, std::optional<bool> regather,
               py::handle cost, py::handle stationary, py::handle strategies,
               py::handle microbatches) {
  const Graph& graph = ToInstance<Graph>(value, "graph", "a Graph");
  if (!graph.has_mesh()) Raise(NoMesh("planning"));
  const PropagateOptions options =
      Overridden(graph.options(), graph.mesh(), backward, strict, regather,
                 cost, stationary, strategies, microbatches);
  // A copy, since another thread could add to the graph once the GIL is gone.
  Flow flow = graph.flow();
  return Unwrap(LongCall([&] { return Propagate(std::move(flow), options); }));
}

void BindTensor(py::module_& module) {
  auto tensor = PublicClass<GraphTensor>(
      module, "GraphTensor",
      "A tensor of a Graph. Its name serves just as well.");
  DefineEquality(tensor);
  DefinePickle(tensor, &GraphTensor::name, &GraphTensor::type);
  tensor.def_readonly("name", &GraphTensor::name)
      .def_property_readonly(
          "shape",
          [](const GraphTensor& self) { return TupleOf(self.type.shape()); })
      .def_property_readonly(
          "grad",
          [](const GraphTensor& self) {
            return GraphTensor{absl::StrCat(self.name, ".grad"), self.type};
          },
          "Its gradient, to annotate, or for ops to read if it is a weight's.")
      .def_property_readonly("dtype",
                             [](const GraphTensor& self) {
                               return std::string(Name(self.type.dtype()));
                             })
      .def("__hash__",
           [](const GraphTensor& self) { return absl::HashOf(self.name); })
      .def("__repr__", [](const GraphTensor& self) {
        return absl::StrCat("<GraphTensor ", Printable(self.name), " ",
                            Name(self.type.dtype()),
                            ShapeText(self.type.shape()), ">");
      });
}

}  // namespace

void BindGraph(py::module_& module) {
  BindTensor(module);
  const py::none none;
  auto graph = PublicClass<Graph>(module, "Graph",
                                  R"(Many ops, with layouts for some tensors.

A layout is placements such as "S(0),R", a DistAttr, a TensorSpec, or a mesh with
placements. Another mesh than the graph's is another stage of a pipeline. propagate()
chooses the rest, under the options given here unless it is told otherwise.)");
  DefineEquality(graph);
  DefineStoredPickle(graph);
  graph
      .def(py::init(&MakeGraph), "mesh"_a = none, py::kw_only(),
           "backward"_a = false, "strict"_a = false, "regather"_a = false,
           "cost"_a = none, "stationary"_a = none, "strategies"_a = none,
           "microbatches"_a = none)
      .def_property_readonly("mesh",
                             [](const Graph& self) { return MeshOf(self); })
      .def("on", &GraphOn, "mesh"_a = none, "layouts"_a = none, py::kw_only(),
           "backward"_a = none, "strict"_a = none, "regather"_a = none,
           "cost"_a = none, "stationary"_a = none, "strategies"_a = none,
           "microbatches"_a = none,
           R"(A copy on that mesh, with further annotations and other options.

layouts maps glob patterns to placements. A pattern is matched with the inputs'
names, and if it finds none, with those of the other tensors. A later one wins.)")
      .def("input", &AddInput<Role::kInput>, "name"_a, "shape"_a,
           "layout"_a = none, py::kw_only(), "dtype"_a = none, "grad"_a = false,
           "dims"_a = none, "limit"_a = none,
           R"(Adds an input, from a shape or a TensorSpec.

With grad, the backward pass gives its gradient. dims names its dims for
explanations. With a limit, verify draws whole numbers from 0 to below it.)")
      .def("weight", &AddInput<Role::kWeight>, "name"_a, "shape"_a,
           "layout"_a = none, py::kw_only(), "dtype"_a = none, "grad"_a = true,
           "dims"_a = none, "limit"_a = none,
           "Adds a parameter. Without grad it is frozen.")
      .def("buffer", &AddInput<Role::kBuffer>, "name"_a, "shape"_a,
           "layout"_a = none, py::kw_only(), "dtype"_a = none, "grad"_a = false,
           "dims"_a = none, "limit"_a = none,
           "Adds an input that the model keeps, but that is no parameter.")
      .def("constant", &AddConstant, "name"_a, "value"_a, "layout"_a = none,
           py::kw_only(), "dtype"_a = none,
           "Adds a tensor whose values the graph holds.")
      .def(
          "call", &AddCall, "op"_a, "inputs"_a, "attrs"_a = none, py::kw_only(),
          "name"_a = none, "grad"_a = true,
          R"(Adds an op, and returns its result, or its Operands if it has several.

An input may be a number. The first result takes the name, and the others "<name>.<result>".
Without grad, no gradient passes through it.)")
      .def(
          "annotate", &Annotate, "tensor"_a, "layout"_a,
          R"(Fixes how a tensor lies, or its gradient as "<name>.grad". Returns the tensor.)")
      .def("reshard", &AddReshard, "tensor"_a, "layout"_a, py::kw_only(),
           "name"_a = none,
           "Adds the same values in another layout, as a new tensor.")
      .def(
          "output",
          [](Graph& self, const py::args& tensors) {
            std::vector<std::string> names;
            for (py::handle value : tensors) {
              // An op with any number of results has no first one to stand for
              // it.
              const bool all =
                  py::hasattr(value, "names") && py::len(value) > 1 &&
                  absl::EndsWith(py::str(value.attr("names")[py::int_(0)])
                                     .cast<std::string>(),
                                 "0");
              for (py::handle tensor : all ? ToItems(value, "results")
                                           : py::tuple(py::make_tuple(value))) {
                names.push_back(ToName(self, tensor));
              }
            }
            Check(self.AddOutputs(names));
          },
          "Makes the tensors outputs of the plan.")
      .def(
          "__getitem__",
          [](const Graph& self, py::handle name) {
            return TensorNamed(self, ToName(self, name));
          },
          "name"_a)
      .def(
          "__contains__",
          [](const Graph& self, py::handle name) {
            return self.Has(ToName(self, name));
          },
          "name"_a)
      .def("__repr__", [](const Graph& self) {
        return absl::StrCat(
            "<Graph ",
            self.has_mesh() ? "on mesh " + self.mesh().ToString()
                            : "without a mesh",
            ": ", self.inputs().size(), " inputs, ", self.nodes().size(),
            " ops, ", self.annotations().size(), " annotations>");
      });
  module.def("propagate", &PlanGraph, "graph"_a, py::kw_only(),
             "backward"_a = none, "strict"_a = none, "regather"_a = none,
             "cost"_a = none, "stationary"_a = none, "strategies"_a = none,
             "microbatches"_a = none,
             R"(Plans a whole graph for the least communication.

With backward, the plan also takes "<output>.grad" and gives "<input>.grad" for
each input that wants one, lying as that input does. strict refuses to communicate
a tensor anywhere but to its own annotation. regather reshards inputs anew for the
backward pass, as fully sharded data parallelism does with weights. stationary maps
mesh axes to "weights" or "activations", whose splits along them then stay.
strategies maps nodes to the strategies that they must take. microbatches cut dim 0
of the inputs. Options left out are the graph's own.)");
}

}  // namespace shardwise::python
