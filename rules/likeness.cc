// Ops that read only the shape of x. The result lies as x does.
#include "shardwise/rule/entry.h"

namespace shardwise::likeness_rules {
namespace {

// Zeros, unless it has one of these attributes.
const Kernel kLike("like", [](Scope& s) {
  const Expr value = s.Scalar("fill_value") + s.Scalar("value");
  return value.present() ? value : Expr(0);
});

void Like(Rule& r) {
  const absl::string_view input = r.Has("x") ? "x" : "out_grad";
  const Dims dims = r.Factors("d", r.num_dims(input));
  const DType dtype = r.DTypeOr(r.dtype(input));
  r.ShapeInput(input, dims);
  StageBuilder out = r.Stage(kLike, {}, r.Has("x") ? "out" : "x_grad", dims);
  out.As(dtype).Flops(0);
  for (const char* name : {"fill_value", "value"}) {
    r.RequireHeld(name, dtype);
    if (!IsFinite(r.attr<double>(name), dtype)) out.Diverges();
  }
}

const Kernel kCount("count", [](Scope& s) {
  return Given(static_cast<int64_t>(s.constant(0)) << 32 |
               static_cast<int64_t>(s.constant(1)));
});

// Constants are doubles, so the count goes in two halves.
void Numel(Rule& r) {
  r.ShapeInput("x", r.Factors("d", r.num_dims("x")));
  const int64_t count = NumElements(r.shape("x"));
  r.Stage(kCount, {}, "out", {})
      .Constants({static_cast<double>(count >> 32),
                  static_cast<double>(count & 0xFFFFFFFF)})
      .As(DType::kInt64)
      .Flops(0);
}

AttrDef Value(const char* name) {
  return {.name = name, .type = AttrType::kScalar, .required = true};
}

const AttrDef kDType{"dtype", AttrType::kDType};

const Family kOps("Ops that read only a shape",
                  {
                      Entry("full_like", "x", "out", Like,
                            {Value("fill_value"), kDType})
                          .ATen("full_like.default"),
                      Entry("empty_like", "x", "out", Like, {kDType})
                          .ATen("empty_like.default")
                          .Note("Zeros, so that replicas agree."),
                      Entry("fill", "x", "out", Like, {Value("value")})
                          .Grad("out_grad", "x_grad", Like)
                          .ATen("fill.Scalar"),
                      Entry("numel", "x", "out", Numel)
                          .Note("The global count, as an int64 scalar."),
                  });

}  // namespace
}  // namespace shardwise::likeness_rules
