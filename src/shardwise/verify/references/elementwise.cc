// References for the elementwise ops and their gradients.
#include <algorithm>
#include <cmath>

#include "shardwise/verify/references/activation.h"
#include "shardwise/verify/references/pointwise.h"

namespace shardwise::elementwise_references {
namespace {

using namespace pointwise;  // NOLINT(*-using-namespace)

Dual Gated(const Arguments& a) { return a.x * Sigmoid(a.x) * a.y; }

Dual Gelu(const Arguments& a) {
  const Activated at =
      Activate(a.call.attr<bool>("approximate") ? Activation::kGeluTanh
                                                : Activation::kGelu,
               a.x.value, a.call);
  return Chain(at.value, a.x, at.slope);
}

Dual Softplus(const Arguments& a) {
  const Dual z = a.x * a.attr("beta");
  if (z > a.attr("threshold")) return a.x;
  return (z > 0 ? z + log1p(exp(-z)) : log1p(exp(z))) / a.attr("beta");
}

Dual Clip(const Arguments& a) {
  const double min = a.attr("min", -HUGE_VAL);
  const double max = a.attr("max", HUGE_VAL);
  return a.x < min ? min : a.x > max ? max : a.x;
}

Dual Power(const Arguments& a) {
  const Dual y = a.call.input("y") != nullptr ? a.y : a.attr("y");
  if (IsFloat(a.dtype())) return pow(a.x, y);
  if (y < 0) return abs(a.x) == 1 ? pow(a.x, y) : 0;
  uint64_t power = 1;
  for (int bit = 62; bit >= 0; --bit) {
    power *= power;
    if ((static_cast<int64_t>(y.value) >> bit & 1) != 0)
      power *= static_cast<int64_t>(a.x.value);
  }
  return static_cast<double>(a.dtype() == DType::kInt64
                                 ? static_cast<int64_t>(power)
                                 : static_cast<int32_t>(power));
}

// A negative float has whole powers only.
Domain Bases(const OpCall& call, absl::string_view input) {
  const auto fraction = GetAttr<double>(call.attrs, "y");
  const bool is_whole =
      !IsFloat(DTypeOf(call, "x")) ||
      (call.FindTensor("y") == kAbsent && fraction == std::trunc(fraction));
  return {input == "x" && !is_whole ? Domain::kNonNegative : Domain::kAny};
}

// The quotient of the two as they are, not of their rounded ratio.
Dual Rest(const Arguments& a) {
  double rest = std::fmod(a.x.value, a.y.value);
  double quotient = std::round((a.x.value - rest) / a.y.value);
  if (rest != 0 && (a.x < 0) != (a.y < 0)) {
    rest += a.y.value;
    quotient -= 1;
  }
  return Chain(rest, a.x, 1, a.y, -quotient);
}

Dual Floored(const Arguments& a) {
  return a.y == 0 ? a.x.value / a.y.value : -Rest(a).slopes[1].value_or(0);
}

// As the op's own arithmetic leaves it, where a jump follows.
double Computed(const Arguments& a, double value) {
  return IsFloat(a.dtype()) && a.dtype() != DType::kFloat64
             ? static_cast<float>(value)
             : value;
}

Dual Truncated(const Arguments& a) {
  return std::trunc(Computed(a, a.x.value / a.y.value));
}

Dual Rounded(const Arguments& a) {
  const double decimals = a.attr("decimals");
  const double unit = Computed(a, std::pow(10, std::abs(decimals)));
  if (decimals < 0) return std::nearbyint(Computed(a, a.x.value / unit)) * unit;
  const double units = Computed(a, a.x.value * unit);
  return std::isinf(units) ? a.x.value : std::nearbyint(units) / unit;
}

// Whether only y is a number.
bool Lacks(const Arguments& a) {
  return std::isnan(a.x.value) && !std::isnan(a.y.value);
}

void AddAll(ReferenceCall& call) {
  Values sum = Values::Zeros(call.inputs()[0].value_or(Values()).shape);
  for (const auto& term : call.inputs()) {
    if (term)
      std::ranges::transform(sum.data, term->data, sum.data.begin(),
                             std::plus());
  }
  call.Set("out", sum);
  for (int64_t i = 0; i < call.attr<int64_t>("num"); ++i)
    call.Set(absl::StrCat("x_grad", i), sum);
}

void LabelSmooth(ReferenceCall& call) {
  const Values* grad = call.input("out_grad");
  const Values* prior = call.input("prior_dist");
  const auto epsilon = call.attr<double>("epsilon");
  Values values = grad != nullptr ? *grad : *call.input("label");
  const int64_t classes = values.shape.back();
  Values prior_grad =
      Values::Zeros(prior != nullptr ? prior->shape : Shape{classes});
  for (int64_t i = 0; double& value : values.data) {
    const int64_t c = i++ % classes;
    prior_grad.data[c] += epsilon * value;
    value *= 1 - epsilon;
    if (grad == nullptr)
      value += epsilon * (prior != nullptr ? prior->data[c]
                                           : 1 / static_cast<double>(classes));
  }
  call.Set(call.call().op->outputs[0], std::move(values));
  call.Set("prior_dist_grad", std::move(prior_grad));
}

template <typename Operator>
Dual Bits(const Arguments& a) {
  return static_cast<double>(Operator()(static_cast<int64_t>(a.x.value),
                                        static_cast<int64_t>(a.y.value)));
}

void Swiglu(ReferenceCall& call) {
  if (call.input("y") != nullptr) return Evaluate(call, Gated);
  const Values& x = *call.input("x");
  const Values* grad = call.input("out_grad");
  Shape shape = x.shape;
  const int64_t half = shape.back() /= 2;
  Values out = Values::Zeros(shape);
  Values x_grad = Values::Zeros(x.shape);
  for (int64_t i = 0; i < std::ssize(out.data); ++i) {
    const int64_t gate = i + i / half * half;
    const Dual point =
        Gated({{x.data[gate], 1, {}}, {x.data[gate + half], {}, 1}, 0, call});
    out.data[i] = point.value;
    if (grad == nullptr) continue;
    x_grad.data[gate] = grad->data[i] * *point.slopes[0];
    x_grad.data[gate + half] = grad->data[i] * *point.slopes[1];
  }
  call.Set("out", std::move(out));
  call.Set("x_grad", std::move(x_grad));
}

// Floats are left unrounded: the tolerance covers the narrower type.
void Cast(ReferenceCall& call) {
  const DType dtype =
      ParseDType(call.attr<std::string>("dtype")).value_or(DType::kFloat64);
  Values values = *call.inputs()[0];
  const auto [least, most] = IntegerRange(dtype);
  const bool clamps = IsFloat(call.call().declaration.tensors[0].dtype);
  for (double& value : values.data) {
    if (dtype == DType::kBool) {
      value = value != 0 ? 1 : 0;
    } else if (!IsFloat(dtype) && clamps) {
      value = std::isnan(value)
                  ? 0
                  : std::clamp<double>(std::trunc(value), least, most);
    }
  }
  call.Set(call.call().op->outputs[0], std::move(values));
}

std::vector<Example> WhereExamples(const Sizes& s, DType /*dtype*/) {
  using Input = Example::Input;
  const Input matrix{{s[0], s[1]}};
  return {{{Input{matrix.shape, DType::kBool}, matrix, Input{Shape()}}},
          {{Input{{s[0], 1}, DType::kBool}, Input{{s[1]}}, Input{{1, s[1]}}}}};
}

std::vector<Example> ScaleExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[0], s[1]}}, {{"scale", -3.0}}),
          Shaped({{s[2]}}, {{"scale", 0.375}, {"bias", 0.5}}),
          Shaped({{}}, {{"bias", 2.0}})};
}

