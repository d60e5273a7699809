// Python arguments as C++ values, with errors that name the argument.
#ifndef PYTHON_BINDINGS_CONVERT_H_
#define PYTHON_BINDINGS_CONVERT_H_

#include <optional>
#include <string>
#include <vector>

#include "python/bindings/errors.h"
#include "python/bindings/instances.h"
#include "shardwise/infer/plan.h"

namespace shardwise::python {

// A bool is not an integer here.
int64_t ToInt(py::handle value, absl::string_view what);
// None, or an integer of 32 bits.
std::optional<int> ToCount(py::handle value, absl::string_view what);
bool ToBool(py::handle value, absl::string_view what);
double ToFloat(py::handle value, absl::string_view what);
std::string ToText(py::handle value, absl::string_view what);
// Any ordered iterable but a string, a mapping or a set.
bool IsSequence(py::handle value);
bool IsMapping(py::handle value);
py::tuple ToItems(py::handle value, absl::string_view what);
std::vector<int64_t> ToInts(py::handle value, absl::string_view what);

// A name, or a NumPy dtype or scalar type.
DType ToDType(py::handle value);
// An axis's index or name.
int ToAxis(py::handle value, const Mesh& mesh, absl::string_view what);
// One of those, a list of them, or -1 or None for no axis.
std::vector<int> ToAxes(py::handle value, const Mesh& mesh,
                        absl::string_view what);

template <typename T>
const T& ToInstance(py::handle value, absl::string_view what,
                    absl::string_view wanted) {
  const T* held = Held<T>(value);
  if (held == nullptr) RaiseWrongType(what, wanted, value);
  return *held;
}

// Operands by position, from a list, a mapping by name, or a lone value. Absent
// ones are None. `names` is as in OpDef, and `what` is "input" or "output".
py::tuple ToOperands(py::handle value, absl::string_view op,
                     const std::vector<std::string>& names,
                     absl::string_view what);
Specs ToSpecs(py::handle value, absl::string_view op,
              const std::vector<std::string>& names, absl::string_view what,
              const Attrs& attrs = {});
// A Python number may stand for an operand without dims.
bool IsScalar(py::handle value);
// `tensors`, with a spec for each number among `operands`. It takes the dtype
// of the first tensor that is not bool, unless the op needs a mask or an index.
Specs WithScalars(absl::string_view op, const Specs& tensors,
                  const py::tuple& operands, const Attrs& attrs,
                  const Mesh& mesh);
std::optional<Mesh> ToMesh(py::handle mesh);
Attrs ToAttrs(py::handle value, absl::string_view op);
// A CostModel, or with a mesh also what a request has under "cost".
std::optional<CostModel> ToCostModel(py::handle value,
                                     const Mesh* mesh = nullptr);

py::dict FromAttrs(const Attrs& attrs);
// A shardwise.Operands.
py::object Named(const std::vector<std::string>& names,
                 const py::object& values);

template <typename Range>
py::tuple TupleOf(const Range& values) {
  py::tuple tuple(std::size(values));
  Py_ssize_t i = 0;
  for (const auto& value : values) {
    PyTuple_SET_ITEM(tuple.ptr(), i++, py::cast(value).release().ptr());
  }
  return tuple;
}

}  // namespace shardwise::python

#endif  // PYTHON_BINDINGS_CONVERT_H_
