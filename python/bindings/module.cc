#include "python/bindings/arguments.h"
#include "python/bindings/bindings.h"
#include "python/bindings/graph.h"
#include "python/bindings/planner.h"

namespace shardwise::python {
namespace {

// Below protocol 2, pickle would build pybind11's base class, which aborts the
// process. The newer recipe can be written in any protocol.
void PickleInAnyProtocol(const py::module_& module) {
  const py::object reduce =
      py::module_::import("builtins").attr("object").attr("__reduce_ex__");
  for (const auto& [name, type] : py::dict(module.attr("__dict__"))) {
    if (!py::isinstance<py::type>(type)) continue;
    type.attr("__reduce_ex__") = py::cpp_function(
        [reduce](py::handle self, int /*protocol*/) { return reduce(self, 2); },
        py::is_method(type));
  }
}

}  // namespace
}  // namespace shardwise::python

PYBIND11_MODULE(_core, module) {
  module.attr("__version__") = SHARDWISE_VERSION;
  shardwise::python::BindLayout(module);
  shardwise::python::BindPlan(module);
  shardwise::python::BindInfer(module);
  shardwise::python::BindComm(module);
  shardwise::python::BindDevice(module);
  shardwise::python::BindVerify(module);
  shardwise::python::BindGraph(module);
  shardwise::python::BindPlanner(module);
  shardwise::python::BindProblem(module);
  shardwise::python::BindArrayOp(module);
  shardwise::python::BindTrain(module);
  shardwise::python::BindIo(module);

  // After every class and function.
  shardwise::python::PickleInAnyProtocol(module);
  shardwise::python::ExplainBadCalls(module);
}
