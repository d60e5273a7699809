#include "python/bindings/arguments.h"

#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "python/bindings/errors.h"
#include "python/bindings/instances.h"

namespace shardwise::python {
namespace {

struct Bound : py::cpp_function {
  using cpp_function::dispatcher;
};

std::string Misfit(const py::detail::function_record& record, size_t count,
                   py::handle keywords) {
  const size_t self = record.is_method ? 1 : 0;
  std::vector<std::string> names;
  for (size_t i = self; i < record.args.size(); ++i)
    names.emplace_back(record.args[i].name);
  const size_t by_place = count > self ? count - self : 0;
  if (!record.has_args && count > record.nargs_pos)
    return absl::StrCat("takes at most ", record.nargs_pos - self,
                        " arguments by position, not ", by_place);
  const py::tuple given =
      keywords ? py::reinterpret_borrow<py::tuple>(keywords) : py::tuple();
  for (const py::handle keyword : given) {
    const auto name =
        keyword.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
    const size_t place = absl::c_find(names, name) - names.begin();
    if (place == names.size() && !record.has_kwargs)
      return names.empty()
                 ? "takes no keyword"
                 : std::string(UnknownName("keyword", name, names).message());
    if (place < by_place)
      return absl::StrCat("got ", name, " both by position and by keyword");
  }
  for (size_t i = by_place; i < names.size(); ++i) {
    if (!record.args[i + self].value && !given.contains(names[i]))
      return absl::StrCat("needs the argument ", names[i]);
  }
  return absl::StrCat("an argument has the wrong type; it takes ",
                      record.signature);
}

// pybind11 aborts on a keyword that has a lone surrogate.
bool AreUtf8(PyObject* keywords) {
  for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords);
       ++i) {
    if (PyUnicode_AsUTF8(PyTuple_GET_ITEM(keywords, i)) == nullptr)
      return false;
  }
  return true;
}

// pybind11 ignores a second __init__ or __setstate__ only for the instances in
// its table, and Instance leaves them out of that.
bool IsMade(py::handle type, PyObject* self) {
  if (!PyObject_TypeCheck(self, reinterpret_cast<PyTypeObject*>(type.ptr())))
    return false;
  const auto* instance = reinterpret_cast<py::detail::instance*>(self);
  return instance->simple_layout && instance->simple_holder_constructed;
}

}  // namespace

PyObject* Dispatch(PyObject* self, PyObject* const* arguments, size_t count,
                   PyObject* keywords) {
  const auto& record = *py::detail::function_record_ptr_from_PyObject(self);
  if (record.is_constructor && PyVectorcall_NARGS(count) > 0 &&
      IsMade(record.scope, arguments[0]))
    Py_RETURN_NONE;
  const bool is_text = AreUtf8(keywords);
  if (is_text) {
    PyObject* result = Bound::dispatcher(self, arguments, count, keywords);
    if (result != nullptr || PyErr_ExceptionMatches(PyExc_TypeError) == 0)
      return result;
  }
  return Directly([&]() -> py::object {
    const py::error_already_set error;
    if (is_text &&
        !py::str(error.value())
             .attr("startswith")(absl::StrCat(record.name, "(): incompatible "))
             .cast<bool>())
      throw py::error_already_set(error);
    const std::string name =
        record.is_constructor
            ? record.scope.attr("__name__").cast<std::string>()
            : record.name;
    Raise(WrongType(absl::StrCat(
        name, ": ", Misfit(record, PyVectorcall_NARGS(count), keywords))));
  });
}

void EnterBy(py::handle function, Entrance* entrance) {
  function = py::detail::get_function(function);
  if (!function || !PyCFunction_Check(function.ptr())) return;
  const auto erased = [](Entrance* typed) {
    return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(typed));
  };
  PyCFunction& called =
      reinterpret_cast<PyCFunctionObject*>(function.ptr())->m_ml->ml_meth;
  if (called == erased(Bound::dispatcher)) called = erased(entrance);
}

void ExplainBadCalls(const py::module_& module) {
  for (const auto& [name, value] : py::dict(module.attr("__dict__"))) {
    EnterBy(value, Dispatch);
    if (!py::isinstance<py::type>(value)) continue;
    for (const py::handle member : value.attr("__dict__"))
      EnterBy(value.attr(member), Dispatch);
  }
}

}  // namespace shardwise::python
