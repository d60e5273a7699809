#include "rules/dropout.h"

#include <cmath>

namespace shardwise {
namespace dropout_rules {
namespace {

// Neighbouring seeds get unlike keys, by two steps of SplitMix64.
int64_t KeyFor(int64_t seed) {
  auto key = static_cast<uint64_t>(seed);
  for (int step = 0; step < 2; ++step) {
    key += 0x9E3779B97F4A7C15;
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9;
    key = (key ^ key >> 27) * 0x94D049BB133111EB;
    key ^= key >> 31;
  }
  return static_cast<int64_t>(key | 1);
}

// 32 bits from Widynski's Squares generator, which needs no xor: the XPU has
// none.
Expr RandomBits(const Expr& counter, int64_t key) {
  constexpr int64_t kHalf = int64_t{1} << 32;
  const auto upper = [](const Expr& x) {
    return (x >> 32) + Select(x < 0, kHalf, 0);
  };
  const Expr first = counter * Given(key);
  const Expr second = first + Given(key);
  Expr x = first;
  for (const Expr& added : {first, second, first}) {
    x = x * x + added;
    x = x * kHalf + upper(x);
  }
  return upper(x * x + second);
}

Expr RandomBits(Scope& s, absl::Span<const Label> labels) {
  return RandomBits(s.Position(labels), KeyFor(s.attr<int64_t>(kSeed)));
}

Expr Dropped(Scope& s, const Expr& x) {
  const auto* axes = FindAttr<std::vector<int64_t>>(s.attrs(), "axis");
  const auto num_dims = std::ssize(s.labels(0));
  Labels labels;
  for (int64_t d = 0; d < num_dims; ++d) {
    if (axes == nullptr ||
        std::ranges::count(*axes, d) + std::ranges::count(*axes, d - num_dims) >
            0)
      labels.push_back(s.label(0, d));
  }
  return Select(IsKept(s, DropRate(s.attrs(), "p"), labels), x * s.Constant(0),
                0);
}

const Kernel kDropout("dropout", Dropped);
const Kernel kDropoutAdd("dropout_add", [](Scope& s, Expr x, Expr y) {
  return Dropped(s, x) + y;
});

// The gradient draws the mask again.
void Dropout(Rule& r) {
  const absl::string_view input = r.Has("x") ? "x" : "out_grad";
  const Dims dims = r.Factors("d", r.num_dims(input));
  const Tensor x = r.Input(input, dims);
  r.RequireFloat(x);
  r.Axes("axis", r.num_dims(input));
  DeclareDrops(r, "p");
  const double scale = r.attr<std::string>("mode") == "upscale_in_train"
                           ? Upscale(DropRate(r.attrs(), "p"))
                       : r.attr<bool>("training") ? 1
                                                  : 1 - r.attr<double>("p");
  const Tensor y = r.Input("y", dims);
  r.SameDType({x, y});
  (y ? r.Stage(kDropoutAdd, {x, y}, "out", dims)
     : r.Stage(kDropout, {x}, r.Has("x") ? "out" : "x_grad", dims))
      .Constants({scale})
      .Terms({{x}, {y}});
  if (r.op() == "fused_dropout_add_grad")
    r.Stage("copy", {x}, "y_grad", dims).Terms({{x}}).Views();
}

// float32 holds 24 of the bits, so every dtype compares them exactly.
const Kernel kBernoulli("bernoulli", [](Scope& s, Expr x) {
  if (x.present() && s.Largest(!(x >= 0 && x <= 1)) > 0)
    s.Fail("x holds a chance that is not from 0 to 1");
  const Expr bits = RandomBits(s, s.labels(Scope::kResult)) >> 8;
  return x.present() ? bits < x * 0x1p24
                     : bits < Given(std::ceil(s.attr<double>("p") * 0x1p24));
});

void Bernoulli(Rule& r) {
  const Dims dims = r.Factors("d", r.num_dims("x"));
  const auto* p = FindAttr<double>(r.attrs(), "p");
  if (p != nullptr && (*p < 0 || *p > 1))
    r.Fail("p is ", *p, ", but must be from 0 to 1");
  const Tensor x = p != nullptr ? r.ShapeInput("x", dims) : r.Input("x", dims);
  r.RequireFloat(x);
  r.Draws();
  r.Stage(kBernoulli, {p != nullptr ? Tensor() : x}, "out", dims)
      .As(r.dtype("x"));
}

const AttrDef kRate{"p", AttrType::kFloat, 0.5};
const AttrDef kMode{.name = "mode",
                    .type = AttrType::kString,
                    .fallback = "upscale_in_train",
                    .choices = {"upscale_in_train", "downscale_in_infer"}};

const Family kOps(
    "Random numbers",
    {
        Entry("dropout", "x", "out", Dropout,
              {kRate,
               {"axis", AttrType::kInts},
               TrainingAttr(),
               kMode,
               SeedAttr()})
            .GradWith("", "out_grad", "x_grad", Dropout)
            .ATen("dropout.default")
            .Note("With `axis` the mask varies along those dims alone. A "
                  "partial sum passes."),
        Entry("fused_dropout_add", "x y", "out", Dropout,
              {kRate, TrainingAttr(), kMode, SeedAttr()})
            .GradWith("", "out_grad", "x_grad y_grad", Dropout)
            .Note("`dropout(x) + y`. A partial sum passes through both."),
        Entry("bernoulli", "x", "out", Bernoulli,
              {{"p", AttrType::kFloat}, SeedAttr()})
            .Detached("out")
            .ATen("bernoulli.default")
            .Note("1 with the chance x, or `p`, and else 0."),
    });

const Refusal kPoisson(
    "poisson",
    "its draws are rejected by comparing rounded values, so devices would not "
    "agree on them; draw it outside the graph");

}  // namespace
}  // namespace dropout_rules

double DropRate(const Attrs& attrs, absl::string_view name) {
  return GetAttr<bool>(attrs, "training") ? GetAttr<double>(attrs, name) : 0;
}

void DeclareDrops(Rule& r, absl::string_view name) {
  const auto rate = r.attr<double>(name);
  if (rate < 0 || rate > 1)
    r.Fail(name, " is ", rate, ", but must be from 0 to 1");
  if (DropRate(r.attrs(), name) > 0) r.Draws();
}

Expr IsKept(Scope& s, double rate, absl::Span<const Label> labels) {
  if (rate == 0) return {};
  return dropout_rules::RandomBits(s, labels) >=
         Given(std::ceil(rate * 0x1p32));
}

}  // namespace shardwise
