// References for Paddle's ops of a linear layer.
#include "shardwise/verify/references/indexing.h"

namespace shardwise::linear_references {
namespace {

using Input = Example::Input;

// Calls visit(k, n, element of x, element of out) for each term of a product of
// x with a matrix of `columns`.
template <typename Visit>
void ForEachTerm(ReferenceCall& call, int64_t columns, const Visit& visit) {
  const Shape& x = call.input("x")->shape;
  const int64_t rows = NumElements(Shape(x.begin(), x.end() - 1));
  for (int64_t m = 0; m < rows && !call.Interrupted(); ++m) {
    for (int64_t k = 0; k < x.back(); ++k) {
      for (int64_t n = 0; n < columns; ++n)
        visit(k, n, m * x.back() + k, m * columns + n);
    }
  }
}

// Adds the rows of `terms` to `total`, which may be one number.
void AddRows(const Values& terms, Values& total) {
  for (size_t i = 0; i < terms.data.size(); ++i)
    total.data[i % total.data.size()] += terms.data[i];
}

void Linear(ReferenceCall& call) {
  const Values& x = *call.input("x");
  const Values& weight = *call.input("weight");
  const Values* bias = call.input("bias");
  const Values* grad = call.input("out_grad");
  const bool transposed = call.attr<bool>("transpose_weight");
  Shape shape = x.shape;
  shape.back() = weight.shape[transposed ? 0 : 1];
  Values out = Values::Zeros(shape);
  Values x_grad = Values::Zeros(x.shape);
  Values weight_grad = Values::Zeros(weight.shape);
  for (size_t i = 0; bias != nullptr && i < out.data.size(); ++i)
    out.data[i] = bias->data[i % bias->data.size()];
  ForEachTerm(
      call, shape.back(), [&](int64_t k, int64_t n, int64_t from, int64_t to) {
        const int64_t link =
            transposed ? n * weight.shape[1] + k : k * weight.shape[1] + n;
        out.data[to] += x.data[from] * weight.data[link];
        if (grad == nullptr) return;
        x_grad.data[from] += grad->data[to] * weight.data[link];
        weight_grad.data[link] += grad->data[to] * x.data[from];
      });
  call.Set("out", std::move(out));
  call.Set("x_grad", std::move(x_grad));
  call.Set("weight_grad", std::move(weight_grad));
  if (grad == nullptr || bias == nullptr) return;
  Values bias_grad = Values::Zeros(bias->shape);
  AddRows(*grad, bias_grad);
  call.Set("bias_grad", std::move(bias_grad));
}

void ParamGradAdd(ReferenceCall& call) {
  const Values& x = *call.input("x");
  const Values& dout = *call.input("dout");
  const int64_t columns = dout.shape.back();
  const auto so_far = [&](const char* name, const Shape& shape) {
    return call.input(name) != nullptr ? *call.input(name)
                                       : Values::Zeros(shape);
  };
  Values dweight = so_far("dweight", {x.shape.back(), columns});
  Values dbias = so_far("dbias", {columns});
  ForEachTerm(call, columns,
              [&](int64_t k, int64_t n, int64_t from, int64_t to) {
                dweight.data[k * columns + n] += x.data[from] * dout.data[to];
              });
  AddRows(dout, dbias);
  call.Set("dweight_out", std::move(dweight));
  call.Set("dbias_out", std::move(dbias));
}

std::vector<Example> LinearExamples(const Sizes& sizes, DType /*dtype*/) {
  const auto [m, k, n, a, b] = sizes;
  return {Shaped({{m, k}, {k, n}, {n}}),
          Shaped({{a}, {b, a}, {1}}, {{"transpose_weight", true}})};
}

std::vector<Example> AddExamples(const Sizes& sizes, DType dtype) {
  const auto [m, k, n, a, b] = sizes;
  return {{{Input{{m, k}}, Input{{m, n}}, Input{{k, n}, Accumulator(dtype)},
            Input{{n}, Accumulator(dtype)}}},
          Shaped({{a, 2, b}, {a, 2, 3}},
                 {{"multi_precision", false}, {"has_bias", false}})};
}

References Table() {
  References table = {
      {"fused_linear_param_grad_add", {ParamGradAdd, AddExamples, Exact}}};
  AddPair(table, "linear_v2", {Linear, LinearExamples, Exact},
          {Linear, nullptr, Exact});
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::linear_references
