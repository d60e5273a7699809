// Ops without inputs. Each rank makes its own shard, so any layout is free.
#include <cfloat>
#include <cmath>

#include "shardwise/rule/entry.h"

namespace shardwise::creation_rules {
namespace {

using Ints = std::vector<int64_t>;
using Floats = std::vector<double>;

StageBuilder Make(Rule& r, const Shape& shape, DType dtype) {
  const absl::Status fits = CheckShape(shape, dtype);
  if (!fits.ok()) r.Fail("out: ", fits.message());
  return r
      .Stage(r.op(), {}, "out", r.SizedFactors("d", r.ok() ? shape : Shape()))
      .As(dtype)
      .Flops(0);
}

const Kernel kFull("full", [](Scope& s) { return s.Scalar("fill_value"); });

void Full(Rule& r) {
  const bool is_flag = FindAttr<bool>(r.attrs(), "fill_value") != nullptr;
  const DType dtype = r.DTypeOr(is_flag ? DType::kBool : DType::kFloat32);
  r.RequireHeld("fill_value", dtype);
  StageBuilder out = Make(r, r.ShapeAttr("shape"), dtype);
  if (!IsFinite(r.attr<double>("fill_value"), dtype)) out.Diverges();
}

struct Steps {
  expr::Number start;
  expr::Number end;
  expr::Number step;
};

// As in Python, a lone number is the end.
Steps StepsOf(const Attrs& attrs) {
  const auto get = [&](const char* name) {
    return ScalarOf(attrs, name).value_or(expr::Number());
  };
  if (!ScalarOf(attrs, "end")) return {{}, get("start"), get("step")};
  return {get("start"), get("end"), get("step")};
}

// Floats come from the host, so that each is rounded once.
const Kernel kArange("arange", [](Scope& s) {
  const auto [start, end, step] = StepsOf(s.attrs());
  const Label label = s.label(Scope::kResult, 0);
  const DType dtype = s.tensor(Scope::kResult).dtype;
  if (!IsFloat(dtype))
    return s.Position({label}) * Given(step.whole) + Given(start.whole);
  Floats values;
  for (const int64_t i : s.Read(s.Position({label}), {label}))
    values.push_back(start.real + static_cast<double>(i) * step.real);
  return s.Table({label}, dtype, values);
});

void Arange(Rule& r) {
  const auto is_float = [&](const char* name) {
    return FindAttr<double>(r.attrs(), name) != nullptr;
  };
  const bool has_float =
      is_float("start") || is_float("end") || is_float("step");
  const DType dtype = r.DTypeOr(has_float ? DType::kFloat32 : DType::kInt64);
  const auto [start, end, step] = StepsOf(r.attrs());
  if (!std::isfinite(end.real - start.real) || !std::isfinite(step.real) ||
      step.real == 0)
    return r.Fail("start, end and step must be finite, and step must not be 0");
  double count = std::ceil((end.real - start.real) / step.real);
  // As in Paddle, the bounds and the step are first of the result's kind.
  if (has_float && IsFloat(dtype) && dtype != DType::kFloat64) {
    const auto narrow = [](double value) {
      return static_cast<float>(std::clamp<double>(value, -FLT_MAX, FLT_MAX));
    };
    if (narrow(step.real) != 0 &&
        std::isfinite(narrow(end.real) - narrow(start.real)))
      count = std::ceil((narrow(end.real) - narrow(start.real)) /
                        narrow(step.real));
  } else if (has_float && !IsFloat(dtype)) {
    count = std::ceil((std::trunc(end.real) - start.real) / step.real);
  } else if (!has_float) {
    const __int128 span = static_cast<__int128>(end.whole) - start.whole;
    const __int128 steps =
        (span + step.whole - (step.whole > 0 ? 1 : -1)) / step.whole;
    count = static_cast<double>(steps);
  }
  count = std::clamp(count, 0.0, 0x1p62);
  const auto [least, most] = IntegerRange(dtype);
  const auto is_held = [&, least = least, most = most](double index) {
    const long double value =
        start.whole + static_cast<long double>(index) * step.whole;
    return value >= least && value <= most;
  };
  if (!IsFloat(dtype) && count > 0 &&
      (start.real != std::trunc(start.real) ||
       step.real != std::trunc(step.real) || !is_held(0) ||
       !is_held(count - 1))) {
    r.Fail(Name(dtype), " does not hold every value from ", start.real, " to ",
           end.real, " in steps of ", step.real);
  }
  Make(r, {static_cast<int64_t>(count)}, dtype);
}

void ResizeArange(const Declaration& wanted, const OpCall& before,
                  Attrs& attrs) {
  const auto [start, end, step] = StepsOf(attrs);
  const TensorDecl& out = wanted.tensors[0];
  const int64_t size = out.dims[0].size;
  if (size == before.declaration.tensors[0].dims[0].size) return;
  SetAttr(attrs, "dtype", std::string(Name(out.dtype)));
  if (IsFloat(out.dtype)) {
    SetAttr(attrs, "start", start.real);
    SetAttr(attrs, "end",
            start.real + (static_cast<double>(size) - 0.5) * step.real);
  } else {
    SetAttr(attrs, "start", start.whole);
    SetAttr(attrs, "end", start.whole + size * step.whole);
  }
}

// A table holds doubles, so an int64 goes in two halves.
const Kernel kAssignValue("assign_value", [](Scope& s) {
  const Labels& labels = s.labels(Scope::kResult);
  const DType dtype = s.tensor(Scope::kResult).dtype;
  const auto* ints = FindAttr<Ints>(s.attrs(), "values");
  const auto* floats = FindAttr<Floats>(s.attrs(), "values");
  const bool halves = ints != nullptr && dtype == DType::kInt64;
  Floats low;
  Floats high;
  for (const int64_t i : s.Read(s.Position(labels), labels)) {
    if (halves) high.push_back(static_cast<double>((*ints)[i] >> 32));
    low.push_back(ints == nullptr
                      ? (*floats)[i]
                      : static_cast<double>(halves ? (*ints)[i] & 0xFFFFFFFF
                                                   : (*ints)[i]));
  }
  const Expr table = s.Table(labels, dtype, low);
  return halves ? s.Table(labels, dtype, high) * (int64_t{1} << 32) + table
                : table;
});

void AssignValue(Rule& r) {
  const Shape shape = r.ShapeAttr("shape");
  const auto* ints = FindAttr<Ints>(r.attrs(), "values");
  const auto* floats = FindAttr<Floats>(r.attrs(), "values");
  const int64_t count =
      ints != nullptr ? std::ssize(*ints) : std::ssize(*floats);
  if (count != NumElements(shape))
    return r.Fail("values has ", count, " numbers, but shape ",
                  ShapeText(shape), " has ", NumElements(shape), " elements");
  if (count > kMaxConstantValues)
    return r.Fail("values has ", count, " numbers, past the limit of ",
                  kMaxConstantValues, "; make the tensor an input");
  const DType dtype =
      r.DTypeOr(ints != nullptr ? DType::kInt64 : DType::kFloat32);
  r.RequireHeld("values", dtype);
  StageBuilder out = Make(r, shape, dtype);
  const auto is_finite = [&](double value) { return IsFinite(value, dtype); };
  if (floats != nullptr && !std::ranges::all_of(*floats, is_finite))
    out.Diverges();
}

// It keeps the corner at which all indices are low.
void ResizeValues(const Declaration& wanted, const OpCall& before,
                  Attrs& attrs) {
  const Shape from = before.declaration.tensors[0].shape();
  const Shape to = wanted.tensors[0].shape();
  const Shape strides = DenseStrides(from);
  const auto crop = [&]<typename List>(const List* values) {
    if (values == nullptr || from == to) return;
    List kept(NumElements(to));
    for (int64_t i = 0; i < std::ssize(kept); ++i) {
      int64_t place = 0;
      for (int64_t rest = i, d = std::ssize(to); d-- > 0; rest /= to[d])
        place += rest % to[d] % from[d] * strides[d];
      kept[i] = (*values)[place];
    }
    SetAttr(attrs, "values", kept);
  };
  crop(FindAttr<Ints>(before.attrs, "values"));
  crop(FindAttr<Floats>(before.attrs, "values"));
}

const AttrDef kShape{
    .name = "shape", .type = AttrType::kShape, .required = true};
const AttrDef kDType{.name = "dtype", .type = AttrType::kDType};

const Family kOps(
    "Ops without inputs",
    {
        Entry("full", "", "out", Full,
              {kShape,
               {.name = "fill_value",
                .type = AttrType::kScalar,
                .required = true},
               kDType})
            .ATen("full.default")
            .Note("float32 by default, or bool for a bool."),
        Entry("arange", "", "out", Arange,
              {{"start", AttrType::kScalar, int64_t{0}},
               {"end", AttrType::kScalar},
               {"step", AttrType::kScalar, int64_t{1}},
               kDType})
            .Resized(ResizeArange)
            .ATen("arange.start_step arange.start arange.default")
            .Note("Without `end` it runs from 0 to `start`. int64 by default, "
                  "or float32 if a bound or the step is a float."),
        Entry("assign_value", "", "out", AssignValue,
              {kShape,
               {.name = "values", .type = AttrType::kScalars, .required = true},
               kDType})
            .Resized(ResizeValues)
            .Note("A constant of up to 2^24 `values`, row-major."),
    });

}  // namespace
}  // namespace shardwise::creation_rules
