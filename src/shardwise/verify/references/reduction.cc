// References for the reductions, softmax and their gradients.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/functional/function_ref.h"
#include "shardwise/verify/references/dual.h"
#include "shardwise/verify/references/indexing.h"

namespace shardwise::reduction_references {
namespace {

using Row = std::vector<double>;

// The elements of a tensor, in a row for each result of reducing `axes`.
class Rows {
 public:
  Rows(const Shape& shape, const Ints& axes, bool keepdim) : shape_(shape) {
    Values kept{shape, {}};
    for (size_t d = 0; d < shape.size(); ++d) {
      const bool reduced =
          axes.empty() || std::ranges::any_of(axes, [&](int64_t axis) {
            return DimAt(axis, shape) == d;
          });
      if (reduced) kept.shape[d] = 1;
      if (!reduced || keepdim) result_shape_.push_back(kept.shape[d]);
    }
    kept.data.resize(NumElements(kept.shape));
    places_.resize(kept.data.size());
    int64_t flat = 0;
    ForEachIndex(shape, [&](const Shape& i) {
      places_[&At(kept, i) - kept.data.data()].push_back(flat++);
    });
  }

  // Zeros for an absent tensor.
  Row Of(const Values* values, size_t r) const {
    Row row;
    for (int64_t place : places_[r])
      row.push_back(values != nullptr ? values->data[place] : 0);
    return row;
  }

  Values Reduce(absl::FunctionRef<double(size_t)> result) const {
    Values out = Values::Zeros(result_shape_);
    for (size_t r = 0; r < places_.size(); ++r) out.data[r] = result(r);
    return out;
  }

  Values Map(absl::FunctionRef<Row(size_t)> result) const {
    Values out = Values::Zeros(shape_);
    for (size_t r = 0; r < places_.size(); ++r) {
      const Row row = result(r);
      for (size_t c = 0; c < row.size(); ++c) out.data[places_[r][c]] = row[c];
    }
    return out;
  }