std::vector<Example> CastExamples(const Sizes& s, DType /*dtype*/) {
  std::vector<Example> examples;
  for (const char* dtype :
       {"float64", "float32", "float16", "bfloat16", "int32", "int64", "bool",
        "int8", "uint8", "int16"}) {
    examples.push_back(Shaped({{s[1]}}, {{"dtype", dtype}}));
  }
  return examples;
}

std::vector<Example> GeluExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[0], s[1]}}), Shaped({{s[2]}}, {{"approximate", true}})};
}

std::vector<Example> SoftplusExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[0], s[1]}}),
          Shaped({{s[2]}}, {{"beta", -2.0}, {"threshold", 200.0}})};
}

std::vector<Example> ClipExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[0], s[1]}}, {{"min", int64_t{0}}, {"max", 6.0}}),
          Shaped({{s[2]}}, {{"min", -0.75}}),
          Shaped({{}}, {{"max", int64_t{3}}})};
}

std::vector<Example> PowerExamples(const Sizes& s, DType dtype) {
  std::vector<Example> examples = BinaryExamples(s, dtype);
  examples.back() = Shaped({{s[0], s[1]}}, {{"y", int64_t{3}}});
  examples.push_back(Shaped({{s[2]}}, {{"y", -0.5}}));
  return examples;
}

