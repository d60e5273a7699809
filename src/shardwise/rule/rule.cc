#include "shardwise/rule/rule.h"

#include <algorithm>
#include <cmath>

#include "shardwise/base/arithmetic.h"

namespace shardwise {
namespace {

FactorSet FactorsOf(const Dims& dims) {
  FactorSet set = 0;
  for (const Dim& dim : dims) {
    for (int factor : dim.factors()) set |= FactorSet{1} << factor;
  }
  return set;
}

// A dim that takes its size from its factors.
constexpr int64_t kUnsized = -1;

}  // namespace

Dims operator+(Dims a, const Dims& b) {
  for (const Dim& dim : b) a.push_back(dim);
  return a;
}

Dims Merged(const Dims& dims, int64_t size) {
  Dim merged{.size = size < 0 && dims.empty() ? 1 : size};
  for (const Dim& dim : dims) {
    for (uint8_t factor : dim.factors()) {
      if (merged.num_factors == merged.factor_ids.size()) break;
      merged.factor_ids[merged.num_factors++] = factor;
    }
  }
  return {merged};
}

Dims Unsplit(int64_t size) { return {Dim{.size = size}}; }

Dims Sectioned(const Dims& factor, absl::Span<const int64_t> sections) {
  Dims dims = Merged(factor, 0);
  dims[0].own = true;
  for (const int64_t size : sections)
    dims[0].size = SaturatingAdd(dims[0].size, size);
  if (sections.size() > 1) dims[0].blocks = Blocks::Sections(sections);
  return dims;
}

Dims Windowed(const Dims& factor, int64_t size, const Window& window) {
  Dims dims = Sectioned(factor, {size});
  dims[0].blocks = Blocks::Of(window);
  return dims;
}

StageBuilder& StageBuilder::Terms(
    std::initializer_list<std::initializer_list<Tensor>> terms) {
  for (const auto& term : terms) Term(term);
  return *this;
}

StageBuilder& StageBuilder::Term(absl::Span<const Tensor> product) {
  TensorIds ids;
  for (Tensor tensor : product) {
    if (tensor) ids.push_back(tensor.id);
  }
  if (!ids.empty()) stage().terms.push_back(std::move(ids));
  return *this;
}

StageBuilder& StageBuilder::ReducedBy(Reduce reduce) {
  stage().reduce = reduce;
  return *this;
}

StageBuilder& StageBuilder::Moves() {
  stage().moves = true;
  return *this;
}

StageBuilder& StageBuilder::Views() {
  stage().is_view = true;
  return Moves().Flops(0);
}

StageBuilder& StageBuilder::RisesWith(Tensor input,
                                      std::optional<Reduce> only) {
  stage().only_extreme = only;
  if (input) stage().rising.push_back(input.id);
  return *this;
}

StageBuilder& StageBuilder::FallsWith(Tensor input) {
  if (input) stage().falling.push_back(input.id);
  return *this;
}

StageBuilder& StageBuilder::Diverges() {
  stage().diverges = true;
  return *this;
}

StageBuilder& StageBuilder::As(DType dtype) {
  declaration_.tensors[stage().output].dtype = dtype;
  return *this;
}

StageBuilder& StageBuilder::Constants(absl::Span<const double> constants) {
  stage().constants.assign(constants.begin(), constants.end());
  return *this;
}

StageBuilder& StageBuilder::Flops(double flops, Band band) {
  stage().flops = flops;
  stage().band = band;
  return *this;
}

StageBuilder& StageBuilder::ForEachPart(const Dims& factor, int64_t size) {
  TensorDecl& tensor = declaration_.tensors[stage().output];
  tensor.per_part = factor[0].label();
  for (Dim& dim : tensor.dims) {
    if (dim.label() == tensor.per_part) dim.size = size;
  }
  return *this;
}

StageBuilder& StageBuilder::OnlyIfSplit() {
  stage().optional = true;
  return *this;
}

StageBuilder& StageBuilder::MergingBy(absl::string_view kernel) {
  stage().merging_kernel = std::string(kernel);
  return *this;
}

Rule::Rule(const Specs& inputs, OpCall& call)
    : inputs_(inputs), call_(call), declaration_(call.declaration) {
  declaration_.inputs.assign(std::max(inputs.size(), call.op->inputs.size()),
                             kAbsent);
  declaration_.outputs.assign(call.op->outputs.size(), kAbsent);
  declaration_.factors.reserve(4);
  declaration_.tensors.reserve(inputs.size() + call.op->outputs.size() + 1);
  declaration_.stages.reserve(call.op->outputs.size() + 1);
}

int Rule::IndexOf(const std::vector<std::string>& names,
                  absl::string_view name) {
  for (int i = 0; i < std::ssize(names); ++i) {
    absl::string_view declared = names[i];
    if (declared.back() == '?') declared.remove_suffix(1);
    // Names are so short that a call of memcmp would take longer.
    if (std::ranges::equal(declared, name,
                           [](char a, char b) { return a == b; }))
      return i;
  }
  if (!IsVariadic(names)) return -1;
  const absl::StatusOr<size_t> index = OperandIndex(names, name, "");
  return index.ok() ? static_cast<int>(*index) : -1;
}

const TensorSpec* Rule::Find(absl::string_view input) const {
  const int index = IndexOf(call_.op->inputs, input);
  if (index < 0 || index >= num_inputs()) return nullptr;
  const std::optional<TensorSpec>& spec = inputs_[index];
  return spec ? &*spec : nullptr;
}

const Shape& Rule::shape(absl::string_view input) const {
  static const auto* const none = new Shape;
  const TensorSpec* spec = Find(input);
  return spec != nullptr ? spec->shape() : *none;
}

DType Rule::dtype(absl::string_view input) const {
  const TensorSpec* spec = Find(input);
  return spec != nullptr ? spec->dtype() : DType::kFloat32;
}

Shape Rule::ShapeAttr(absl::string_view name) {
  const auto sizes = attr<std::vector<int64_t>>(name);
  Shape shape(sizes.begin(), sizes.end());
  const absl::Status fits = CheckShape(shape, DType::kBool);
  if (fits.ok()) return shape;
  Fail(name, ": ", fits.message());
  return {};
}

DType Rule::DTypeOr(DType fallback) const {
  const auto* name = FindAttr<std::string>(attrs(), "dtype");
  return name != nullptr ? ParseDType(*name).value_or(fallback) : fallback;
}

DType Rule::IndexDType(int64_t count) {
  const DType dtype = DTypeOr(DType::kInt64);
  if (dtype != DType::kInt64 &&
      (dtype != DType::kInt32 || count > IntegerRange(dtype).second))
    Fail("dtype is ", Name(dtype),
         ", but must be int64, or int32 for under 2^31 elements");
  return dtype;
}

void Rule::RequireHeld(absl::string_view name, DType dtype) {
  if (IsFloat(dtype)) return;
  const auto [least, most] = IntegerRange(dtype);
  const auto check = [&, least = least, most = most]<typename T>(T value) {
    bool held = false;
    if constexpr (std::is_integral_v<T>) {
      held = value >= least && value <= most;
    } else {
      held = value == std::trunc(value) &&
             value >= static_cast<double>(least) &&
             value < static_cast<double>(most) + 1;
    }
    if (!held)
      Fail(name, " has ", AttrText(value), ", which ", Name(dtype),
           " does not hold");
  };
  if (const auto* value = FindAttr<int64_t>(attrs(), name)) check(*value);
  if (const auto* value = FindAttr<double>(attrs(), name)) check(*value);
  for (const int64_t value : attr<std::vector<int64_t>>(name)) check(value);
  for (const double value : attr<std::vector<double>>(name)) check(value);
}

void Rule::Reaches(const Dims& dims, int64_t distance) {
  const int64_t length = std::abs(std::max(distance, -kSaturated));
  for (const Dim& dim : dims) {
    if (dim.label() >= 0)
      declaration_.factors[dim.label()].least = SaturatingAdd(length, length);
  }
}

Dims Rule::Factor(absl::string_view name, int64_t size) {
  std::vector<shardwise::Factor>& factors = declaration_.factors;
  if (factors.size() == kMaxFactors) {
    Fail("the rule is past the limit of ", kMaxFactors, " factors");
    return Unsplit(1);
  }
  const auto id = static_cast<uint8_t>(factors.size());
  factors.push_back({.name = std::string(name), .size = size});
  Dims dims(1);
  dims[0].size = kUnsized;
  dims[0].num_factors = 1;
  dims[0].factor_ids[0] = id;
  return dims;
}

Dims Rule::WholeFactor(absl::string_view name, int64_t size) {
  Dims dims = Factor(name, size);
  declaration_.factors.back().whole = true;
  return dims;
}

Dims Rule::Factors(absl::string_view stem, int count) {
  if (count == 1) return Factor(stem);
  Dims dims;
  for (int i = 0; i < count; ++i) {
    dims.push_back(Factor(absl::StrCat(stem, i))[0]);
  }
  return dims;
}

Dims Rule::BroadcastFactors(absl::string_view stem, int count) {
  Dims dims = Factors(stem, count);
  broadcast_factors_ |= FactorsOf(dims);
  return dims;
}

Dims Rule::SizedFactors(absl::string_view stem, const Shape& shape) {
  if (shape.size() == 1) return Factor(stem, shape[0]);
  Dims dims;
  for (size_t i = 0; i < shape.size(); ++i) {
    dims.push_back(Factor(absl::StrCat(stem, i), shape[i])[0]);
  }
  return dims;
}

Dims Rule::Grouped(const Dims& groups, absl::string_view name, int64_t size) {
  const Dims members = Factor(name, size);
  declaration_.factors.back().within = groups[0].label();
  return Merged(groups + members);
}

Dims Rule::BroadcastFrom(absl::string_view name, const Shape& shape,
                         const Dims& dims) {
  Shape target;
  for (const Dim& dim : dims) target.push_back(Count({dim}));
  Dims result;
  auto d = std::ssize(dims) - std::ssize(shape);
  for (int64_t size : shape) {
    if (d < 0 || (size != 1 && !Agree(size, target[d]))) {
      Fail(name, " ", ShapeText(shape), " does not broadcast to ",
           ShapeText(target));
      return {};
    }
    result.push_back(size == target[d] ? dims[d] : Dim());
    ++d;
  }
  return result;
}

Tensor Rule::Input(absl::string_view name, const Dims& dims) {
  return Bind(name, dims, /*broadcasts=*/false);
}

Tensor Rule::ShapeInput(absl::string_view name, const Dims& dims) {
  const Tensor tensor = Input(name, dims);
  if (tensor) declaration_.tensors[tensor.id].is_shape_only = true;
  return tensor;
}

Tensor Rule::BroadcastInput(absl::string_view name, const Dims& dims) {
  absl::Span<const Dim> kept = dims;
  while (std::ssize(kept) > num_dims(name) &&
         HasFactor(broadcast_factors_, kept[0].label())) {
    kept.remove_prefix(1);
  }
  return Bind(name, kept, /*broadcasts=*/true);
}

Tensor Rule::Bind(absl::string_view name, absl::Span<const Dim> dims,
                  bool broadcasts) {
  const int index = IndexOf(call_.op->inputs, name);
  if (index < 0 || index >= num_inputs()) return {};
  const std::optional<TensorSpec>& spec = inputs_[index];
  if (!spec) return {};
  const int id = static_cast<int>(declaration_.tensors.size());
  declaration_.inputs[index] = id;
  TensorDecl& tensor = declaration_.tensors.emplace_back();
  tensor.name = std::string(name);
  tensor.dtype = spec->dtype();
  if (dims.size() != spec->shape().size()) {
    Fail(name, " has shape ", ShapeText(spec->shape()), ", but must have ",
         dims.size(), dims.size() == 1 ? " dim" : " dims");
    return {id};
  }
  for (const Dim& dim : dims) tensor.dims.push_back(dim);
  for (int d = 0; d < std::ssize(dims); ++d) {
    Dim& dim = tensor.dims[d];
    const int64_t declared = std::exchange(dim.size, spec->shape()[d]);
    if (declared != kUnsized && !Agree(declared, dim.size)) {
      Fail("dim ", d, " of ", name, " has size ", dim.size, ", but must have ",
           declared);
    } else if (declared == kUnsized && dim.num_factors == 1) {
      BindDim(tensor, d, broadcasts);
    } else if (declared == kUnsized) {
      BindCompoundDim(tensor, d);
    }
  }
  return {id};
}

void Rule::BindDim(TensorDecl& tensor, int d, bool broadcasts) {
  Dim& dim = tensor.dims[d];
  const int id = dim.label();
  int64_t& size = declaration_.factors[id].size;
  if (size < 0) size = dim.size;
  if (size == dim.size || !broadcasts || !HasFactor(broadcast_factors_, id) ||
      (dim.size != 1 && size != 1)) {
    if (!Agree(size, dim.size)) FailOnMismatch(tensor, d);
    return;
  }
  // Whichever inputs have 1 here are broadcast, earlier ones too.
  if (size == 1) size = dim.size;
  for (TensorDecl& input : declaration_.tensors) {
    for (Dim& other : input.dims) {
      if (other.label() == id && other.size == 1) other.num_factors = 0;
    }
  }
}

void Rule::BindCompoundDim(const TensorDecl& tensor, int d) {
  const Dim& dim = tensor.dims[d];
  int64_t known = 1;
  shardwise::Factor* unknown = nullptr;
  for (int id : dim.factors()) {
    shardwise::Factor& factor = declaration_.factors[id];
    if (factor.size < 0 && unknown != nullptr) {
      Fail("dim ", d, " of ", tensor.name, " cannot give the sizes of both ",
           unknown->name, " and ", factor.name);
    }
    if (factor.size < 0) unknown = &factor;
    if (factor.size >= 0) known = SaturatingMultiply(known, factor.size);
  }
  if (unknown != nullptr) unknown->size = known > 0 ? dim.size / known : 0;
  if (unknown != nullptr ? !IsMultiple(dim.size, known)
                         : !Agree(known, dim.size)) {
    Fail("dim ", d, " of ", tensor.name, " has size ", dim.size,
         unknown != nullptr ? ", which is not a multiple of " : ", not ",
         known);
  }
}

void Rule::FailOnMismatch(const TensorDecl& tensor, int d) {
  const int id = tensor.dims[d].label();
  const shardwise::Factor& factor = declaration_.factors[id];
  const auto has = [&](const TensorDecl& holder, int64_t size, int dim) {
    return absl::StrCat(holder.name, " has ", factor.name, "=", size, " (dim ",
                        dim, ")");
  };
  const std::string found = has(tensor, tensor.dims[d].size, d);
  for (const TensorDecl& other : declaration_.tensors) {
    for (int e = 0; e < std::ssize(other.dims); ++e) {
      if (other.dims[e].label() == id && other.dims[e].size == factor.size) {
        Fail(has(other, factor.size, e), " but ", found);
      }
    }
  }
  Fail(found, " but ", factor.name, " must be ", factor.size);
}

StageBuilder Rule::Stage(absl::string_view kernel,
                         absl::Span<const Tensor> inputs,
                         absl::string_view name, const Dims& dims) {
  const int index = static_cast<int>(declaration_.stages.size());
  shardwise::Stage& stage = declaration_.stages.emplace_back();
  stage.kernel = std::string(kernel);
  for (Tensor input : inputs) stage.inputs.push_back(input.id);
  stage.output = static_cast<int>(declaration_.tensors.size());

  TensorDecl& tensor = declaration_.tensors.emplace_back();
  tensor.name = std::string(name);
  if (!inputs.empty() && inputs[0]) {
    tensor.dtype = declaration_.tensors[inputs[0].id].dtype;
  }
  tensor.dims = dims;
  for (Dim& dim : tensor.dims) dim.size = Count({dim});
  tensor.producer = index;
  Output(name, {stage.output});
  return {declaration_, index};
}

void Rule::Output(absl::string_view name, Tensor tensor) {
  const int index = IndexOf(call_.op->outputs, name);
  if (index < 0) return;
  TensorIds& outputs = declaration_.outputs;
  if (index >= std::ssize(outputs)) outputs.resize(index + 1, kAbsent);
  outputs[index] = tensor.id;
}

Dims Rule::DimsOf(Tensor tensor) const {
  return tensor ? declaration_.tensors[tensor.id].dims : Dims();
}

int64_t Rule::Count(const Dims& dims) const {
  int64_t count = 1;
  for (const Dim& dim : dims) {
    if (dim.size != kUnsized) {
      count = SaturatingMultiply(count, dim.size);
      continue;
    }
    for (int id : dim.factors()) {
      const int64_t size = declaration_.factors[id].size;
      count = SaturatingMultiply(count, std::max<int64_t>(size, 0));
    }
  }
  return count;
}

int Rule::Axis(absl::string_view name, int64_t axis, int num_dims) {
  if (axis >= -num_dims && axis < num_dims) {
    return static_cast<int>(axis < 0 ? axis + num_dims : axis);
  }
  Fail(name, "=", axis, " names no dim of a tensor with ", num_dims, " dims",
       num_dims > 0 ? absl::StrCat("; use ", -num_dims, " to ", num_dims - 1)
                    : "");
  return 0;
}

DimSet Rule::Axes(absl::string_view name, int num_dims) {
  DimSet set = 0;
  for (int64_t axis : attr<std::vector<int64_t>>(name)) {
    const int d = Axis(name, axis, num_dims);
    if (HasDim(set, d)) Fail(name, " names dim ", d, " twice");
    set |= DimSet{1} << d;
  }
  return set;
}

bool Rule::Agree(int64_t a, int64_t b) {
  if (ok() && a == b) ++clash_.agreed;
  if (ok() && a != b) clash_ = {clash_.agreed, a, b};
  return a == b;
}

bool Rule::IsMultiple(int64_t size, int64_t of) {
  if (of == 0) return Agree(size, 0);
  return Agree(size, size % of == 0
                         ? size
                         : SaturatingMultiply(size, SaturatingAdd(of, of)));
}

void Rule::SameDType(std::initializer_list<Tensor> tensors) {
  const Tensor first = *tensors.begin();
  for (Tensor tensor : tensors) {
    if (!first || !tensor) continue;
    const TensorDecl& a = declaration_.tensors[first.id];
    const TensorDecl& b = declaration_.tensors[tensor.id];
    if (a.dtype != b.dtype) {
      Fail(a.name, " is ", Name(a.dtype), " but ", b.name, " is ",
           Name(b.dtype), "; give them one dtype");
    }
  }
}

void Rule::RequireDType(Tensor tensor, DType dtype) {
  if (!tensor || declaration_.tensors[tensor.id].dtype == dtype) return;
  const TensorDecl& declared = declaration_.tensors[tensor.id];
  Fail(declared.name, " is ", Name(declared.dtype), ", but must be ",
       Name(dtype));
}

void Rule::RequireFloat(Tensor tensor) {
  if (!tensor || IsFloat(declaration_.tensors[tensor.id].dtype)) return;
  const TensorDecl& declared = declaration_.tensors[tensor.id];
  Fail(declared.name, " is ", Name(declared.dtype),
       ", but must be float64, float32, float16 or bfloat16");
}

void Rule::RequireNumber(Tensor tensor) {
  if (!tensor || declaration_.tensors[tensor.id].dtype != DType::kBool) return;
  Fail(declaration_.tensors[tensor.id].name,
       " is bool, but must be a float or an integer type");
}

void Rule::RequireIndex(Tensor tensor) {
  if (!tensor) return;
  const TensorDecl& declared = declaration_.tensors[tensor.id];
  if (declared.dtype == DType::kInt32 || declared.dtype == DType::kInt64)
    return;
  Fail(declared.name, " is ", Name(declared.dtype),
       ", but must be int32 or int64");
}

absl::Status Rule::Finish() {
  for (int i = 0; i < num_inputs(); ++i) {
    if (inputs_[i] && declaration_.inputs[i] == kAbsent) {
      Fail("input ", OperandName(call_.op->inputs, i),
           " has no use in this call; leave it out");
    }
  }
  FactorSet whole = 0;
  for (int f = 0; f < std::ssize(declaration_.factors); ++f) {
    const shardwise::Factor& factor = declaration_.factors[f];
    if (factor.size < 0)
      Fail("no input gives the size of factor ", factor.name);
    if (factor.whole) whole |= FactorSet{1} << f;
  }
  SW_RETURN_IF_ERROR(status_);
  for (const auto& [ids, listed] :
       {std::pair(&declaration_.inputs, call_.op->listed_inputs),
        {&declaration_.outputs, call_.op->listed_outputs}}) {
    while (ids->size() > listed && ids->back() == kAbsent) ids->pop_back();
  }
  for (TensorDecl& tensor : declaration_.tensors) {
    tensor.factors = FactorsOf(tensor.dims);
  }
  for (shardwise::Stage& stage : declaration_.stages) {
    const TensorDecl& output = declaration_.tensors[stage.output];
    const absl::Status fits = CheckShape(output.shape(), output.dtype);
    if (!fits.ok()) return WithContext(fits, output.name);
    stage.factors = output.factors;
    for (int id : stage.inputs) {
      if (id == kAbsent) continue;
      declaration_.tensors[id].consumed = true;
      stage.factors |= declaration_.tensors[id].FactorsAsRead();
    }
    stage.reduced = stage.factors & ~output.factors & ~whole;
  }
  return absl::OkStatus();
}

}  // namespace shardwise
