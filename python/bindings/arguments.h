// What stands between Python and pybind11's dispatcher.
#ifndef PYTHON_BINDINGS_ARGUMENTS_H_
#define PYTHON_BINDINGS_ARGUMENTS_H_

#include "python/bindings/bindings.h"

namespace shardwise::python {

using Entrance = PyObject*(PyObject* self, PyObject* const* arguments,
                           size_t count, PyObject* keywords);

// Calls the bound function. If the arguments do not fit, the TypeError says
// why, where pybind11's would list signatures and the repr of every argument.
Entrance Dispatch;

// Lets Python call `entrance` for a bound function, unless that has one.
void EnterBy(py::handle function, Entrance* entrance);

// Gives Dispatch to the module's functions, and to the methods of its classes.
void ExplainBadCalls(const py::module_& module);

}  // namespace shardwise::python

#endif  // PYTHON_BINDINGS_ARGUMENTS_H_
