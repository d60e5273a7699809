#include "python/bindings/convert.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "shardwise/io/request_json.h"

namespace shardwise::python {
namespace {

template <typename T = py::object>
T Steal(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<T>(object);
}

bool IsBool(py::handle value) {
  const absl::string_view type = Py_TYPE(value.ptr())->tp_name;
  return PyBool_Check(value.ptr()) || type == "numpy.bool" ||
         type == "numpy.bool_";
}

bool IsInt(py::handle value) {
  return PyIndex_Check(value.ptr()) != 0 && !IsBool(value) &&
         !IsSequence(value);
}

AttrValue ToAttrValue(py::handle value, absl::string_view what) {
  if (value.is_none()) return {};
  if (IsBool(value)) return value.cast<bool>();
  if (PyUnicode_Check(value.ptr())) return ToText(value, what);
  if (IsInt(value)) return ToInt(value, what);
  if (PyType_Check(value.ptr()) || py::hasattr(value, "isalignedstruct")) {
    return std::string(Name(ToDType(value)));
  }
  if (IsSequence(value)) {
    const py::tuple items = ToItems(value, what);
    const auto is_float = [](py::handle item) {
      return !IsInt(item) && !IsBool(item) && !IsSequence(item) &&
             py::hasattr(item, "__float__");
    };
    if (std::none_of(items.begin(), items.end(), is_float))
      return ToInts(items, what);
    std::vector<double> numbers;
    for (py::handle item : items) numbers.push_back(ToFloat(item, what));
    return numbers;
  }
  if (py::hasattr(value, "__float__")) return ToFloat(value, what);
  RaiseWrongType(what, "a bool, a number, a string or a list of numbers",
                 value);
}

}  // namespace

int64_t ToInt(py::handle value, absl::string_view what) {
  if (!PyLong_CheckExact(value.ptr()) && !IsInt(value)) {
    RaiseWrongType(what, "an integer", value);
  }
  int overflow = 0;
  const int64_t result = PyLong_AsLongLongAndOverflow(
      Steal(PyNumber_Index(value.ptr())).ptr(), &overflow);
  if (overflow != 0) {
    Raise(Invalid(what, " is ", py::str(value).cast<std::string>(),
                  ", which overflows 64 bits"));
  }
  return result;
}

bool ToBool(py::handle value, absl::string_view what) {
  if (!IsBool(value)) RaiseWrongType(what, "True or False", value);
  return value.cast<bool>();
}

double ToFloat(py::handle value, absl::string_view what) {
  if (IsBool(value) || !py::hasattr(value, "__float__")) {
    RaiseWrongType(what, "a number", value);
  }
  return Steal(PyNumber_Float(value.ptr())).cast<double>();
}

std::string ToText(py::handle value, absl::string_view what) {
  if (!PyUnicode_Check(value.ptr())) RaiseWrongType(what, "a string", value);
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (text == nullptr) throw py::error_already_set();
  return {text, static_cast<size_t>(size)};
}

bool IsMapping(py::handle value) {
  if (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr())) return false;
  return PyDict_Check(value.ptr()) || py::hasattr(value, "keys");
}

bool IsSequence(py::handle value) {
  PyObject* object = value.ptr();
  if (PyList_Check(object) || PyTuple_Check(object)) return true;
  return Py_TYPE(object)->tp_iter != nullptr && !PyUnicode_Check(object) &&
         !PyBytes_Check(object) && !PyAnySet_Check(object) && !IsMapping(value);
}

py::tuple ToItems(py::handle value, absl::string_view what) {
  if (!IsSequence(value)) RaiseWrongType(what, "a list", value);
  return Steal<py::tuple>(PySequence_Tuple(value.ptr()));
}

std::optional<int> ToCount(py::handle value, absl::string_view what) {
  if (value.is_none()) return std::nullopt;
  const int64_t count = ToInt(value, what);
  if (!std::in_range<int>(count))
    Raise(Invalid(what, " is ", count, ", which overflows 32 bits"));
  return static_cast<int>(count);
}

std::vector<int64_t> ToInts(py::handle value, absl::string_view what) {
  std::vector<int64_t> ints;
  const std::string entry = absl::StrCat("each entry of ", what);
  for (py::handle item : ToItems(value, what))
    ints.push_back(ToInt(item, entry));
  return ints;
}

