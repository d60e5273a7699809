// The planner's problem as plain numbers, so that tests and benchmarks can hand
// it to another solver.
#include "python/bindings/convert.h"
#include "python/bindings/planner.h"
#include "shardwise/graph/stages.h"
#include "shardwise/planner/step_problem.h"

namespace shardwise::python {
namespace {

using py::literals::operator""_a;  // NOLINT(misc-unused-using-decls)

struct PosedGraph {
  explicit PosedGraph(Draft made) : draft(std::move(made)) {}

  Draft draft;
  std::unique_ptr<StepProblem> step;
};

// Shared parts go by their addresses.
py::dict NumbersOf(const Problem& problem) {
  py::dict shared;
  const auto share = [&](const auto* part, auto convert) {
    const py::int_ key(reinterpret_cast<uintptr_t>(part));
    if (!shared.contains(key)) shared[key] = convert(*part);
    return py::object(shared[key]);
  };
  const auto list = [](const auto& numbers) { return py::cast(numbers); };
  py::list variables;
  for (const Problem::Variable& variable : problem.variables) {
    py::list charges;
    for (const auto& [term, states, amounts, scale] : variable.charges)
      charges.append(py::make_tuple(term, states, share(amounts, list), scale));
    variables.append(py::make_tuple(variable.domain->size,
                                    TupleOf(variable.states), charges));
  }
  py::list links;
  for (const Problem::Link& link : problem.links) {
    py::list ends;
    for (const Problem::End end : link.ends)
      ends.append(
          py::make_tuple(end.variable, share(&problem.LayoutsAt(end), list)));
    py::list tolls;
    for (const auto& [term, states, is_rebate, scale] : link.tolls)
      tolls.append(py::make_tuple(term, states, is_rebate, scale));
    links.append(py::make_tuple(ends, share(&link.table->prices, list),
                                share(&link.table->bytes, list), link.when,
                                link.needs, tolls));
  }
  return py::dict("terms"_a = problem.num_terms, "variables"_a = variables,
                  "links"_a = links);
}

}  // namespace

void BindProblem(py::module_& module) {
  py::class_<PosedGraph>(module, "StepProblem")
      .def(py::init([](const Graph& graph, const Cluster& cluster,
                       py::handle optimizer, py::handle recompute,
                       int microbatches) {
             const AutoshardOptions options =
                 ToAutoshardOptions(optimizer, recompute);
             auto posed = std::make_unique<PosedGraph>(
                 Unwrap(Unwrap(Drafter::Create(graph, cluster, options))
                            .Make({.mesh = graph.mesh(),
                                   .microbatches = microbatches})));
             posed->step =
                 Unwrap(StepProblem::Create(posed->draft, 0, cluster, options));
             return posed;
           }),
           "graph"_a, "cluster"_a, "optimizer"_a = "adamw",
           "recompute"_a = true, "microbatches"_a = 1)
      .def("add_all_peaks",
           [](PosedGraph& self) { Check(self.step->AddAllPeaks()); })
      .def("numbers",
           [](const PosedGraph& self) {
             const py::dict numbers = NumbersOf(self.step->problem());
             numbers["times"] = self.step->Fastest().weights.size();
             return numbers;
           })
      .def("terms",
           [](const PosedGraph& self, const Assignment& values) {
             return self.step->problem().TermsOf(values);
           })
      .def("plan", [](const PosedGraph& self, const Assignment& values) {
        return Join(self.draft.whole, {self.step->PlanOf(values)}, {});
      });
}

}  // namespace shardwise::python
