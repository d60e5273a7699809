#include "shardwise/rule/entry.h"

#include <algorithm>

#include "absl/strings/str_split.h"

namespace shardwise {
namespace {

std::vector<std::string> Words(absl::string_view text) {
  return absl::StrSplit(text, ' ', absl::SkipEmpty());
}

OpDef Define(std::string name, absl::string_view inputs,
             absl::string_view outputs, Entry::Declarer declare,
             std::vector<AttrDef> attrs) {
  OpDef op{std::move(name), Words(inputs), Words(outputs), std::move(attrs),
           std::move(declare)};
  op.interleaves = true;
  for (const auto& [names, listed] : {std::pair(&op.inputs, &op.listed_inputs),
                                      {&op.outputs, &op.listed_outputs}}) {
    const auto bar = std::ranges::find(*names, "|");
    if (bar == names->end()) continue;
    *listed = bar - names->begin();
    names->erase(bar);
  }
  return op;
}

// The kernel that gives the gradient of input `wanted`. out_grad comes last.
Expr GradientAt(Scope& s, const Body& value, int wanted) {
  return Derivative(value(s), s[wanted], s[s.num_inputs() - 1]);
}

}  // namespace

Entry::Entry(std::string name, absl::string_view inputs,
             absl::string_view outputs, Declarer declare,
             std::vector<AttrDef> attrs)
    : op_(Define(std::move(name), inputs, outputs, std::move(declare),
                 std::move(attrs))) {
  op_.facts.paddle = {op_.name};
}

Entry& Entry::Grad(absl::string_view inputs, absl::string_view outputs,
                   Declarer declare, std::vector<AttrDef> attrs) {
  gradient_ = Define(op_.name + "_grad", inputs, outputs, std::move(declare),
                     std::move(attrs));
  return *this;
}

Entry& Entry::GradWith(absl::string_view shapes, absl::string_view inputs,
                       absl::string_view outputs, Declarer declare) {
  std::vector<AttrDef> attrs = op_.attrs;
  for (const std::string& input : Words(shapes))
    attrs.push_back(InputShape(input));
  return Grad(inputs, outputs, std::move(declare), std::move(attrs));
}

Entry& Entry::Wired(std::function<void(const OpCall&, Gradient&)> gradient) {
  op_.gradient = std::move(gradient);
  return *this;
}

Entry& Entry::Resized(const decltype(OpDef::resize)& resize) {
  op_.resize = resize;
  if (gradient_) gradient_->resize = resize;
  return *this;
}

Entry& Entry::Detached(absl::string_view outputs) {
  op_.detached = Words(outputs);
  return *this;
}

Entry& Entry::Also(absl::string_view second_names) {
  op_.facts.second_names = Words(second_names);
  return *this;
}

Entry& Entry::ATen(absl::string_view overloads) {
  op_.facts.aten = Words(overloads);
  return *this;
}

Entry& Entry::Paddle(absl::string_view names) {
  op_.facts.paddle = Words(names);
  return *this;
}

Entry& Entry::Note(std::string text) {
  op_.facts.note = std::move(text);
  return *this;
}

Family::Family(absl::string_view title, std::vector<Entry> entries) {
  std::vector<OpDef> ops;
  for (Entry& entry : entries) {
    entry.op_.facts.family = std::string(title);
    for (const std::string& second : entry.op_.facts.second_names) {
      if (entry.gradient_)
        entry.gradient_->facts.second_names.push_back(second + "_grad");
    }
    ops.push_back(std::move(entry.op_));
    for (auto& [name, body] : entry.gradient_kernels_)
      const Kernel kernel(name, std::move(body));
    if (entry.gradient_) ops.push_back(*std::move(entry.gradient_));
  }
  const OpRegistration registration(std::move(ops));
}

void Require(Rule& r, Tensor tensor, absl::string_view name, Takes takes) {
  if (takes == Takes::kFloats) r.RequireFloat(tensor);
  if (takes == Takes::kNumbers) r.RequireNumber(tensor);
  if (takes == Takes::kIntegers && IsFloat(r.dtype(name))) {
    r.Fail(name, " is ", Name(r.dtype(name)),
           ", but must be bool or an integer type");
  }
}

struct Pointwise::Traits {
  std::string name;
  Body value;
  Takes takes;
  std::array<Body, 2> slopes;
  Declarer check;
  bool (*rises)(Rule&) = nullptr;
  std::optional<Reduce> extreme;
  bool diverges = false;
  bool slope_diverges = false;
  bool tests = false;

  std::string GradKernel(absl::string_view input) const {
    return value.num_inputs() == 1 ? name + "_grad"
                                   : absl::StrCat(name, "_", input, "_grad");
  }

