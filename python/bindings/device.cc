#include "python/bindings/device.h"

#include <map>
#include <set>

#include "absl/functional/function_ref.h"
#include "python/bindings/arrays.h"
#include "shardwise/devices/evaluator.h"
#include "shardwise/devices/registry.h"
#include "shardwise/exec/host_staging.h"

namespace shardwise::python {
namespace {

// A Python object that C++ may drop without holding the GIL.
class Held {
 public:
  explicit Held(py::object object) : handle_(object.release()) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_XDECREF(handle_.ptr());
    PyGILState_Release(state);
  }
  py::handle get() const { return handle_; }

 private:
  py::handle handle_;
};

class PythonBuffer final : public Buffer {
 public:
  PythonBuffer(int rank, DType dtype, int64_t size, py::object shard)
      : Buffer(rank, dtype, size), shard_(std::move(shard)) {}
  py::handle shard() const { return shard_.get(); }

 private:
  Held shard_;
};

py::str Text(absl::string_view text) { return {text.data(), text.size()}; }

// The arguments of _frameworks.call.Operand.
py::object FromOperand(const Operand& operand, const Box& ranges) {
  if (!operand.present()) return py::none();
  Shape labels;
  Shape extents;
  py::list held;
  for (size_t d = 0; d < operand.shape.size(); ++d) {
    held.append(FromIndices(operand.indices(d)));
    const auto factors = operand.tensor->dims[d].factors();
    if (factors.size() < 2) {
      labels.push_back(operand.label(d));
      extents.push_back(operand.shape[d]);
      continue;
    }
    for (const int factor : factors) {
      labels.push_back(factor);
      extents.push_back(ranges[factor].size);
    }
  }
  return py::make_tuple(ShardOf(operand.buffer), operand.tensor->name,
                        TupleOf(operand.shape), TupleOf(labels),
                        TupleOf(extents), TupleOf(operand.tensor->shape()),
                        held);
}

// The arguments of _frameworks.call.Call. They refer to `call`.
py::tuple FromCall(const KernelCall& call, Evaluator& device) {
  py::list inputs;
  for (const Operand& input : call.inputs)
    inputs.append(FromOperand(input, call.factors));
  return py::make_tuple(
      call.stage->kernel, inputs, FromOperand(call.output, call.factors),
      FromAttrs(*call.attrs), TupleOf(call.stage->constants),
      py::cpp_function([&] { Check(device.Evaluator::Launch(call)); }));
}

py::object ShardAt(const void* address) {
  if (address == nullptr) return py::none();
  return py::reinterpret_borrow<py::object>(
      static_cast<const PythonBuffer*>(address)->shard());
}

// The arguments of FrameworkDevice.evaluate.
py::tuple FromLoop(const Loop& loop, const Code& code) {
  LoopDims dims;
  LoopDims reduced;
  SplitDims(loop.dims, dims, reduced);
  const size_t kept = dims.size();
  dims.insert(dims.end(), reduced.begin(), reduced.end());
  Shape sizes;
  for (const LoopDim& dim : dims) sizes.push_back(dim.size);
  py::list inputs;
  for (size_t slot = 0; slot < loop.inputs.size(); ++slot) {
    Shape strides;
    for (const LoopDim& dim : dims) strides.push_back(dim.strides[slot]);
    inputs.append(py::make_tuple(ShardAt(loop.inputs[slot].data),
                                 loop.start[slot], TupleOf(strides)));
  }
  py::list steps;
  for (const auto& [primitive, type, arguments, slot, number] : code) {
    const Shape used(arguments.begin(), std::ranges::find(arguments, -1));
    const py::object value = IsFloat(type)
                                 ? py::cast(RoundTo(type, number.real))
                                 : py::cast(number.whole);
    steps.append(py::make_tuple(Text(Name(primitive)), Text(Name(type)),
                                TupleOf(used), slot, value));
  }
  return py::make_tuple(TupleOf(sizes), kept, inputs, steps,
                        Text(Name(loop.reduce)), ShardAt(loop.output));
}

py::tuple FromView(const View& view) {
  return py::make_tuple(ShardOf(view.buffer), view.offset, TupleOf(view.shape),
                        TupleOf(view.strides));
}

absl::StatusCode CodeOf(const py::error_already_set& error) {
  using enum absl::StatusCode;
  return error.matches(PyExc_MemoryError) ? kResourceExhausted : kInternal;
}

// Runs `body` with the GIL. It returns a status or a StatusOr.
template <typename Body>
auto Guarded(const Body& body) -> decltype(body()) {
  const py::gil_scoped_acquire acquire;
  try {
    return body();
  } catch (py::error_already_set& error) {
    if (error.matches(
            py::module_::import("shardwise._frameworks.loops").attr("Lacking")))
      return absl::UnimplementedError(
          py::str(error.value()).cast<std::string>());
    return StatusOf(error, CodeOf(error));
  }
}

// Over a _frameworks.device.FrameworkDevice. Whatever cannot fail in C++ is
// read once, when the device is made.
class PythonDevice final : public Evaluator {
 public:
  explicit PythonDevice(const py::object& object)
      : object_(object),
        name_(object.attr("name").cast<std::string>()),
        cards_(object.attr("card_names").cast<std::vector<std::string>>()),
        dtypes_(object.attr("dtypes").cast<decltype(dtypes_)>()),
        kernels_(object.attr("kernels").cast<decltype(kernels_)>()),
        fused_ops_(object.attr("fused_ops").cast<decltype(fused_ops_)>()) {
    std::tie(arithmetic_.gemm, arithmetic_.gemm_error,
             arithmetic_.exact_on_integers) =
        object.attr("arithmetic").cast<std::tuple<std::string, double, bool>>();
  }