 private:
  Shape shape_;
  Shape result_shape_;
  std::vector<Ints> places_;
};

double Sum(const Row& x) { return std::accumulate(x.begin(), x.end(), 0.0); }
double Count(const Row& x) { return static_cast<double>(x.size()); }
double Product(const Row& x) {
  return std::accumulate(x.begin(), x.end(), 1.0, std::multiplies());
}

Rows RowsOf(const ReferenceCall& call) {
  const Values* x = call.input("x");
  return {x != nullptr ? x->shape : ShapeAttr(call, "x_shape"),
          call.attr<bool>("asvector") ? Ints() : call.attr<Ints>("axis"),
          call.attr<bool>("keepdim")};
}

std::vector<Example> Examples(const Sizes& s, DType /*dtype*/) {
  return {
      Shaped({{s[0], s[1]}}), Shaped({{s[0], s[1]}}, {{"axis", Ints{0}}}),
      Shaped({{s[3], s[4], s[2]}}, {{"axis", Ints{-1, 0}}, {"keepdim", true}}),
      Shaped({{}})};
}

Reference Forward(const std::function<double(const Row&)>& fold, bool exact,
                  Domain domain = {}) {
  const auto compute = [fold](ReferenceCall& call) {
    const Rows rows = RowsOf(call);
    call.Set("out", rows.Reduce([&](size_t r) {
      return fold(rows.Of(call.input("x"), r));
    }));
  };
  return {compute, Examples, exact ? Exact : nullptr, Within(domain)};
}

// `slopes` are those of a result in each element of its row. `out` is that
// result if the call is to trust it, and null otherwise.
Reference Backward(
    const std::function<Row(const Row& x, const double* out)>& slopes,
    bool exact, Domain domain = {}) {
  const auto compute = [slopes](ReferenceCall& call) {
    const Rows rows = RowsOf(call);
    const Values* out =
        call.attr<bool>("trust_out") ? call.input("out") : nullptr;
    call.Set("x_grad", rows.Map([&](size_t r) {
      Row grad = slopes(rows.Of(call.input("x"), r),
                        out != nullptr ? &out->data[r] : nullptr);
      for (double& slope : grad) slope *= call.input("out_grad")->data[r];
      return grad;
    }));
  };
  return {compute, nullptr, exact ? Exact : nullptr,
          [domain](const OpCall&, absl::string_view input) {
            return input == "out_grad" ? Domain() : domain;
          }};
}

// For an op that sums `term` of each element.
void AddSumOf(References& table, const char* op,
              dual::Dual (*term)(dual::Dual)) {
  const auto sum = [term](Row x) {
    for (double& value : x) value = term(value).value;
    return Sum(x);
  };
  const auto slopes = [term](Row x, const double* /*out*/) {
    for (double& value : x) value = term({value, 1, {}}).slopes[0].value_or(0);
    return x;
  };
  AddPair(table, op, Forward(sum, false), Backward(slopes, false));
}

double Smallest(Row x) {
  for (double& value : x) value = -value;
  return -Largest(x);
}

// With a NaN there is no tie, and every share is NaN.
Row SharesOfTie(const Row& x, double extreme) {
  const auto ties = static_cast<double>(std::ranges::count(x, extreme));
  Row shares;
  for (double value : x) shares.push_back((value == extreme ? 1 : 0) / ties);
  return shares;
}

// Those before each element, times those after it. A NaN reaches its own too.
Row ProductsOfOthers(const Row& x, const double* /*out*/) {
  Row products(x.size());
  std::exclusive_scan(x.begin(), x.end(), products.begin(), 1.0,
                      std::multiplies());
  double after = 1;
  for (size_t c = x.size(); c-- > 0; after *= x[c])
    products[c] *= std::isnan(x[c]) ? x[c] : after;
  return products;
}

double FirstLargest(const Row& x) {
  const double largest = Largest(x);
  const auto is_it = [&](double value) {
    return value == largest || std::isnan(value);
  };
  return static_cast<double>(std::ranges::find_if(x, is_it) - x.begin());
}

double FirstSmallest(Row x) {
  for (double& value : x) value = -value;
  return FirstLargest(x);
}

double Length(Row x, double order) {
  for (double& value : x)
    value = order == 0 ? (value != 0 ? 1 : 0) : std::abs(value);
  if (std::isinf(order)) return order > 0 ? Largest(x) : Smallest(x);
  if (order == 0) return Sum(x);
  for (double& value : x) value = std::pow(value, order);
  return std::pow(Sum(x), 1 / order);
}

// For an infinite order, each element that ties gets the whole gradient.
double LengthSlope(double x, double length, double order, double epsilon) {
  const double sign = x > 0 ? 1 : x < 0 ? -1 : 0;
  if (std::isinf(order)) return std::abs(x) == length ? sign : 0;
  if (x == 0 && (order == 1 || !std::isnan(length))) return 0;
  return sign * std::pow(std::abs(x), order - 1) /
         (std::pow(length, order - 1) + epsilon);
}

void Norm(ReferenceCall& call) {
  const Rows rows = RowsOf(call);
  const double order = NumberAttr(call, "porder", 2);
  const Values* grad = call.input("out_grad");
  const auto length = [&](size_t r) {
    return Length(rows.Of(call.input("x"), r), order);
  };
  if (grad == nullptr) return call.Set("out", rows.Reduce(length));
  call.Set("x_grad", rows.Map([&](size_t r) {
    Row row = rows.Of(call.input("x"), r);
    const double own =
        std::isinf(order) ? length(r) : call.input("out")->data[r];
    for (double& x : row)
      x = order == 0
              ? 0
              : grad->data[r] *
                    LengthSlope(x, own, order, call.attr<double>("epsilon"));
    return row;
  }));
}

std::vector<Example> NormExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[0], s[1]}}),
          Shaped({{s[3], s[2]}},
                 {{"porder", 3.0}, {"asvector", true}, {"keepdim", true}}),
          Shaped({{s[2], s[4]}}, {{"porder", HUGE_VAL}, {"axis", Ints{0}}}),
          Shaped({{s[1]}}, {{"porder", int64_t{1}}}),
          Shaped({{s[2]}}, {{"porder", int64_t{0}}})};
}

void SquaredNorm(ReferenceCall& call) {
  Values x = *call.input("x");
  const Values* grad = call.input("out_grad");
  for (double& value : x.data)
    value *= grad != nullptr ? 2 * grad->data[0] : value;
  call.Set("out", {{1}, {Sum(x.data)}});
  call.Set("x_grad", std::move(x));
}

void LogSumExp(ReferenceCall& call) {
  const Rows rows = RowsOf(call);
  if (const Values* grad = call.input("out_grad")) {
    return call.Set("x_grad", rows.Map([&](size_t r) {
      Row row = rows.Of(call.input("x"), r);
      for (double& x : row)
        x = grad->data[r] * std::exp(x - call.input("out")->data[r]);
      return row;
    }));
  }
  call.Set("out", rows.Reduce([&](size_t r) {
    Row row = rows.Of(call.input("x"), r);
    const double max = row.empty() ? -HUGE_VAL : Largest(row);
    if (std::isinf(max)) return max;
    for (double& x : row) x = std::exp(x - max);
    return max + std::log(Sum(row) * (1 + call.Noise()));
  }));
}

