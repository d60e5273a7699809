#include "python/bindings/arrays.h"

#include <pybind11/numpy.h>

namespace shardwise::python {
namespace {

py::module_ Helpers() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::module_>
      stored;
  const auto import = [] { return py::module_::import("shardwise._arrays"); };
  return stored.call_once_and_store_result(import).get_stored();
}

}  // namespace

Array ToArray(py::handle value, absl::string_view what,
              std::optional<DType> wanted) {
  const auto [array, name] =
      Helpers()
          .attr("dense")(value, std::string(what),
                         wanted ? std::string(Name(*wanted)) : "")
          .cast<std::pair<py::array, std::string>>();
  const absl::StatusOr<DType> dtype = ParseDType(name);
  Check(WithContext(dtype.status(), what));
  const Shape shape(array.shape(), array.shape() + array.ndim());
  Check(WithContext(CheckShape(shape, *dtype), what));
  const auto release = [owner = array.inc_ref()](const void* /*data*/) {
    const py::gil_scoped_acquire acquire;
    owner.dec_ref();
  };
  return Array::Borrow(*dtype, shape,
                       std::shared_ptr<const void>(array.data(), release));
}

py::object FromArray(const std::optional<Array>& array) {
  if (!array) return py::none();
  const py::dtype dtype =
      Helpers().attr("numpy_dtype")(std::string(Name(array->dtype())));
  const py::capsule owner(new Array(*array),
                          [](void* held) { delete static_cast<Array*>(held); });
  py::array result(dtype,
                   std::vector(array->shape().begin(), array->shape().end()),
                   array->data(), owner);
  if (array->borrowed()) result.attr("setflags")(false);
  return result;
}

}  // namespace shardwise::python