std::vector<Example> RoundExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[0], s[1]}}), Shaped({{s[2]}}, {{"decimals", int64_t{2}}}),
          Shaped({{s[3]}}, {{"decimals", int64_t{-1}}})};
}

std::vector<Example> AddAllExamples(const Sizes& s, DType /*dtype*/) {
  const Shape row = {s[2]};
  return {Shaped({{s[0], s[1]}, {s[0], s[1]}}),
          Shaped({row, row, row, row, row, row})};
}

std::vector<Example> SmoothExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[0], s[1]}}),
          Shaped({{s[3], s[2]}, {1, s[2]}}, {{"epsilon", 0.25}})};
}

std::vector<Example> SwigluExamples(const Sizes& s, DType dtype) {
  std::vector<Example> examples = BinaryExamples(s, dtype);
  examples.back() = Shaped({{s[0], 2 * s[1]}});
  return examples;
}

References Table() {
  using A = const Arguments&;
  using enum Domain::Kind;
  const Line lines[] = {
      {"add", [](A a) { return a.x + a.y; }, BinaryExamples, true},
      {"subtract", [](A a) { return a.x - a.y; }, BinaryExamples, true},
      {"multiply", [](A a) { return a.x * a.y; }, BinaryExamples, true},
      {"divide", [](A a) { return a.x / a.y; }, BinaryExamples, false, kAny,
       kNonZero},
      {"maximum", [](A a) { return max(a.x, a.y); }, BinaryExamples},
      {"minimum", [](A a) { return min(a.x, a.y); }, BinaryExamples},
      {"where", [](A a) { return a.condition != 0 ? a.x : a.y; }, WhereExamples,
       true},
      {"scale", [](A a) { return a.x * a.attr("scale") + a.attr("bias"); },
       ScaleExamples},
      // Small integers often tie, which is where these differ.
      {"equal", [](A a) { return Dual(a.x == a.y); }, BinaryExamples, true},
      {"not_equal", [](A a) { return Dual(a.x != a.y); }, BinaryExamples, true},
      {"less_than", [](A a) { return Dual(a.x < a.y); }, BinaryExamples, true},
      {"less_equal", [](A a) { return Dual(a.x <= a.y); }, BinaryExamples,
       true},
      {"greater_than", [](A a) { return Dual(a.x > a.y); }, BinaryExamples,
       true},
      {"greater_equal", [](A a) { return Dual(a.x >= a.y); }, BinaryExamples,
       true},
      {"relu", [](A a) { return a.x <= 0 ? 0 : a.x; }},
      {"gelu", Gelu, GeluExamples},
      {"silu", [](A a) { return a.x * Sigmoid(a.x); }},
      {"sigmoid", [](A a) { return Sigmoid(a.x); }},
      {"tanh", [](A a) { return tanh(a.x); }},
      {"exp", [](A a) { return exp(a.x); }},
      {"expm1", [](A a) { return expm1(a.x); }},
      {"square", [](A a) { return a.x * a.x; }},
      {"abs", [](A a) { return abs(a.x); }},
      {"erf", [](A a) { return erf(a.x); }},
      {"softplus", Softplus, SoftplusExamples},
      {"clip", Clip, ClipExamples},
      {"floor_divide", Floored, BinaryExamples, false, kAny, kNonZero},
      {"remainder", Rest, BinaryExamples, false, kAny, kNonZero},
      {"trunc_divide", Truncated, BinaryExamples, false, kAny, kNonZero},
      {.op = "div_scale",
       .value = [](A a) { return a.x / a.attr("scale"); },
       .attrs = {{"scale", -3.0}}},
      {"assign", [](A a) { return a.x; }, UnaryExamples, true},
      {"floor", [](A a) { return Dual(std::floor(a.x.value)); }},
      {"ceil", [](A a) { return Dual(std::ceil(a.x.value)); }},
      {"trunc", [](A a) { return Dual(std::trunc(a.x.value)); }},
      {"round", Rounded, RoundExamples},
      {"sign",
       [](A a) {
         return Dual(a.x > 0 ? 1 : a.x < 0 ? -1 : a.x.value);
       }},
      {"heaviside", [](A a) { return a.x == 0 ? a.y : Dual(a.x > 0); },
       BinaryExamples},
      {"fmax", [](A a) { return a.x < a.y || Lacks(a) ? a.y : a.x; },
       BinaryExamples},
      {"fmin", [](A a) { return a.x > a.y || Lacks(a) ? a.y : a.x; },
       BinaryExamples},
      {"logical_and", [](A a) { return Dual(a.x != 0 && a.y != 0); },
       BinaryExamples},
      {"logical_or", [](A a) { return Dual(a.x != 0 || a.y != 0); },
       BinaryExamples},
      {"logical_xor", [](A a) { return Dual((a.x == 0) != (a.y == 0)); },
       BinaryExamples},
      {"logical_not", [](A a) { return Dual(a.x == 0); }},
      {"bitwise_and", Bits<std::bit_and<>>, BinaryExamples},
      {"bitwise_or", Bits<std::bit_or<>>, BinaryExamples},
      {"bitwise_xor", Bits<std::bit_xor<>>, BinaryExamples},
      {"bitwise_not",
       [](A a) { return (a.dtype() == DType::kBool ? 1 : -1) - a.x; }},
      {.op = "log", .value = [](A a) { return log(a.x); }, .x = kNonNegative},
      {.op = "log1p",
       .value = [](A a) { return log1p(a.x); },
       .x = kNonNegative},
      {.op = "sqrt",
       .value = [](A a) { return pow(a.x, 0.5); },
       .x = kNonNegative},
      {.op = "rsqrt",
       .value = [](A a) { return pow(a.x, -0.5); },
       .x = kNonNegative},
  };
  References table = pointwise::Table(lines);
  AddPair(table, "cast", {Cast, CastExamples}, {Cast});
  const Reference power{[](ReferenceCall& call) { Evaluate(call, Power); },
                        PowerExamples, nullptr, Bases};
  AddPair(table, "pow", power, power);
  AddPair(table, "add_n", {AddAll, AddAllExamples, Exact},
          {AddAll, nullptr, Exact});
  AddPair(table, "label_smooth", {LabelSmooth, SmoothExamples}, {LabelSmooth});
  AddPair(table, "swiglu", {Swiglu, SwigluExamples}, {Swiglu});
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::elementwise_references