double Zeros(const Row& x) {
  return static_cast<double>(std::ranges::count(x, 0));
}

void Softmax(ReferenceCall& call) {
  const Values& x = *call.input("x");
  const Rows rows(x.shape, {call.attr<int64_t>("axis")}, false);
  call.Set("out", rows.Map([&](size_t r) {
    Row row = rows.Of(&x, r);
    if (row.empty()) return row;
    const double max = Largest(row);
    double sum = 0;
    for (double value : row) sum += std::exp(value - max);
    sum *= 1 + call.Noise();
    const bool logarithm = call.call().op->name != "softmax";
    const double log_sum = std::log(sum);
    for (double& value : row)
      value = logarithm ? value - max - log_sum : std::exp(value - max) / sum;
    return row;
  }));
}

void SoftmaxGrad(ReferenceCall& call) {
  const bool logarithm = call.call().op->name != "softmax_grad";
  const Rows rows(call.input("out")->shape, {call.attr<int64_t>("axis")},
                  false);
  call.Set("x_grad", rows.Map([&](size_t r) {
    Row p = rows.Of(call.input("out"), r);
    // The gradient of log p.
    Row grad = rows.Of(call.input("out_grad"), r);
    for (size_t c = 0; c < p.size(); ++c) {
      if (logarithm) {
        p[c] = std::exp(p[c]);
      } else {
        grad[c] *= p[c];
      }
    }
    const double sum = Sum(grad) * (1 + call.Noise());
    for (size_t c = 0; c < p.size(); ++c) grad[c] -= p[c] * sum;
    return grad;
  }));
}

std::vector<Example> SoftmaxExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[0], s[1]}}), Shaped({{s[2]}}),
          Shaped({{s[3], s[2], s[4]}}, {{"axis", int64_t{1}}})};
}

References Table() {
  using R = const Row&;
  const Domain unit{.kind = Domain::kUnit, .agreed = Domain::kNanToo};
  References table = {
      {"any",
       Forward([](R x) { return Zeros(x) < Count(x) ? 1.0 : 0.0; }, false)},
      {"all", Forward([](R x) { return Zeros(x) == 0 ? 1.0 : 0.0; }, false)},
      {"argmax", Forward(FirstLargest, true)},
      {"argmin", Forward(FirstSmallest, true)},
  };
  using Out = const double*;
  AddPair(table, "sum", Forward(Sum, true),
          Backward([](R x, Out) { return Row(x.size(), 1); }, true));
  AddPair(
      table, "mean", Forward([](R x) { return Sum(x) / Count(x); }, false),
      Backward([](R x, Out) { return Row(x.size(), 1 / Count(x)); }, false));
  AddSumOf(table, "nansum",
           [](dual::Dual x) { return std::isnan(x.value) ? 0 : x; });
  const auto saving = [](const char* op, Reference gradient) {
    gradient.prepare = SavedBy(op, 1);
    return gradient;
  };
  AddPair(table, "max", Forward([](R x) { return Largest(x); }, false),
          saving("max", Backward(
                            [](R x, Out out) {
                              return x.empty()
                                         ? x
                                         : SharesOfTie(x, out != nullptr
                                                              ? *out
                                                              : Largest(x));
                            },
                            false)));
  AddPair(table, "min", Forward([](R x) { return Smallest(x); }, false),
          saving("min", Backward(
                            [](R x, Out out) {
                              return x.empty()
                                         ? x
                                         : SharesOfTie(x, out != nullptr
                                                              ? *out
                                                              : Smallest(x));
                            },
                            false)));
  AddPair(table, "prod", Forward(Product, false, unit),
          Backward(ProductsOfOthers, false, unit));
  const auto lengths = Within({Domain::kNonNegative}, "out");
  AddPair(table, "p_norm", {Norm, NormExamples},
          saving("p_norm", {.compute = Norm, .domain = lengths}));
  AddPair(table, "frobenius_norm", {Norm, Examples},
          saving("frobenius_norm", {.compute = Norm, .domain = lengths}));
  const auto squared = [](const Sizes& s, DType) {
    return std::vector{Shaped({{s[0], s[1]}}), Shaped({{}})};
  };
  AddPair(table, "squared_l2_norm", {SquaredNorm, squared}, {SquaredNorm});
  AddPair(table, "logsumexp", {LogSumExp, Examples},
          saving("logsumexp", {LogSumExp}));
  for (const char* op : {"softmax", "log_softmax"})
    AddPair(table, op, {Softmax, SoftmaxExamples}, saving(op, {SoftmaxGrad}));
  return table;
}

const BuiltInReferences kReferences(Table());

}  // namespace
}  // namespace shardwise::reduction_references
