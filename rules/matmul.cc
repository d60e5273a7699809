// Matrix products, plain and with a fused bias and activation.
#include <algorithm>

#include "shardwise/rule/entry.h"

namespace shardwise::matmul_rules {
namespace {

// x[.. m k] y[.. k n], and the dims of their product.
struct Product {
  Tensor x;
  Tensor y;
  Dims n;
  Dims out;
};

// As in NumPy, a 1-D x has no m, a 1-D y has no n, and batch dims broadcast.
Product Operands(Rule& r) {
  const int x_dims = r.num_dims("x");
  const int y_dims = r.num_dims("y");
  if (x_dims == 0 || y_dims == 0) {
    r.Fail(x_dims == 0 ? "x" : "y", " is a scalar, but needs at least 1 dim");
  }
  const Dims batch = r.BroadcastFactors("b", std::max(x_dims, y_dims) - 2);
  const Dims m = x_dims > 1 ? r.Factor("m") : Dims();
  const Dims k = r.Factor("k");
  const Dims n = y_dims > 1 ? r.Factor("n") : Dims();
  const Tensor x =
      r.BroadcastInput("x", batch + (r.attr<bool>("trans_x") ? k + m : m + k));
  const Tensor y =
      r.BroadcastInput("y", batch + (r.attr<bool>("trans_y") ? n + k : k + n));
  r.RequireNumber(x);
  r.SameDType({x, y});
  return {x, y, n, batch + m + n};
}

// Each gradient sums over whatever factors its operand lacks.
void OperandGradients(Rule& r, const Product& p, Tensor grad,
                      absl::string_view y_grad = "y_grad") {
  r.SameDType({p.x, grad});
  r.Stage("contract", {grad, p.y}, "x_grad", r.DimsOf(p.x))
      .Terms({{grad, p.y}})
      .Flops(2);
  r.Stage("contract", {p.x, grad}, y_grad, r.DimsOf(p.y))
      .Terms({{p.x, grad}})
      .Flops(2);
}

void Matmul(Rule& r) {
  const auto [x, y, n, out] = Operands(r);
  r.Stage("contract", {x, y}, "out", out).Terms({{x, y}}).Flops(2);
}

void MatmulGrad(Rule& r) {
  const Product p = Operands(r);
  OperandGradients(r, p, r.Input("out_grad", p.out));
}

Product LinearOperands(Rule& r, const std::string& activation) {
  if (r.num_dims("y") != 2) {
    r.Fail("y has shape ", ShapeText(r.shape("y")),
           ", but must be a matrix; matmul takes other ranks");
  }
  Product p = Operands(r);
  if (activation != "none" && activation != "relu") r.RequireFloat(p.x);
  return p;
}

void FusedGemmEpilogue(Rule& r) {
  const auto activation = r.attr<std::string>("activation");
  const auto [x, y, n, out] = LinearOperands(r, activation);
  const Tensor bias = r.Input("bias", n);
  r.SameDType({x, bias});
  const bool plain = activation == "none";
  const Tensor pre =
      r.Stage("contract", {x, y, bias}, plain ? "out" : "pre", out)
          .Terms({{x, y}, {bias}})
          .Flops(2);
  if (plain) return;
  r.Stage(activation, {pre}, "out", out);
  if (r.attr<bool>("reserve")) r.Output("reserve_space", pre);
}

void FusedGemmEpilogueGrad(Rule& r) {
  const auto activation = r.attr<std::string>("activation");
  const Product p = LinearOperands(r, activation);
  const Tensor pre = r.Input("reserve_space", p.out);
  Tensor grad = r.Input("out_grad", p.out);
  r.SameDType({p.x, pre, grad});
  if (activation != "none") {
    if (!pre) {
      r.Fail("activation '", activation,
             "' needs reserve_space; run the forward op with reserve=True");
    }
    grad = r.Stage(activation + "_grad", {pre, grad}, "pre_grad", p.out)
               .Terms({{grad}});
  } else if (pre) {
    r.Fail(
        "reserve_space exists only with an activation; set the attribute "
        "activation, or leave reserve_space out");
  }
  OperandGradients(r, p, grad);
  r.Stage("sum", {grad}, "bias_grad", p.n).Terms({{grad}});
}

// x[rows k], which meets a weight of k and n.
struct LayerInput {
  Tensor x;
  Dims rows;
  Dims k;
  Dims n;
};

LayerInput InputOfLayer(Rule& r) {
  if (r.num_dims("x") == 0) r.Fail("x is a scalar, but needs at least 1 dim");
  const Dims rows = r.Factors("m", r.num_dims("x") - 1);
  const Dims k = r.Factor("k");
  const Dims n = r.Factor("n");
  return {r.Input("x", rows + k), rows, k, n};
}

// Paddle's bias may also be one number.
void Linear(Rule& r) {
  const auto [x, rows, k, n] = InputOfLayer(r);
  const Tensor weight =
      r.Input("weight", r.attr<bool>("transpose_weight") ? n + k : k + n);
  const Tensor bias =
      r.Has("bias")
          ? r.Input("bias", r.BroadcastFrom("bias", r.shape("bias"), n))
          : Tensor();
  const Tensor grad = r.Input("out_grad", rows + n);
  r.RequireNumber(x);
  r.SameDType({x, weight, bias, grad});
  if (!grad) {
    r.Stage("contract", {x, weight, bias}, "out", rows + n)
        .Terms({{x, weight}, {bias}})
        .Flops(2);
    return;
  }
  OperandGradients(r, {x, weight}, grad, "weight_grad");
  if (bias) r.Stage("sum", {grad}, "bias_grad", r.DimsOf(bias)).Terms({{grad}});
}

const Kernel kProductAdd("product_add",
                         [](Scope& s, Expr x, Expr dout, Expr total) {
                           return s.Product(x, dout) + total;
                         });
const Kernel kSumAdd("sum_add", [](Scope& s, Expr dout, Expr total) {
  return s.Fold(Reduce::kSum, dout) + total;
});

void LinearParamGradAdd(Rule& r) {
  const auto [x, rows, k, n] = InputOfLayer(r);
  const Tensor dout = r.Input("dout", rows + n);
  const Tensor dweight = r.Input("dweight", k + n);
  const Tensor dbias =
      r.attr<bool>("has_bias") ? r.Input("dbias", n) : Tensor();
  const DType dtype = r.attr<bool>("multi_precision")
                          ? Accumulator(r.dtype("x"))
                          : r.dtype("x");
  r.RequireFloat(x);
  r.SameDType({x, dout});
  for (const Tensor total : {dweight, dbias}) r.RequireDType(total, dtype);
  r.Stage(kProductAdd, {x, dout, dweight}, "dweight_out", k + n)
      .Terms({{x, dout}, {dweight}})
      .As(dtype)
      .Flops(2);
  if (r.attr<bool>("has_bias"))
    r.Stage(kSumAdd, {dout, dbias}, "dbias_out", n)
        .Terms({{dout}, {dbias}})
        .As(dtype);
}

const AttrDef kTransX{
    .name = "trans_x", .fallback = false, .aliases = {"transpose_x"}};
const AttrDef kTransY{
    .name = "trans_y", .fallback = false, .aliases = {"transpose_y"}};
const AttrDef kActivation{.name = "activation",
                          .type = AttrType::kString,
                          .fallback = "none",
                          .choices = {"none", "relu", "gelu", "gelu_tanh"}};
const AttrDef kReserve{.name = "reserve", .fallback = true};

const Family kOps(
    "Products",
    {
        Entry("matmul", "x y", "out", Matmul, {kTransX, kTransY})
            .Grad("x y out_grad", "x_grad y_grad", MatmulGrad,
                  {kTransX, kTransY})
            .ATen("mm.default bmm.default matmul.default")
            .Also("bmm"),
        Entry("fused_gemm_epilogue", "x y bias?", "out reserve_space?",
              FusedGemmEpilogue, {kTransX, kTransY, kActivation, kReserve})
            .Grad("x y reserve_space? out_grad", "x_grad y_grad bias_grad",
                  FusedGemmEpilogueGrad, {kTransX, kTransY, kActivation})
            .ATen("addmm.default linear.default"),
        Entry("linear_v2", "x weight bias?", "out", Linear,
              {{.name = "transpose_weight", .fallback = false}})
            .GradWith("", "x weight bias? out_grad",
                      "x_grad weight_grad bias_grad?", Linear)
            .Note("`x @ weight + bias`."),
        Entry("fused_linear_param_grad_add", "x dout dweight? dbias?",
              "dweight_out dbias_out?", LinearParamGradAdd,
              {{.name = "multi_precision", .fallback = true},
               {.name = "has_bias", .fallback = true}})
            .Note("Adds a linear layer's gradients to those so far. With "
                  "`multi_precision`, those of a half type are float32."),
    });

}  // namespace
}  // namespace shardwise::matmul_rules
