// Plan, Step and CostModel.
#include "absl/hash/hash.h"
#include "python/bindings/convert.h"
#include "python/bindings/stored.h"
#include "shardwise/infer/phrases.h"
#include "shardwise/io/explain.h"

namespace shardwise::python {
namespace {

using py::literals::operator""_a;  // NOLINT(misc-unused-using-decls)

std::vector<double> ToFloats(py::handle value, absl::string_view what) {
  std::vector<double> floats;
  for (py::handle item : ToItems(value, what)) {
    floats.push_back(ToFloat(item, absl::StrCat("each ", what)));
  }
  return floats;
}

void BindCostModel(py::module_& module) {
  auto cost = PublicClass<CostModel>(
      module, "CostModel",
      R"(The speed of each mesh axis, in the mesh's order.

latency is in seconds, and bandwidth in bytes a second. A step takes the largest
latency of the axes that it spans, plus its bytes over their lowest bandwidth.)");
  DefineEquality(cost);
  DefinePickle(cost, &CostModel::latency, &CostModel::bandwidth);
  cost.def(py::init([](py::handle latency, py::handle bandwidth) {
             return CostModel{ToFloats(latency, "latency"),
                              ToFloats(bandwidth, "bandwidth")};
           }),
           "latency"_a, "bandwidth"_a)
      .def_property_readonly(
          "latency",
          [](const CostModel& self) { return TupleOf(self.latency); })
      .def_property_readonly(
          "bandwidth",
          [](const CostModel& self) { return TupleOf(self.bandwidth); })
      .def("__hash__",
           [](const CostModel& self) {
             return absl::HashOf(self.latency, self.bandwidth);
           })
      .def("__repr__", [](const CostModel& self) {
        return py::str("CostModel(latency={!r}, bandwidth={!r})")
            .format(self.latency, self.bandwidth);
      });
}

// None if it depends on an unknown size.
template <typename T>
std::optional<T> Figure(T value) {
  return value < 0 ? std::nullopt : std::optional(value);
}

// A step is a place in its plan, which it keeps alive.
struct StepRef {
  Plan plan;
  size_t index;