  void Declare(Rule& r) const {
    const Dims out =
        r.BroadcastFactors("d", std::max(r.num_dims("x"), r.num_dims("y")));
    std::vector<Tensor> inputs = {r.BroadcastInput("x", out)};
    if (value.num_inputs() == 2) inputs.push_back(r.BroadcastInput("y", out));
    r.SameDType({inputs[0], inputs.back()});
    Require(r, inputs[0], "x", takes);
    if (check) check(r);
    const Tensor grad = r.Input("out_grad", out);
    if (!grad) {
      StageBuilder stage = r.Stage(name, inputs, "out", out);
      if (rises != nullptr && rises(r)) stage.RisesWith(inputs[0]);
      if (extreme)
        stage.RisesWith(inputs[0], extreme).RisesWith(inputs[1], extreme);
      if (diverges) stage.Diverges();
      if (tests) stage.As(DType::kBool);
      return;
    }
    r.SameDType({inputs[0], grad});
    if (inputs.size() == 2) r.RequireFloat(grad);
    inputs.push_back(grad);
    for (size_t i = 0; i + 1 < inputs.size() && inputs[i]; ++i) {
      const std::string input = i == 0 ? "x" : "y";
      StageBuilder stage = r.Stage(GradKernel(input), inputs, input + "_grad",
                                   r.DimsOf(inputs[i]));
      stage.Terms({{grad}});
      if (slope_diverges) stage.Diverges();
    }
  }
};

Pointwise::Pointwise(const std::string& name, Body value, Takes takes,
                     std::vector<AttrDef> attrs)
    : Entry(name, value.num_inputs() == 1 ? "x" : "x y", "out", nullptr,
            std::move(attrs)),
      traits_(std::make_shared<Traits>(Traits{name, value, takes})) {
  op_.declare = [traits = traits_](Rule& r) { traits->Declare(r); };
  const bool unary = value.num_inputs() == 1;
  const Kernel forward(name, std::move(value));
  GradWith("", unary ? "x out_grad" : "x y out_grad",
           unary ? "x_grad" : "x_grad y_grad", op_.declare);
  for (int i = 0; i < (unary ? 1 : 2); ++i) {
    gradient_kernels_.emplace_back(
        traits_->GradKernel(i == 0 ? "x" : "y"),
        [i, traits = traits_](Scope& s) {
          return traits->slopes[i]
                     ? s[s.num_inputs() - 1] * traits->slopes[i](s)
                     : GradientAt(s, traits->value, i);
        });
  }
}

Pointwise& Pointwise::Slope(Body slope, Body in_y) {
  traits_->slopes = {std::move(slope), std::move(in_y)};
  return *this;
}

Pointwise& Pointwise::OptionalY() {
  op_.inputs[1] = "y?";
  GradWith("", "x y? out_grad", "x_grad y_grad?", op_.declare);
  return *this;
}

Pointwise& Pointwise::Rising(bool (*where)(Rule&)) {
  traits_->rises = where;
  return *this;
}

Pointwise& Pointwise::RisingFor(Reduce extreme) {
  traits_->extreme = extreme;
  return *this;
}

Pointwise& Pointwise::Diverges() {
  traits_->diverges = true;
  return SlopeDiverges();
}

Pointwise& Pointwise::SlopeDiverges() {
  traits_->slope_diverges = true;
  return *this;
}

Pointwise& Pointwise::Flat() {
  gradient_.reset();
  gradient_kernels_.clear();
  return *this;
}

Pointwise& Pointwise::Test() {
  traits_->tests = true;
  return Flat();
}

Pointwise& Pointwise::Check(Declarer check) {
  traits_->check = std::move(check);
  return *this;
}

Reducing::Reducing(Rule& r, const Shape& shape, bool every_dim)
    : in(r.SizedFactors("d", shape)) {
  const int num_dims = static_cast<int>(shape.size());
  const DimSet reduced =
      every_dim || r.attr<std::vector<int64_t>>("axis").empty()
          ? ~DimSet{0}
          : r.Axes("axis", num_dims);
  Dims gone;
  for (int d = 0; d < num_dims; ++d) {
    (HasDim(reduced, d) ? gone : out).push_back(in[d]);
    if (HasDim(reduced, d) && r.attr<bool>("keepdim")) out.emplace_back();
  }
  count = r.Count(gone);
}

std::vector<AttrDef> Reducing::AttrsWith(std::vector<AttrDef> more) {
  more.insert(more.begin(),
              {{.name = "axis", .type = AttrType::kInts, .aliases = {"dim"}},
               {.name = "keepdim",
                .fallback = false,
                .aliases = {"keepdims", "keep_dim"}}});
  return more;
}

Entry SumOf(const std::string& name, const Body& term) {
  const Kernel forward(name, term);
  const Kernel backward(name + "_grad",
                        [term](Scope& s) { return GradientAt(s, term, 0); });
  const auto declare = [=](Rule& r) {
    const Reducing dims(r, r.shape("x"));
    const Tensor x = r.Input("x", dims.in);
    const Tensor grad = r.Input("out_grad", dims.out);
    r.RequireFloat(x);
    r.SameDType({x, grad});
    grad ? r.Stage(backward, {x, grad}, "x_grad", dims.in).Terms({{grad}})
         : r.Stage(forward, {x}, "out", dims.out);
  };
  return Entry(name, "x", "out", declare, Reducing::AttrsWith())
      .GradWith("", "x out_grad", "x_grad", declare);
}

}  // namespace shardwise