  std::string name() const override { return name_; }
  std::string Card(int rank) const override {
    return cards_[rank % cards_.size()];
  }
  Arithmetic arithmetic() const override { return arithmetic_; }
  bool Supports(absl::string_view kernel, DType dtype) const override {
    const auto found = kernels_.find(std::string(kernel));
    return found != kernels_.end()
               ? found->second.contains(std::string(Name(dtype)))
               : Evaluator::Supports(kernel, dtype);
  }
  bool Stores(DType dtype) const override {
    return dtypes_.contains(std::string(Name(dtype)));
  }
  bool Fuses(absl::string_view op) const override {
    return fused_ops_.contains(std::string(op));
  }

  absl::StatusOr<BufferPtr> Allocate(int rank, DType dtype,
                                     int64_t size) override {
    return Guarded([&]() -> absl::StatusOr<BufferPtr> {
      return std::make_shared<PythonBuffer>(
          rank, dtype, size, Method("allocate")(rank, Text(Name(dtype)), size));
    });
  }
  absl::StatusOr<BufferPtr> Upload(int rank, const Array& array) override {
    return Guarded([&]() -> absl::StatusOr<BufferPtr> {
      return std::make_shared<PythonBuffer>(
          rank, array.dtype(), array.size(),
          Method("upload")(rank, Text(Name(array.dtype())),
                           FromArray(array.Reshaped({array.size()}))));
    });
  }
  absl::StatusOr<Array> Download(const BufferPtr& buffer) override {
    return Guarded([&]() -> absl::StatusOr<Array> {
      const Array array = ToArray(Method("download")(ShardOf(buffer)), name_);
      if (array.dtype() == buffer->dtype() && array.size() == buffer->size()) {
        return array.Clone();
      }
      return absl::InternalError(
          absl::StrCat(name_, " made ", array.size(), " ", Name(array.dtype()),
                       " elements in place of ", buffer->size(), " ",
                       Name(buffer->dtype())));
    });
  }
  absl::Status Copy(const View& from, const View& to) override {
    return Do([&] { Method("copy")(FromView(from), FromView(to)); });
  }
  absl::Status Fill(const BufferPtr& buffer, double value) override {
    return Do([&] {
      const Array one =
          Unwrap(Array::FromDoubles(buffer->dtype(), {1}, {value}));
      Method("fill")(ShardOf(buffer), FromArray(one));
    });
  }
  absl::Status Combine(Reduce reduce, const BufferPtr& terms,
                       const BufferPtr& result) override {
    return Do([&] {
      Method("combine")(Text(Name(reduce)), ShardOf(terms), ShardOf(result));
    });
  }
  absl::Status Launch(const KernelCall& call) override {
    if (!kernels_.contains(call.stage->kernel)) return Evaluator::Launch(call);
    return Do([&] { Method("launch")(FromCall(call, *this)); });
  }
  absl::Status Evaluate(int /*rank*/, const Loop& loop,
                        const Code& code) override {
    return Do([&] { Method("evaluate")(*FromLoop(loop, code)); });
  }
  void* Address(const BufferPtr& buffer) const override {
    return static_cast<PythonBuffer*>(buffer.get());
  }
  absl::StatusOr<bool> LaunchFused(
      absl::Span<const KernelCall> stages) override {
    return Guarded([&]() -> absl::StatusOr<bool> {
      py::list calls;
      for (const KernelCall& call : stages) calls.append(FromCall(call, *this));
      return Method("launch_fused")(Text(stages[0].op), calls).cast<bool>();
    });
  }
  absl::Status Synchronize() override {
    return Do([&] { Method("synchronize")(); });
  }
  Trace TakeTrace() override {
    // Plain attributes, since Python code here could swallow a Ctrl-C.
    const py::gil_scoped_acquire acquire;
    const auto take = [&](const char* name) {
      auto text = Method("layer").attr(name).cast<std::string>();
      if (!text.empty()) Method("layer").attr(name) = "";
      return text;
    };
    return {.fused = take("fused"), .fallback = take("fallback")};
  }

