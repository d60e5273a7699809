// The parts of the extension module.
#ifndef PYTHON_BINDINGS_BINDINGS_H_
#define PYTHON_BINDINGS_BINDINGS_H_

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

namespace shardwise::python {

namespace py = pybind11;

void BindLayout(py::module_& module);
void BindPlan(py::module_& module);
void BindInfer(py::module_& module);
void BindComm(py::module_& module);
void BindDevice(py::module_& module);
void BindVerify(py::module_& module);
void BindTrain(py::module_& module);
void BindIo(py::module_& module);

// A class that belongs to the package, so that reprs and pickles do not name
// the private module.
template <typename T, typename... Options>
py::class_<T, Options...> PublicClass(py::module_& module, const char* name,
                                      const char* doc) {
  py::class_<T, Options...> type(module, name, doc, py::is_final());
  type.attr("__module__") = "shardwise";
  return type;
}

template <typename T>
void DefineEquality(py::class_<T>& type) {
  type.def(
      "__eq__", [](const T& a, const T& b) { return a == b; },
      py::is_operator());
}

// Pickles a struct as a tuple of the given members. Add new members last, so
// that older pickles still load.
template <typename T, typename... Members>
void DefinePickle(py::class_<T>& type, Members... members) {
  type.def(py::pickle(
      [=](const T& value) { return py::make_tuple(value.*members...); },
      [=](const py::tuple& state) {
        T value;
        size_t next = 0;
        const auto load = [&]<typename Field>(Field& field) {
          if (next < state.size()) field = state[next++].cast<Field>();
        };
        (load(value.*members), ...);
        return value;
      }));
}

}  // namespace shardwise::python

#endif  // PYTHON_BINDINGS_BINDINGS_H_
