// The inference calls.
#include "shardwise/infer/infer.h"

#include "python/bindings/arguments.h"
#include "python/bindings/convert.h"
#include "shardwise/rule/body.h"

namespace shardwise::python {
namespace {

using py::literals::operator""_a;  // NOLINT(misc-unused-using-decls)

const OpDef& ToOp(py::handle name) {
  // The registry takes two locks. Names are immutable, and ops stay for good.
  static std::pair<py::handle, const OpDef*> last;
  if (name.is(last.first)) return *last.second;
  const OpDef* op = Unwrap(FindOp(ToText(name, "op")));
  std::exchange(last, {name.inc_ref(), op}).first.dec_ref();
  return *op;
}

// A framework's tensor as a TensorSpec, and anything else as it is.
py::object Adopted(py::handle value, const char* what) {
  if (py::isinstance<TensorSpec>(value))
    return py::reinterpret_borrow<py::object>(value);
  return py::module_::import("shardwise._interop").attr("adopt")(value, what);
}

// That of the operands, or else the one that is given.
const Mesh* MeshFor(const Specs& inputs, const Specs& outputs,
                    py::handle given = py::none()) {
  for (const Specs* specs : {&inputs, &outputs}) {
    for (const auto& spec : *specs) {
      if (spec) return &spec->mesh();
    }
  }
  return given.is_none() ? nullptr : &ToInstance<Mesh>(given, "mesh", "a Mesh");
}

// On a small mesh the search is over before the GIL could change hands.
template <typename Work>
Plan Search(const Mesh* mesh, Work work) {
  const bool small = mesh == nullptr || mesh->num_axes() < 4;
  return Unwrap(small ? work() : LongCall(work));
}

Plan Forward(py::handle name, py::handle inputs, py::handle attrs,
             py::handle outputs, py::handle strategy, py::handle cost,
             py::handle on) {
  const OpDef& op = ToOp(name);
  const Attrs given = ToAttrs(attrs, op.name);
  Specs specs = ToSpecs(inputs, op.name, op.inputs, "input", given);
  ForwardOptions options{ToSpecs(outputs, op.name, op.outputs, "output"),
                         strategy.is_none() ? "" : ToText(strategy, "strategy"),
                         {},
                         ToMesh(on)};
  const Mesh* mesh = MeshFor(specs, options.outputs, on);
  options.cost = ToCostModel(cost, mesh);
  return Search(mesh, [&] {
    return InferForward(op, std::move(specs), given, std::move(options));
  });
}

// The usual call has no keywords, and needs nothing of pybind11's dispatcher.
PyObject* EnterForward(PyObject* self, PyObject* const* given, size_t count,
                       PyObject* keywords) {
  if (keywords != nullptr || count < 2 || count > 3)
    return Dispatch(self, given, count, keywords);
  return Directly([&] {
    const py::handle none = Py_None;
    return Instance(Forward(given[0], given[1], count > 2 ? given[2] : none,
                            none, none, none, none));
  });
}

Plan Backward(py::handle name, py::handle inputs, py::handle outputs,
              py::handle attrs, py::handle cost) {
  const OpDef& op = ToOp(name);
  const Attrs given = ToAttrs(attrs, op.name);
  const Specs shapes = ToSpecs(inputs, op.name, op.inputs, "input", given);
  const Specs results = ToSpecs(outputs, op.name, op.outputs, "output");
  const std::optional<CostModel> model =
      ToCostModel(cost, MeshFor(shapes, results));
  return Search(MeshFor(shapes, results), [&] {
    return InferBackward(op.name, shapes, results, given, model);
  });
}

Plan Grad(py::handle forward, py::handle out_grad, py::handle cost) {
  const Plan& plan = ToInstance<Plan>(forward, "plan", "a Plan");
  auto grads = py::reinterpret_borrow<py::object>(out_grad);
  if (IsMapping(out_grad)) {
    // Both "out" and "out_grad" name the gradient of out.
    grads = py::dict();
    for (py::handle key : out_grad.attr("keys")()) {
      grads[py::str(key).attr("removesuffix")("_grad")] = out_grad[key];
    }
  }
  const Specs specs = ToSpecs(grads, plan.op(), plan.outputs().names, "output");
  const std::optional<CostModel> model = ToCostModel(cost, &plan.mesh());
  return Search(&plan.mesh(), [&] { return InferGrad(plan, specs, model); });
}

std::vector<Plan> List(py::handle name, py::handle inputs, py::handle attrs,
                       bool even_only, bool partial_inputs,
                       bool all_axis_orders, py::handle axes, py::handle cost,
                       py::handle on) {
  const OpDef& op = ToOp(name);
  const Attrs given = ToAttrs(attrs, op.name);
  const Specs specs = ToSpecs(inputs, op.name, op.inputs, "input", given);
  const std::optional<CostModel> model =
      ToCostModel(cost, MeshFor(specs, {}, on));
  const std::optional<Mesh> mesh_given = ToMesh(on);
  StrategyFilter filter{even_only, partial_inputs, all_axis_orders};
  if (const Mesh* mesh = MeshFor(specs, {}, on);
      mesh != nullptr && !axes.is_none()) {
    filter.axes = ToAxes(axes, *mesh, "an entry of axes");
  }
  return Unwrap(LongCall([&] {
    return Strategies(op.name, specs, given, filter, model, mesh_given);
  }));
}

Plan PlanReshard(py::handle source, py::handle target, py::handle cost) {
  const auto& from =
      ToInstance<TensorSpec>(source, "reshard: source", "a TensorSpec");
  return Unwrap(Reshard(
      from, ToInstance<TensorSpec>(target, "reshard: target", "a TensorSpec"),
      ToCostModel(cost, &from.mesh())));
}

}  // namespace

void BindInfer(py::module_& module) {
  const py::none none;
  module.def("infer_forward", &Forward, "op"_a, "inputs"_a, "attrs"_a = none,
             py::kw_only(), "outputs"_a = none, "strategy"_a = none,
             "cost"_a = none, "mesh"_a = none,
             R"(The plan that communicates least for inputs that lie as given.

Operands are a list, with None for an absent one, or a mapping by name. outputs
pins some or all results, and strategy forces one by its id. With a cost model
it minimises seconds rather than bytes: give a CostModel, or a dict such as
{"latency": 1e-5, "bandwidth": {"dp": 25e9, "tp": 300e9}}. An op without inputs
lies on mesh, or on that of its pinned output.)");
  EnterBy(module.attr("infer_forward"), EnterForward);
  module.def("infer_backward", &Backward, "op"_a, "inputs"_a, "outputs"_a,
             "attrs"_a = none, py::kw_only(), "cost"_a = none,
             R"(Derives the inputs' layouts from those of some or all outputs.

Of the inputs it reads only the shapes, the dtypes and the mesh. If no strategy
yields the outputs, the plan holds those that they reach most cheaply.)");
  module.def(
      "infer_grad", &Grad, "plan"_a, "out_grad"_a = none, py::kw_only(),
      "cost"_a = none,
      R"(Plans the gradient op, with the saved tensors where plan left them.

By default out_grad lies as the output does, replicated where that is partial.
Give a list or a mapping by name for the gradients of several outputs.)");
  module.def("strategies", &List, "op"_a, "inputs"_a, "attrs"_a = none,
             py::kw_only(), "even_only"_a = false, "partial_inputs"_a = true,
             "all_axis_orders"_a = true, "axes"_a = none, "cost"_a = none,
             "mesh"_a = none,
             R"(Every way to run the op, as plans, in a stable order.

Of the inputs it reads only the shapes, the dtypes, the mesh, and any
split_factor or sections, which strategies may then keep. The filters keep
only even shards, drop strategies that carry a partial input, keep one order of
the axes on a dim, or leave all but the given axes replicated.)");
  const auto reshard = [](py::handle source, py::handle target,
                          py::handle cost) {
    return PlanReshard(Adopted(source, "reshard: source"),
                       Adopted(target, "reshard: target"), cost);
  };
  module.def(
      "reshard", reshard, "source"_a, "target"_a, py::kw_only(),
      "cost"_a = none,
      "The plan that takes a tensor from one layout to another, on any mesh.");
  module.def("ops", &Ops, "The names of the ops, sorted.");
  module.def("facts", [](py::handle name) {
    const OpFacts& facts = ToOp(name).facts;
    return py::make_tuple(facts.family, facts.note, facts.aten, facts.paddle);
  });
  module.def("own_name", [](py::handle name) { return ToOp(name).name; });
  module.def("body_names", &BodyNames);
}

}  // namespace shardwise::python