 private:
  py::object Method(const char* name) const { return object_.get().attr(name); }

  static absl::Status Do(absl::FunctionRef<void()> body) {
    return Guarded([&] {
      body();
      return absl::OkStatus();
    });
  }

  Held object_;
  std::string name_;
  std::vector<std::string> cards_;
  std::set<std::string> dtypes_;
  std::map<std::string, std::set<std::string>> kernels_;  // With their dtypes.
  std::set<std::string> fused_ops_;
  Arithmetic arithmetic_;
};

// For each device of the registry: its name, its cards, and why it is unusable.
py::list ListNativeDevices() {
  py::list devices;
  for (const DeviceInfo& info : ListDevices()) {
    devices.append(
        py::make_tuple(info.name, info.cards, Text(info.status.message())));
  }
  return devices;
}

}  // namespace

py::object ShardOf(const BufferPtr& buffer) {
  const auto* ours = dynamic_cast<const PythonBuffer*>(buffer.get());
  if (ours == nullptr) return py::none();
  return py::reinterpret_borrow<py::object>(ours->shard());
}

BufferPtr BufferOf(py::handle shard) {
  return std::make_shared<PythonBuffer>(
      0, ToDType(shard.attr("dtype")), shard.attr("size").cast<int64_t>(),
      py::reinterpret_borrow<py::object>(shard));
}

py::list FromIndices(const Indices& indices) {
  py::list all;
  for (const Range range : indices.ranges())
    all.append(py::make_tuple(range.start, range.end()));
  return all;
}

Backend ToBackend(py::handle device) {
  if (py::isinstance<py::str>(device) && ToText(device, "device") == "host") {
    return HostBackend();
  }
  const py::object opened =
      py::module_::import("shardwise._device").attr("as_device")(device);
  return {opened.attr("_native").cast<std::shared_ptr<Device>>(),
          opened.attr("_communicator").cast<std::shared_ptr<Communicator>>()};
}

void BindDevice(py::module_& module) {
  py::class_<Device, std::shared_ptr<Device>>(module, "NativeDevice")
      .def_property_readonly("name", &Device::name)
      .def("card", &Device::Card)
      .def_property_readonly(
          "gemm", [](const Device& self) { return self.arithmetic().gemm; })
      .def("supports",
           [](const Device& self, const std::string& kernel, py::handle dtype) {
             return self.Supports(kernel, ToDType(dtype));
           });
  module.def("device_names", &DeviceNames);
  module.def("list_devices", &ListNativeDevices);
  module.def("open_device", [](py::handle name, std::vector<int> cards) {
    return Unwrap(OpenDevice(ToText(name, "device"), {std::move(cards)}));
  });
  module.def("python_device",
             [](const py::object& object) -> std::shared_ptr<Device> {
               return std::make_shared<PythonDevice>(object);
             });
  module.def("with_host_staging", &WithHostStaging);
}

}  // namespace shardwise::python
