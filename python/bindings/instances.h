// Reads and makes instances of the module's own classes. pybind11's casts look
// the class up by its name each time, which would be a tenth of an inference.
#ifndef PYTHON_BINDINGS_INSTANCES_H_
#define PYTHON_BINDINGS_INSTANCES_H_

#include <utility>

#include "python/bindings/bindings.h"

namespace shardwise::python {

template <typename T>
const py::detail::type_info& ClassOf() {
  static const py::detail::type_info* const info =
      py::detail::get_type_info(typeid(T), /*throw_if_missing=*/true);
  return *info;
}

// Null unless `value` is a constructed T. The classes are final.
template <typename T>
const T* Held(py::handle value) {
  if (Py_TYPE(value.ptr()) != ClassOf<T>().type) return nullptr;
  return static_cast<const T*>(
      reinterpret_cast<py::detail::instance*>(value.ptr())
          ->simple_value_holder[0]);
}

template <typename T>
void Release(PyObject* self) {
  auto* instance = reinterpret_cast<py::detail::instance*>(self);
  if (instance->simple_instance_registered || instance->has_patients ||
      instance->weakrefs != nullptr || !instance->simple_holder_constructed)
    return py::detail::pybind11_object_dealloc(self);
  delete static_cast<T*>(instance->simple_value_holder[0]);
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

// It stays out of pybind11's table of live instances, which serves only to
// find one again by its address.
template <typename T>
py::object Instance(T value) {
  auto held = std::make_unique<T>(std::move(value));
  PyTypeObject* type = ClassOf<T>().type;
  type->tp_dealloc = Release<T>;
  PyObject* made = type->tp_alloc(type, 0);
  if (made == nullptr) throw py::error_already_set();
  auto* instance = reinterpret_cast<py::detail::instance*>(made);
  instance->owned = true;
  instance->simple_layout = true;
  instance->simple_holder_constructed = true;
  instance->simple_value_holder[0] = held.get();
  new (static_cast<void*>(&instance->simple_value_holder[1]))
      std::unique_ptr<T>(std::move(held));
  return py::reinterpret_steal<py::object>(made);
}

// For a function that Python calls without pybind11 between them.
template <typename Work>
PyObject* Directly(Work work) {
  try {
    return work().release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception&) {
    py::detail::try_translate_exceptions();
  }
  return nullptr;
}

}  // namespace shardwise::python

#endif  // PYTHON_BINDINGS_INSTANCES_H_