DType ToDType(py::handle value) {
  if (PyUnicode_Check(value.ptr()))
    return Unwrap(ParseDType(ToText(value, "dtype")));
  if (!PyType_Check(value.ptr()) && !py::hasattr(value, "isalignedstruct")) {
    RaiseWrongType("dtype", "a name such as 'float32', or a NumPy dtype",
                   value);
  }
  return ToDType(
      py::module_::import("numpy").attr("dtype")(value).attr("name"));
}

int ToAxis(py::handle value, const Mesh& mesh, absl::string_view what) {
  if (PyUnicode_Check(value.ptr()))
    return Unwrap(mesh.AxisNamed(ToText(value, what)));
  if (!IsInt(value)) RaiseWrongType(what, "a mesh axis's index or name", value);
  const int64_t axis = ToInt(value, what);
  if (axis < 0 || axis >= mesh.num_axes()) {
    Raise(Invalid(what, " is mesh axis ", axis, ", but mesh ", mesh.ToString(),
                  " has axes 0 to ", mesh.num_axes() - 1));
  }
  return static_cast<int>(axis);
}

std::vector<int> ToAxes(py::handle value, const Mesh& mesh,
                        absl::string_view what) {
  if (value.is_none() || (IsInt(value) && ToInt(value, what) == -1)) return {};
  if (!IsSequence(value)) return {ToAxis(value, mesh, what)};
  const py::tuple items = ToItems(value, what);
  if (items.size() == 1 && !IsSequence(items[0]))
    return ToAxes(items[0], mesh, what);
  std::vector<int> axes;
  for (py::handle item : items) axes.push_back(ToAxis(item, mesh, what));
  return axes;
}

py::tuple ToOperands(py::handle value, absl::string_view op,
                     const std::vector<std::string>& names,
                     absl::string_view what) {
  if (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()))
    return ToItems(value, what);
  if (value.is_none()) return py::tuple();
  if (!IsMapping(value)) {
    // An array is iterable too, but stands for one operand.
    const bool lone = !IsSequence(value) || py::hasattr(value, "shape");
    return lone ? py::tuple(py::make_tuple(value)) : ToItems(value, what);
  }
  py::list operands;
  for (py::handle key : value.attr("keys")()) {
    const absl::StatusOr<size_t> index = OperandIndex(
        names, ToText(key, absl::StrCat(op, ": an ", what, "'s name")), what);
    Check(WithContext(index.status(), op));
    while (operands.size() <= *index) operands.append(py::none());
    operands[*index] = value[key];
  }
  return {operands};
}

Specs ToSpecs(py::handle value, absl::string_view op,
              const std::vector<std::string>& names, absl::string_view what,
              const Attrs& attrs) {
  if (value.is_none()) return {};
  const py::tuple items = ToOperands(value, op, names, what);
  Specs specs;
  specs.reserve(items.size());
  bool has_scalars = false;
  for (py::handle item : items) {
    if (item.is_none()) {
      specs.emplace_back();
    } else if (const auto* spec = Held<TensorSpec>(item)) {
      specs.emplace_back(*spec);
    } else if (names.empty()) {
      Raise(Invalid(op, ": takes no inputs"));
    } else if (what == "input" && IsScalar(item) &&
               std::any_of(items.begin(), items.end(), [](py::handle other) {
                 return py::isinstance<TensorSpec>(other);
               })) {
      has_scalars = true;
      specs.emplace_back();
    } else {
      const std::string name =
          absl::StrCat(op, ": ", what, " ", OperandName(names, specs.size()));
      const py::object adopted =
          py::module_::import("shardwise._interop").attr("adopt")(item, name);
      if (!py::isinstance<TensorSpec>(adopted))
        RaiseWrongType(name, "a TensorSpec", item);
      specs.emplace_back(adopted.cast<TensorSpec>());
    }
  }
  if (!has_scalars) return specs;
  return WithScalars(op, specs, items, attrs, MeshOf(specs).value_or(Mesh()));
}

bool IsScalar(py::handle value) {
  return IsBool(value) ||
         py::isinstance(value, py::module_::import("numbers").attr("Real"));
}

