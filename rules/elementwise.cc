// Arithmetic and comparisons element by element, with NumPy's broadcasting. A
// gradient sums over the factors along which its operand was broadcast.
#include <algorithm>
#include <cmath>

#include "rules/formulas.h"
#include "shardwise/rule/entry.h"
#include "shardwise/rule/gradient.h"

namespace shardwise::elementwise_rules {
namespace {

// x and y, and the dims that they broadcast to.
struct Pair {
  Tensor x;
  Tensor y;
  Dims out;
};

Pair Operands(Rule& r, int least_dims = 0) {
  const Dims out = r.BroadcastFactors(
      "d", std::max({r.num_dims("x"), r.num_dims("y"), least_dims}));
  const Tensor x = r.BroadcastInput("x", out);
  const Tensor y = r.BroadcastInput("y", out);
  r.SameDType({x, y});
  return {x, y, out};
}

Pair Numbers(Rule& r) {
  Pair pair = Operands(r);
  r.RequireNumber(pair.x);
  return pair;
}

Pair Floats(Rule& r) {
  Pair pair = Operands(r);
  r.RequireFloat(pair.x);
  return pair;
}

Tensor OutGrad(Rule& r, const Pair& pair) {
  const Tensor grad = r.Input("out_grad", pair.out);
  r.SameDType({pair.x, grad});
  return grad;
}

// For a gradient that needs no more of the forward operands than their shapes.
std::pair<Tensor, Dims> LoneOutGrad(Rule& r) {
  const Dims out = r.Factors("d", r.num_dims("out_grad"));
  const Tensor grad = r.Input("out_grad", out);
  r.RequireNumber(grad);
  return {grad, out};
}

Dims OperandDims(Rule& r, absl::string_view attr, const Dims& out) {
  return r.BroadcastFrom(attr, r.ShapeAttr(attr), out);
}

const Kernel kAdd("add", [](Expr x, Expr y, Expr z) { return x + y + z; });
const Kernel kSubtract("subtract", [](Expr x, Expr y) { return x - y; });

void Add(Rule& r) {
  const auto [x, y, out] = Numbers(r);
  StageBuilder stage = r.Stage(r.op(), {x, y}, "out", out).Terms({{x}, {y}});
  // An integer's limits, which stand in for infinity, would wrap.
  if (!IsFloat(r.dtype("x"))) return;
  stage.RisesWith(x);
  r.op() == "add" ? stage.RisesWith(y) : stage.FallsWith(y);
}

void AddGrad(Rule& r) {
  const auto [grad, out] = LoneOutGrad(r);
  r.Stage("sum", {grad}, "x_grad", OperandDims(r, "x_shape", out))
      .Terms({{grad}});
  const bool adds = r.op() == "add_grad";
  StageBuilder y_grad = r.Stage(adds ? "sum" : "scale", {grad}, "y_grad",
                                OperandDims(r, "y_shape", out));
  y_grad.Terms({{grad}});
  if (!adds) y_grad.Constants({-1, 0});
}

// A few terms at a time, as many as one loop reads.
const Kernel kAddAll("add_n", [](Scope& s) {
  Expr sum = s[0];
  for (int i = 1; i < s.num_inputs(); ++i)
    sum = (i % 4 == 0 ? s.Keep(sum) : sum) + s[i];
  return sum;
});

void AddAll(Rule& r) {
  const Dims dims = r.Factors("d", r.num_dims("x0"));
  std::vector<Tensor> terms;
  for (int i = 0; i < r.num_inputs(); ++i) {
    terms.push_back(r.Input(absl::StrCat("x", i), dims));
    r.SameDType({terms[0], terms[i]});
  }
  r.RequireNumber(terms[0]);
  StageBuilder out = r.Stage(kAddAll, terms, "out", dims);
  for (const Tensor term : terms) out.Term({term});
}

void AddAllGrad(Rule& r) {
  const auto [grad, dims] = LoneOutGrad(r);
  const auto count = r.attr<int64_t>("num");
  if (count < 1 || count > kMaxOperands)
    return r.Fail("num is ", count, "; use 1 to ", kMaxOperands);
  for (int i = 0; i < count; ++i)
    r.Stage("copy", {grad}, absl::StrCat("x_grad", i), dims)
        .Terms({{grad}})
        .Views();
}

const Kernel kMultiply("multiply", [](Expr x, Expr y) { return x * y; });

void Multiply(Rule& r) {
  const auto [x, y, out] = Numbers(r);
  r.Stage(kMultiply, {x, y}, "out", out).Terms({{x, y}});
}

void MultiplyGrad(Rule& r) {
  const Pair p = Numbers(r);
  const Tensor grad = OutGrad(r, p);
  r.Stage(kMultiply, {grad, p.y}, "x_grad", r.DimsOf(p.x)).Terms({{grad}});
  r.Stage(kMultiply, {grad, p.x}, "y_grad", r.DimsOf(p.y)).Terms({{grad}});
}

const Kernel kDivide("divide", [](Expr x, Expr y) { return x / y; });
const Kernel kDivisorGrad("divisor_grad", [](Expr x, Expr y, Expr grad) {
  return grad * (x / y / -y);
});

void Divide(Rule& r) {
  const auto [x, y, out] = Floats(r);
  r.Stage(kDivide, {x, y}, "out", out).Terms({{x}}).Diverges();
}

void DivideGrad(Rule& r) {
  const Pair p = Floats(r);
  const Tensor grad = OutGrad(r, p);
  r.Stage(kDivide, {grad, p.y}, "x_grad", r.DimsOf(p.x))
      .Terms({{grad}})
      .Diverges();
  r.Stage(kDivisorGrad, {p.x, p.y, grad}, "y_grad", r.DimsOf(p.y))
      .Terms({{grad}})
      .Diverges();
}

const Kernel kMaximum("maximum", expr::Max);
const Kernel kMinimum("minimum", expr::Min);
const Kernel kGreaterGrad("greater_grad", [](Expr a, Expr b, Expr grad) {
  return Derivative(Max(a, b), a, grad);
});

void Extreme(Rule& r) {
  const auto [x, y, out] = Numbers(r);
  r.Stage(r.op(), {x, y}, "out", out)
      .Terms({{x}, {y}})
      .Moves()
      .RisesWith(x)
      .RisesWith(y)
      .ReducedBy(r.op() == "maximum" ? Reduce::kMax : Reduce::kMin);
}

void ExtremeGrad(Rule& r) {
  const Pair p = Floats(r);
  const Tensor grad = OutGrad(r, p);
  const auto [a, b] =
      r.op() == "maximum_grad" ? std::pair(p.x, p.y) : std::pair(p.y, p.x);
  r.Stage(kGreaterGrad, {a, b, grad}, "x_grad", r.DimsOf(p.x)).Terms({{grad}});
  r.Stage(kGreaterGrad, {b, a, grad}, "y_grad", r.DimsOf(p.y)).Terms({{grad}});
}

const Kernel kWhere("where", expr::Select);

Tensor Condition(Rule& r, const Dims& out) {
  const Tensor condition = r.BroadcastInput("condition", out);
  r.RequireDType(condition, DType::kBool);
  return condition;
}

void Where(Rule& r) {
  const auto [x, y, out] = Operands(r, r.num_dims("condition"));
  r.Stage(kWhere, {Condition(r, out), x, y}, "out", out)
      .As(r.dtype("x"))
      .Terms({{x}, {y}})
      .Moves();
}

void WhereGrad(Rule& r) {
  const auto [grad, out] = LoneOutGrad(r);
  r.RequireFloat(grad);
  const Tensor condition = r.Input(
      "condition", r.BroadcastFrom("condition", r.shape("condition"), out));
  r.RequireDType(condition, DType::kBool);
  r.Stage(kWhere, {condition, grad, {}}, "x_grad",
          OperandDims(r, "x_shape", out))
      .As(r.dtype("out_grad"))
      .Terms({{grad}});
  r.Stage(kWhere, {condition, {}, grad}, "y_grad",
          OperandDims(r, "y_shape", out))
      .As(r.dtype("out_grad"))
      .Terms({{grad}});
}

// The one input of an op or of its gradient, and the name of the result.
struct Single {
  Tensor x;
  Dims dims;
  DType dtype;
  absl::string_view result;
};

Single SingleInput(Rule& r) {
  const absl::string_view name = r.Has("x") ? "x" : "out_grad";
  const Dims dims = r.Factors("d", r.num_dims(name));
  return {r.Input(name, dims), dims, r.dtype(name),
          r.Has("x") ? "out" : "x_grad"};
}

const Kernel kScale("scale", [](Scope& s, Expr x) {
  return x * s.Constant(0) + s.Constant(1);
});

void Scale(Rule& r) {
  const auto [x, dims, dtype, result] = SingleInput(r);
  r.RequireNumber(x);
  for (const char* name : {"scale", "bias"}) {
    const auto value = r.attr<double>(name);
    if (!IsFloat(dtype) &&
        (value != std::trunc(value) || std::abs(value) >= 0x1p31)) {
      r.Fail(name, " is ", value, ", but for ", Name(dtype),
             " it must be a whole number below 2^31; cast to a float first");
    }
  }
  const auto bias = r.attr<double>("bias");
  StageBuilder out = r.Stage(kScale, {x}, result, dims);
  out.Constants({r.attr<double>("scale"), bias});
  if (bias == 0) out.Terms({{x}});
  // Not with a scale so small or large that it could meet infinity as 0, or 0
  // as infinity.
  const auto scale = r.attr<double>("scale");
  if (IsFloat(dtype) && std::abs(scale) > 1e-4 && std::abs(scale) < 1e4) {
    scale > 0 ? out.RisesWith(x) : out.FallsWith(x);
  }
}

const Kernel kDivScale("div_scale",
                       [](Scope& s, Expr x) { return x / s.Scalar("scale"); });

void DivScale(Rule& r) {
  const auto [x, dims, dtype, result] = SingleInput(r);
  r.RequireFloat(x);
  const auto scale = r.attr<double>("scale");
  if (scale == 0) return r.Fail("scale must not be 0");
  // The planner reads from the constant whether it enlarges a term.
  r.Stage(kDivScale, {x}, result, dims).Constants({1 / scale}).Terms({{x}});
}

const Kernel kSmooth("label_smooth", [](Scope& s, Expr label, Expr prior) {
  return label * (1 - s.Constant(0)) + prior * s.Constant(1);
});

void LabelSmooth(Rule& r) {
  const absl::string_view name = r.Has("label") ? "label" : "out_grad";
  if (r.num_dims(name) == 0)
    return r.Fail(name, " is a scalar, but needs at least 1 dim");
  const Dims classes = r.Factor("c");
  const Dims dims = r.Factors("d", r.num_dims(name) - 1) + classes;
  const Tensor label = r.Input(name, dims);
  const Dims row =
      r.num_dims("prior_dist") == 2 ? Unsplit(1) + classes : classes;
  const Tensor prior = r.Input("prior_dist", row);
  r.RequireFloat(label);
  r.SameDType({label, prior});
  const auto epsilon = r.attr<double>("epsilon");
  if (epsilon < 0 || epsilon > 1)
    r.Fail("epsilon is ", epsilon, ", but must be from 0 to 1");
  if (name == "out_grad") {
    r.Stage(kScale, {label}, "label_grad", dims)
        .Constants({1 - epsilon, 0})
        .Terms({{label}});
    if (prior)
      r.Stage(kScale, {label}, "prior_dist_grad", row)
          .Constants({epsilon, 0})
          .Terms({{label}});
    return;
  }
  const auto count =
      static_cast<double>(prior ? 1 : std::max<int64_t>(r.Count(classes), 1));
  StageBuilder out = r.Stage(kSmooth, {label, prior}, "out", dims);
  out.Constants({epsilon, epsilon / count});
  if (prior) out.Terms({{label}, {prior}});
}

const Kernel kCopy("copy", [](Expr x) { return x; });

// Any cast but a widening one would round or wrap each term on its own.
void Cast(Rule& r) {
  const auto [x, dims, from, result] = SingleInput(r);
  const DType to = r.DTypeOr(from);
  StageBuilder out = r.Stage(kCopy, {x}, result, dims).As(to);
  if (from == to) {
    out.Terms({{x}}).Moves();
  } else if (IsFloat(from) && IsFloat(to) && SizeOf(to) > SizeOf(from)) {
    out.Terms({{x}});
  }
  // A float becomes an integer by clamping, which keeps order. A narrower
  // integer type wraps, which does not.
  if (from != to && to != DType::kBool && (IsFloat(from) || IsFloat(to)))
    out.RisesWith(x);
}

void CastGradient(const OpCall& call, Gradient& gradient) {
  const DType from = call.declaration.tensors[call.FindTensor("x")].dtype;
  const DType to = call.declaration.tensors[call.FindTensor("out")].dtype;
  gradient.attrs = {{"dtype", std::string(Name(from))}};
  if (!IsFloat(from) || !IsFloat(to)) gradient.op.clear();
}

const Kernel kSwiglu("swiglu",
                     [](Expr x, Expr y) { return x * Sigmoid(x) * y; });
const Kernel kSwigluGrad("swiglu_grad", [](Expr x, Expr y, Expr grad) {
  return grad * y * SiluSlope(x);
});

// x and y, or else the two halves of x's last dim.
Pair GateAndValue(Rule& r) {
  if (r.Has("y")) return Floats(r);
  const Shape& shape = r.shape("x");
  if (shape.empty() || shape.back() % 2 != 0) {
    r.Fail("x has shape ", ShapeText(shape),
           ", but without y its last dim must be even");
    return {};
  }
  const int64_t half = shape.back() / 2;
  const Dims rows = r.Factors("d", r.num_dims("x") - 1);
  const Dims n = r.Factor("n", half);
  const Dims out = rows + n;
  const Tensor x = r.Input("x", rows + Sectioned(n, {half, half}));
  r.RequireFloat(x);
  std::vector<double> starts(shape.size());
  const Tensor gate = r.Stage("slice", {x}, "gate", out).Constants(starts);
  starts.back() = static_cast<double>(half);
  return {gate, r.Stage("slice", {x}, "value", out).Constants(starts), out};
}

void Swiglu(Rule& r) {
  const auto [x, y, out] = GateAndValue(r);
  StageBuilder stage = r.Stage(kSwiglu, {x, y}, "out", out).Flops(2);
  if (r.Has("y")) stage.Terms({{y}});
}

void SwigluGrad(Rule& r) {
  const Pair p = GateAndValue(r);
  const Tensor grad = OutGrad(r, p);
  const bool halves = !r.Has("y");
  const Tensor x_grad = r.Stage(kSwigluGrad, {p.x, p.y, grad},
                                halves ? "gate_grad" : "x_grad", r.DimsOf(p.x))
                            .Terms({{grad}});
  const Tensor y_grad = r.Stage(kSwiglu, {p.x, grad},
                                halves ? "value_grad" : "y_grad", r.DimsOf(p.y))
                            .Terms({{grad}});
  if (!halves || !r.ok()) return;
  Dims dims = p.out;
  const int64_t half = r.Count({p.out.back()});
  dims.back() = Sectioned({p.out.back()}, {half, half})[0];
  std::vector<double> starts(2 * dims.size());
  starts.back() = static_cast<double>(half);
  r.Stage("place", {x_grad, y_grad}, "x_grad", dims)
      .Constants(starts)
      .Terms({{x_grad}, {y_grad}});
}

Entry Binary(const char* name, void (*declare)(Rule&),
             void (*gradient)(Rule&)) {
  Entry entry(name, "x y", "out", declare);
  return gradient == AddGrad
             ? entry.GradWith("x y", "out_grad", "x_grad y_grad", gradient)
             : entry.Grad("x y out_grad", "x_grad y_grad", gradient);
}

Pointwise Comparison(const char* name, Expr (*test)(const Expr&, const Expr&)) {
  return Pointwise(name, test, Takes::kAll).Test();
}

const AttrDef kFactor{"scale", AttrType::kFloat, 1.0};
const AttrDef kDType{
    .name = "dtype", .type = AttrType::kDType, .required = true};

const Family kOps(
    "Elementwise ops",
    {
        Binary("add", Add, AddGrad)
            .ATen("add.Tensor")
            .Note("Numbers. A partial sum passes through both."),
        Binary("subtract", Add, AddGrad)
            .ATen("sub.Tensor")
            .Note("Numbers. A partial sum passes through both."),
        Binary("multiply", Multiply, MultiplyGrad)
            .ATen("mul.Tensor")
            .Note("Numbers. A partial sum passes through either."),
        Binary("divide", Divide, DivideGrad)
            .ATen("div.Tensor")
            .Note("A partial sum passes through x."),
        Binary("maximum", Extreme, ExtremeGrad)
            .ATen("maximum.default")
            .Note("Numbers. A partial max passes through both."),
        Binary("minimum", Extreme, ExtremeGrad)
            .ATen("minimum.default")
            .Note("Numbers. A partial min passes through both."),
        Entry("where", "condition x y", "out", Where)
            .GradWith("x y", "condition out_grad", "x_grad y_grad", WhereGrad)
            .ATen("where.self")
            .Note("Any dtype. Any partial passes through x and y."),
        Entry("scale", "x", "out", Scale,
              {kFactor, {"bias", AttrType::kFloat, 0.0}})
            .Grad("out_grad", "x_grad", Scale, {kFactor})
            .Note("`x * scale + bias`, on numbers. On integers both must be "
                  "whole. A partial sum passes without a bias."),
        Entry("div_scale", "x", "out", DivScale, {kFactor})
            .GradWith("", "out_grad", "x_grad", DivScale)
            .Note("`x / scale`. A partial sum passes."),
        Entry("add_n", "x*", "out", AddAll)
            .Grad("out_grad", "x_grad*", AddAllGrad,
                  {{.name = "num", .type = AttrType::kInt, .required = true}})
            .Wired([](const OpCall& call, Gradient& gradient) {
              gradient.attrs = {{"num", std::ssize(call.declaration.inputs)}};
            })
            .Note("Numbers of one shape. A partial sum passes through all."),
        Entry("label_smooth", "label prior_dist?", "out", LabelSmooth,
              {{"epsilon", AttrType::kFloat, 0.1}})
            .GradWith("", "prior_dist? out_grad", "label_grad prior_dist_grad?",
                      LabelSmooth)
            .Note("Mixes in `epsilon` of prior_dist, which is even over the "
                  "last dim by default."),
        Entry("assign", "x", "out", Cast)
            .Grad("out_grad", "x_grad", Cast)
            .ATen("clone.default")
            .Also("share_data")
            .Note("A copy, of any dtype. Any partial passes."),
        Entry("cast", "x", "out", Cast, {kDType})
            .GradWith("", "out_grad", "x_grad", Cast)
            .Wired(CastGradient)
            .ATen("_to_copy.default to.dtype")
            .Note("A partial sum passes to a wider float, and any partial to "
                  "the same dtype."),
        Comparison("equal", expr::operator==).ATen("eq.Tensor"),
        Comparison("not_equal", expr::operator!=).ATen("ne.Tensor"),
        Comparison("less_than", expr::operator<).ATen("lt.Tensor"),
        Comparison("less_equal", expr::operator<=).ATen("le.Tensor"),
        Comparison("greater_than", expr::operator>).ATen("gt.Tensor"),
        Comparison("greater_equal", expr::operator>=).ATen("ge.Tensor"),
        Entry("swiglu", "x y?", "out", Swiglu)
            .Grad("x y? out_grad", "x_grad y_grad?", SwigluGrad)
            .Note("`silu(x) * y`. A partial sum passes through y. Without y it "
                  "takes the two halves of x's last dim, which then stays "
                  "whole."),
    });

}  // namespace

}  // namespace shardwise::elementwise_rules

const absl::string_view shardwise::kAccumulateOp = "add";
