#ifndef PYTHON_BINDINGS_PLANNER_H_
#define PYTHON_BINDINGS_PLANNER_H_

#include "python/bindings/bindings.h"
#include "shardwise/planner/autoshard.h"

namespace shardwise::python {

AutoshardOptions ToAutoshardOptions(py::handle optimizer, py::handle recompute);

// After Plan and Graph.
void BindPlanner(py::module_& module);
void BindProblem(py::module_& module);

}  // namespace shardwise::python

#endif  // PYTHON_BINDINGS_PLANNER_H_