Specs WithScalars(absl::string_view op, const Specs& tensors,
                  const py::tuple& operands, const Attrs& attrs,
                  const Mesh& mesh) {
  std::optional<DType> first;
  DType widest = DType::kBool;
  const auto own = [](py::handle value) {
    return IsBool(value)  ? DType::kBool
           : IsInt(value) ? DType::kInt64
                          : DType::kFloat32;
  };
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::optional<TensorSpec>& tensor = tensors[i];
    if (tensor && !first && tensor->dtype() != DType::kBool)
      first = tensor->dtype();
    if (IsScalar(operands[i]) && !IsBool(operands[i]) && !IsFloat(widest))
      widest = own(operands[i]);
  }
  // Bits 0 to 2 are for bools, integers and floats: they keep their own dtype.
  const auto attempt = [&](int keeping) {
    Specs specs = tensors;
    for (size_t i = 0; i < specs.size(); ++i) {
      if (!IsScalar(operands[i])) continue;
      const DType dtype = own(operands[i]);
      const int bit = dtype == DType::kBool    ? 1
                      : dtype == DType::kInt64 ? 2
                                               : 4;
      specs[i] = Unwrap(TensorSpec::Replicated(
          {}, mesh, (keeping & bit) != 0 ? dtype : first.value_or(widest)));
    }
    return specs;
  };
  for (const int keeping : {1, 0, 3, 7}) {
    Specs specs = attempt(keeping);
    if (Declare(op, specs, attrs).ok()) return specs;
  }
  return attempt(0);
}

std::optional<Mesh> ToMesh(py::handle mesh) {
  if (mesh.is_none()) return std::nullopt;
  return ToInstance<Mesh>(mesh, "mesh", "a Mesh");
}

Attrs ToAttrs(py::handle value, absl::string_view op) {
  if (value.is_none()) return {};
  if (!IsMapping(value))
    RaiseWrongType(absl::StrCat(op, ": attrs"), "a dict", value);
  Attrs attrs;
  for (const auto& [key, item] :
       py::dict(py::reinterpret_borrow<py::object>(value))) {
    std::string name = ToText(key, "an attribute's name");
    AttrValue converted = ToAttrValue(item, absl::StrCat(op, ": ", name));
    attrs.emplace_back(std::move(name), std::move(converted));
  }
  return attrs;
}

std::optional<CostModel> ToCostModel(py::handle value, const Mesh* mesh) {
  if (value.is_none()) return std::nullopt;
  if (mesh == nullptr || !IsMapping(value)) {
    return ToInstance<CostModel>(value, "cost", "a CostModel or a dict");
  }
  const py::object text =
      py::module_::import("shardwise._documents").attr("json_text")(value);
  absl::StatusOr<CostModel> cost =
      CostFromJson(text.cast<std::string>(), *mesh);
  Check(WithContext(cost.status(), "cost"));
  return *std::move(cost);
}

py::dict FromAttrs(const Attrs& attrs) {
  py::dict dict;
  for (const auto& [name, value] : attrs) dict[py::str(name)] = py::cast(value);
  return dict;
}

py::object Named(const std::vector<std::string>& names,
                 const py::object& values) {
  struct Parts {
    py::object type =
        py::module_::import("shardwise._operands").attr("Operands");
    // The attributes that instances share, for the short lists that ops have.
    absl::flat_hash_map<std::vector<std::string>, py::object> attributes;
  };
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Parts> stored;
  auto& [type, known] =
      stored.call_once_and_store_result([] { return Parts(); }).get_stored();
  // What Operands.__new__ does. Calling it would cost a fifth of an inference.
  auto* kind = reinterpret_cast<PyTypeObject*>(type.ptr());
  py::object operands = Steal(PyTuple_Type.tp_new(
      kind, Steal(PyTuple_Pack(1, values.ptr())).ptr(), nullptr));
  py::object attributes;
  if (const auto found = known.find(names); found != known.end()) {
    attributes = found->second;
  } else {
    attributes = py::dict(py::arg("_names") = TupleOf(names));
    if (names.size() <= 16 && known.size() < 1024)
      known.emplace(names, attributes);
  }
  if (PyObject_GenericSetDict(operands.ptr(), attributes.ptr(), nullptr) != 0)
    throw py::error_already_set();
  return operands;
}

}  // namespace shardwise::python
