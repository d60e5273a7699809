#include "shardwise/verify/references/pointwise.h"

namespace shardwise::pointwise {
namespace {

Shape CommonShape(const ReferenceCall& call) {
  Shape common;
  for (const auto& input : call.inputs()) {
    if (input) common = Broadcast(common, input->shape);
  }
  return common;
}

}  // namespace

void Evaluate(ReferenceCall& call, Function function) {
  const Values* x = call.input("x");
  const Values* y = call.input("y");
  const Values* condition = call.input("condition");
  const Values* grad = call.input("out_grad");
  const bool lone = call.call().op->outputs.size() == 1;
  const Shape shape = CommonShape(call);
  Values out = Values::Zeros(shape);
  Values x_grad = Values::Zeros(x != nullptr ? x->shape
                                : lone       ? shape
                                             : ShapeAttr(call, "x_shape"));
  Values y_grad =
      Values::Zeros(y != nullptr ? y->shape : ShapeAttr(call, "y_shape"));
  ForEachIndex(shape, [&](const Shape& i) {
    const auto of = [&](const Values* values) {
      return values != nullptr ? At(*values, i) : 0;
    };
    const Dual point =
        function({{of(x), 1, {}}, {of(y), {}, 1}, of(condition), call});
    if (grad == nullptr) {
      At(out, i) = point.value;
      return;
    }
    if (point.slopes[0]) At(x_grad, i) += of(grad) * *point.slopes[0];
    if (point.slopes[1]) At(y_grad, i) += of(grad) * *point.slopes[1];
  });
  call.Set("out", std::move(out));
  call.Set("x_grad", std::move(x_grad));
  call.Set("y_grad", std::move(y_grad));
}

std::vector<Example> UnaryExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[0], s[1]}}), Shaped({{}})};
}

std::vector<Example> BinaryExamples(const Sizes& s, DType /*dtype*/) {
  return {Shaped({{s[0], s[1]}, {s[0], s[1]}}), Shaped({{s[0], 1}, {s[1]}}),
          Shaped({{}, {s[2]}})};
}

References Table(absl::Span<const Line> lines) {
  References table;
  for (const Line& line : lines) {
    const auto examples = [line](const Sizes& s, DType dtype) {
      std::vector<Example> all = line.examples(s, dtype);
      if (!line.attrs.empty()) all.back() = Shaped({{s[2]}}, line.attrs);
      return all;
    };
    const Reference reference{
        [line](ReferenceCall& call) { Evaluate(call, line.value); }, examples,
        line.exact ? Exact : nullptr,
        [line](const OpCall&, absl::string_view input) {
          if (input == "x") return Domain{.kind = line.x, .usual = line.usual};
          return Domain{input == "y" ? line.y : Domain::kAny};
        }};
    AddPair(table, line.op, reference, reference);
  }
  return table;
}

}  // namespace shardwise::pointwise
