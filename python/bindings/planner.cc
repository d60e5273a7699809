// Cluster, Estimate, estimate and autoshard.
#include "python/bindings/planner.h"

#include "python/bindings/convert.h"
#include "python/bindings/device.h"
#include "python/bindings/stored.h"
#include "shardwise/exec/calibrate.h"
#include "shardwise/exec/limits.h"
#include "shardwise/infer/phrases.h"
#include "shardwise/io/page.h"
#include "shardwise/io/summary.h"

namespace shardwise::python {
namespace {

using py::literals::operator""_a;  // NOLINT(misc-unused-using-decls)

Cluster MakeCluster(py::handle preset, py::handle nodes, py::handle cards,
                    const py::kwargs& given) {
  std::map<std::string, double> figures;
  for (const auto& [key, value] : given) {
    const std::string name = ToText(key, "a figure's name");
    if (!value.is_none()) figures[name] = ToFloat(value, name);
  }
  return Unwrap(
      Cluster::Create(preset.is_none() ? "" : ToText(preset, "preset"),
                      ToInt(nodes, "nodes"), ToInt(cards, "cards"), figures));
}

void BindCluster(py::module_& module) {
  auto cluster = PublicClass<Cluster>(module, "Cluster",
                                      R"(The machines that a plan is for.

preset is a100, h100, h200 or p800, and cards is for one node. The figures are for
one card, in FLOP/s, bytes and bytes a second, and override the preset's: flops,
memory, memory_bandwidth, link_bandwidth, network_bandwidth, and the finer ones
that docs/planner.md lists.)");
  DefineEquality(cluster);
  DefineStoredPickle(cluster);
  cluster
      .def(py::init(&MakeCluster), "preset"_a = py::none(), py::kw_only(),
           "nodes"_a = Cluster().nodes, "cards"_a = Cluster().cards)
      .def_property_readonly("preset",
                             [](const Cluster& self) {
                               return self.preset.empty()
                                          ? std::nullopt
                                          : std::optional(self.preset);
                             })
      .def_readonly("nodes", &Cluster::nodes)
      .def_readonly("cards", &Cluster::cards)
      .def_readonly("note", &Cluster::note, "Where its figures come from.")
      .def("__hash__",
           [](const Cluster& self) {
             return py::hash(py::make_tuple(self.nodes, self.cards, self.flops,
                                            self.memory));
           })
      .def("__repr__", [](const Cluster& self) {
        return absl::StrCat("<Cluster of ", self.ToString(),
                            self.note.empty() ? "" : ". ", Printable(self.note),
                            ">");
      });
  py::list names;
  for (const auto [name, member] : Cluster::kFigures) {
    names.append(std::string(name));
    cluster.def_property_readonly(
        std::string(name).c_str(), [member = member](const Cluster& self) {
          return self.*member == 0 ? std::nullopt : std::optional(self.*member);
        });
  }
  module.attr("CLUSTER_FIGURES") = py::tuple(names);
}

template <typename Names, typename Amounts>
py::dict ByKind(const Names& names, const Amounts& amounts) {
  py::dict kinds;
  for (size_t kind = 0; kind < names.size(); ++kind)
    kinds[py::str(std::string(names[kind]))] = amounts[kind];
  return kinds;
}

void BindEstimate(py::module_& module) {
  auto estimate = PublicClass<Estimate>(
      module, "Estimate", "A plan's time and memory on its busiest device.");
  DefineEquality(estimate);
  DefineStoredPickle(estimate);
  estimate.def_property_readonly("seconds", &Estimate::seconds)
      .def_property_readonly("compute_seconds", &Estimate::compute_seconds)
      .def_property_readonly("comm_seconds", &Estimate::comm_seconds,
                             "The part that nothing hides.")
      .def_property_readonly(
          "time",
          [](const Estimate& self) {
            return ByKind(Timing::kNames, self.time.seconds);
          },
          "Seconds by kind, with all of the weights' traffic, hidden or not.")
      .def_property_readonly(
          "memory_bytes",
          [](const Estimate& self) { return self.memory.total(); })
      .def_property_readonly(
          "memory",
          [](const Estimate& self) {
            return ByKind(Footprint::kNames, self.memory.bytes);
          },
          "Bytes by kind, at the peak.")
      .def_readonly("fits", &Estimate::fits)
      .def("__hash__", [](const Estimate& self) { return self.memory.total(); })
      .def("__str__", [](const Estimate& self) { return Explain(self); })
      .def("__repr__", [](const Estimate& self) {
        return absl::StrCat(
            "<Estimate of ", SecondsText(self.seconds()), " and ",
            RoundBytes(self.memory.total()),
            self.fits ? ", which fits>" : ", which does not fit>");
      });
}

// A property of plans, which is None unless autoshard made them.
template <typename Read>
void AddToPlans(py::class_<Plan>& plan, const char* name, Read read,
                const char* doc) {
  plan.def_property_readonly(
      name,
      [read](const Plan& self) {
        const Planning* planning = PlanningOf(self);
        return planning != nullptr ? py::object(read(*planning)) : py::none();
      },
      doc);
}

void BindPlanning(py::module_& module) {
  auto plan = py::reinterpret_borrow<py::class_<Plan>>(module.attr("Plan"));
  AddToPlans(
      plan, "cluster",
      [](const Planning& p) { return py::cast(Cluster(p.cluster)); },
      "From autoshard: the cluster that it is for.");
  AddToPlans(
      plan, "estimate",
      [](const Planning& p) { return py::cast(Estimate(p.estimate)); },
      "From autoshard: its Estimate.");
  AddToPlans(
      plan, "lower_bound",
      [](const Planning& p) { return py::cast(p.lower_bound); },
      "From autoshard: the seconds under which no plan with its meshes, cuts "
      "and micro-batches fits.");
  AddToPlans(
      plan, "alternatives",
      [](const Planning& p) {
        py::dict all;
        for (const Alternative& one : p.alternatives)
          all[py::str(one.name)] = Estimate(one.estimate);
        return all;
      },
      "From autoshard: the Estimates of the usual schemes, by name.");
  plan.def("_repr_html_", [](const Plan& self) {
    return PlanningOf(self) != nullptr ? std::optional(Unwrap(PageOf(self)))
                                       : std::nullopt;
  });
  module.def("page", [](py::handle plan) {
    return Unwrap(
        PageOf(ToInstance<Plan>(plan, "the value of a page", "a Plan")));
  });
}

Optimizer ToOptimizer(py::handle name) {
  return name.is_none() ? Optimizer::kNone
                        : Unwrap(ParseOptimizer(ToText(name, "optimizer")));
}

Estimate EstimateOf(py::handle plan, py::handle cluster, py::handle optimizer) {
  return Unwrap(
      EstimatePlan(ToInstance<Plan>(plan, "plan", "a Plan"),
                   ToInstance<Cluster>(cluster, "cluster", "a Cluster"),
                   ToOptimizer(optimizer)));
}

Plan AutoshardGraph(py::handle graph, py::handle cluster, py::handle optimizer,
                    py::handle recompute, py::handle stages, py::handle chunks,
                    py::handle microbatches) {
  // A copy, since another thread could add to the graph once the GIL is gone.
  const Graph own = ToInstance<Graph>(graph, "graph", "a Graph");
  const Cluster& machines =
      ToInstance<Cluster>(cluster, "cluster", "a Cluster");
  AutoshardOptions options = ToAutoshardOptions(optimizer, recompute);
  options.stages = ToCount(stages, "stages");
  options.chunks = ToCount(chunks, "chunks");
  options.microbatches = ToCount(microbatches, "microbatches");
  return Unwrap(LongCall([&] { return Autoshard(own, machines, options); }));
}

}  // namespace

AutoshardOptions ToAutoshardOptions(py::handle optimizer,
                                    py::handle recompute) {
  AutoshardOptions options{ToOptimizer(optimizer), {}};
  if (py::isinstance<py::str>(recompute)) {
    options.recompute.modules = {ToText(recompute, "recompute")};
  } else if (IsSequence(recompute)) {
    for (py::handle glob : ToItems(recompute, "recompute"))
      options.recompute.modules.push_back(
          ToText(glob, "each entry of recompute"));
  } else {
    options.recompute.where_it_pays = ToBool(recompute, "recompute");
  }
  return options;
}

void BindPlanner(py::module_& module) {
  BindCluster(module);
  BindEstimate(module);
  BindPlanning(module);
  module.def("calibrate", [](py::handle device, int64_t nodes, int64_t cards,
                             double memory, double seconds) {
    const Backend backend = ToBackend(device);
    return Unwrap(LongCall(
        [&] { return Calibrate(backend, nodes, cards, memory, seconds); }));
  });
  module.def("memory_limit", &MemoryLimit);
  const py::none none;
  module.def("estimate", &EstimateOf, "plan"_a, "cluster"_a, py::kw_only(),
             "optimizer"_a = "adamw",
             R"(A plan's time and memory on a cluster of as many cards.

optimizer is "adamw", "sgd" or None.)");
  module.def(
      "autoshard", &AutoshardGraph, "graph"_a, "cluster"_a, py::kw_only(),
      "optimizer"_a = "adamw", "recompute"_a = true, "stages"_a = none,
      "chunks"_a = none, "microbatches"_a = none,
      R"(The fastest plan of a training step that fits the cluster's cards.

It chooses the mesh too, unless the graph has one, and the counts of stages, chunks
and microbatches that are None. Annotations bind it. With
optimizer=None it plans the forward pass. recompute is True (where it pays), False,
or globs of modules, which force it there and nowhere else. If nothing fits, it
raises ValueError with the least memory that would.)");
}

}  // namespace shardwise::python