  const Step* operator->() const { return &plan.steps()[index]; }
  bool operator==(const StepRef&) const = default;
};

void BindStep(py::module_& module) {
  auto step = PublicClass<StepRef>(
      module, "Step",
      "One step of a plan: a local kernel, or a move of one tensor.");
  DefineEquality(step);
  step.def_property_readonly(
          "kind",
          [](const StepRef& self) { return std::string(Name(self->kind)); },
          "kernel, slice, make_partial, all_gather, reduce_scatter, "
          "all_reduce, "
          "all_to_all, permute, exchange, transfer, dispatch or accumulate.")
      .def_property_readonly(
          "tensor", [](const StepRef& self) { return self->tensor; },
          "The tensor that it moves or makes.")
      .def_property_readonly(
          "kernel",
          [](const StepRef& self) {
            return self->kernel.empty() ? std::nullopt
                                        : std::optional(self->kernel);
          },
          "The kernel's name, or None for a move.")
      .def_property_readonly("source",
                             [](const StepRef& self) { return self->source; })
      .def_property_readonly("target",
                             [](const StepRef& self) { return self->target; })
      .def_property_readonly(
          "axes",
          [](const StepRef& self) { return TupleOf(self->axes.ToVector()); },
          "The mesh axes that it spans.")
      .def_property_readonly(
          "comm_bytes",
          [](const StepRef& self) { return Figure(self->comm_bytes); },
          "The largest receipt by one device. A dispatch's is for even "
          "routing.")
      .def_property_readonly(
          "worst_bytes",
          [](const StepRef& self) { return Figure(self->worst_bytes()); },
          "The same, however rows are routed.")
      .def_property_readonly(
          "comm_seconds",
          [](const StepRef& self) { return Figure(self->comm_seconds); })
      .def_property_readonly(
          "repeats",
          [](const StepRef& self) {
            return self->is_once ? 1 : self.plan.microbatches();
          },
          "How often it runs: for each micro-batch, or once.")
      .def_property_readonly("reason",
                             [](const StepRef& self) { return self->reason; })
      .def("__hash__",
           [](const StepRef& self) {
             return absl::HashOf(self->target, self.index);
           })
      .def("__repr__",
           [](const StepRef& self) {
             return absl::StrCat("<Step ",
                                 StepText(self.plan.steps()[self.index]), ">");
           })
      .def(py::pickle(
          [](const StepRef& self) {
            return py::make_tuple(self.plan, self.index);
          },
          [](const py::tuple& state) {
            StepRef ref{state[0].cast<Plan>(), state[1].cast<size_t>()};
            if (ref.index >= ref.plan.steps().size()) {
              Raise(Invalid("the pickled plan has no step ", ref.index));
            }
            return ref;
          }));
}

py::object FromOperands(const Operands& operands) {
  const py::tuple specs(operands.size());
  Py_ssize_t i = 0;
  for (const auto& spec : operands.specs)
    PyTuple_SET_ITEM(specs.ptr(), i++,
                     (spec ? Instance(*spec) : py::none()).release().ptr());
  return Named(operands.names, specs);
}

// Nearly every inference is followed by this, so it is no pybind11 property.
PyGetSetDef outputs_getter = {
    "outputs", [](PyObject* self, void*) {
      return Directly([&] {
        return FromOperands(ToInstance<Plan>(self, "self", "a Plan").outputs());
      });
    }};

}  // namespace

void BindPlan(py::module_& module) {
  BindCostModel(module);
  auto plan = PublicClass<Plan>(
      module, "Plan",
      "How the operands lie, what runs, and what must be communicated.\n\nA "
      "figure that depends on a size of -1 is None.");
  BindStep(module);
  DefineEquality(plan);
  DefineStoredPickle(plan);
  plan.attr("outputs") = py::reinterpret_steal<py::object>(
      PyDescr_NewGetSet(ClassOf<Plan>().type, &outputs_getter));
  plan.def_property_readonly("op", &Plan::op)
      .def_property_readonly(
          "attrs", [](const Plan& self) { return FromAttrs(self.attrs()); },
          "With the defaults filled in.")
      .def_property_readonly("mesh",
                             [](const Plan& self) { return self.mesh(); })
      .def_property_readonly(
          "stages", [](const Plan& self) { return TupleOf(self.stages()); },
          "The mesh of each stage of its pipeline. The first is mesh.")
      .def_property_readonly("chunks", &Plan::chunks,
                             "The runs of ops that a stage has.")
      .def_property_readonly("microbatches", &Plan::microbatches)
      .def_property_readonly(
          "given", [](const Plan& self) { return FromOperands(self.given()); },
          "The inputs as they arrived.")
      .def_property_readonly(
          "inputs",
          [](const Plan& self) { return FromOperands(self.inputs()); },
          "The inputs as the op needs them.")
      .def_property_readonly("steps",
                             [](const Plan& self) {
                               std::vector<StepRef> steps;
                               steps.reserve(self.steps().size());
                               while (steps.size() < self.steps().size()) {
                                 steps.push_back({self, steps.size()});
                               }
                               return steps;
                             })
      .def_property_readonly(
          "strategy", &Plan::strategy,
          "An id that infer_forward(strategy=...) takes back.")
      .def_property_readonly(
          "cost", [](const Plan& self) { return self.cost(); },
          "The cost model, or None.")
      .def_property_readonly(
          "comm_bytes",
          [](const Plan& self) { return Figure(self.comm_bytes()); },
          "The sum, over the steps, of the largest receipt by one device.")
      .def_property_readonly(
          "worst_bytes",
          [](const Plan& self) { return Figure(self.worst_bytes()); },
          "The same, however rows are routed.")
      .def_property_readonly(
          "comm_seconds",
          [](const Plan& self) { return Figure(self.comm_seconds()); },
          "The time of those steps under the cost model, or 0 without one.")
      .def_property_readonly(
          "flops",
          [](const Plan& self) {
            return self.flops() < 0 ? py::object(py::none())
                                    : py::int_(py::float_(self.flops()));
          },
          "On the busiest device.")
      .def_property_readonly(
          "memory_bytes",
          [](const Plan& self) { return Figure(self.memory_bytes()); },
          "The peak of live shards on the fullest device.")
      .def_property_readonly(
          "strategies",
          [](const Plan& self) {
            py::dict chosen;
            for (const auto& [node, id] : self.strategies())
              chosen[py::str(node)] = id;
            return chosen;
          },
          "Of a graph: each node's strategy, as propagate takes them back.")
      .def_property_readonly(
          "layouts",
          [](const Plan& self) {
            const Operands all = self.layouts();
            py::dict layouts;
            for (size_t i = 0; i < all.size(); ++i)
              layouts[py::str(all.names[i])] = all[i];
            return layouts;
          },
          "Each tensor's spec by its name: as it is annotated, enters or "
          "leaves, or else as its op leaves it.")
      .def_property_readonly("parameters", &Plan::parameters,
                             "Of a graph: the elements of its weights.")
      .def("explain", &Explain, py::kw_only(), "full"_a = false,
           "The plan in words: which tensor moves, over which axes, how many "
           "bytes, and why. For a graph, full lists every step.")
      .def("__str__", [](const Plan& self) { return Explain(self); })
      .def("__hash__",
           [](const Plan& self) {
             return py::hash(py::make_tuple(self.op(), self.strategy(),
                                            TupleOf(self.given().specs),
                                            TupleOf(self.outputs().specs)));
           })
      .def("__repr__", [](const Plan& self) {
        return absl::StrCat("<Plan ", Printable(self.op()),
                            self.strategy().empty() ? "" : " ", self.strategy(),
                            " on ", ArrangementText(self), ": ",
                            BytesText(self.comm_bytes()), " a device>");
      });
}

}  // namespace shardwise::python
