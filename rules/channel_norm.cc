// Norms with a weight for each channel. Whichever dims are split, only the
// statistics move.
#include "rules/norm.h"

namespace shardwise::channel_norm_rules {
namespace {

bool AreLast(const Rule& r) {
  return !r.attr<std::string>("data_format").starts_with("NC");
}

// The number of channels, or 0 after an error.
int64_t Channels(Rule& r) {
  const Shape& x = r.shape("x");
  if (x.size() >= 2) return AreLast(r) ? x.back() : x[1];
  r.Fail("x has shape ", ShapeText(x), ", but needs a batch and channels");
  return 0;
}

Dims Laid(Rule& r, const Dims& n, const Dims& channel) {
  const Dims space = r.Factors("s", r.num_dims("x") - 2);
  return AreLast(r) ? n + space + channel : n + channel + space;
}

void Declare(Rule& r, const Groups& groups) {
  r.Has("out_grad") ? groups.Differentiate(r)
                    : groups.Standardize(r, groups.Moments(r));
}

void InstanceNorm(Rule& r) {
  const Dims n = r.Factor("n");
  const Dims c = r.Factor("c", Channels(r));
  Declare(r, Groups(r, Laid(r, n, c), n + c, c, /*are_rows=*/false));
}

void GroupNorm(Rule& r) {
  const int64_t channels = Channels(r);
  const auto count = r.attr<int64_t>("num_groups");
  if (count < 1 || channels % count != 0)
    return r.Fail("num_groups is ", count, ", which does not divide the ",
                  channels, " channels");
  const Dims n = r.Factor("n");
  const Dims g = r.Factor("g", count);
  const Dims channel = Merged(g + r.Factor("c", channels / count));
  Declare(r,
          Groups(r, Laid(r, n, channel), n + g, channel, /*are_rows=*/false));
}

const Kernel kBlend("blend", [](Scope& s, Expr running, Expr fresh) {
  return running * s.Constant(0) + fresh * (1 - s.Constant(0));
});

void BatchNorm(Rule& r) {
  const Dims n = r.Factor("n");
  const Dims c = r.Factor("c", Channels(r));
  const Groups groups(r, Laid(r, n, c), c, c, /*are_rows=*/false);
  const auto* global = FindAttr<bool>(r.attrs(), "use_global_stats");
  const bool given = global != nullptr ? *global : !r.attr<bool>("training");
  if (r.Has("out_grad")) return groups.Differentiate(r, given);
  const Tensor mean = r.Input("running_mean", c);
  const Tensor variance = r.Input("running_var", c);
  r.RequireDType(mean, groups.statistic);
  r.RequireDType(variance, groups.statistic);
  if (!given && groups.width == 0)
    r.Fail("a channel has no elements, so it has no statistics");
  const auto copy = [&](Tensor x, absl::string_view name) -> Tensor {
    return r.Stage("copy", {x}, name, c).Flops(0);
  };
  const std::pair<Tensor, Tensor> moments =
      given ? std::pair<Tensor, Tensor>{copy(mean, "mean"),
                                        copy(variance, "variance")}
            : groups.Moments(r);
  groups.Standardize(r, moments);
  const auto update = [&](Tensor running, Tensor fresh,
                          absl::string_view name) {
    if (given) {
      copy(running, name);
    } else {
      r.Stage(kBlend, {running, fresh}, name, c)
          .Constants({r.attr<double>("momentum")});
    }
  };
  update(mean, moments.first, "mean_out");
  update(variance, moments.second, "variance_out");
}

const AttrDef kEpsilon{.name = "epsilon",
                       .type = AttrType::kFloat,
                       .fallback = 1e-5,
                       .aliases = {"eps"}};
// Only the place of the channels matters.
const AttrDef kFormat{
    .name = "data_format",
    .type = AttrType::kString,
    .fallback = "NCHW",
    .choices = {"NC", "NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC"}};

const Family kOps(
    "Softmax and norms",
    {
        Standardizing("batch_norm", "x running_mean running_var weight? bias?",
                      "out mean_out variance_out mean variance", BatchNorm,
                      {{.name = "training", .fallback = false},
                       {"momentum", AttrType::kFloat, 0.9},
                       kEpsilon,
                       kFormat,
                       {.name = "use_global_stats"}})
            .Detached("mean_out variance_out")
            .Note("mean_out and variance_out are the running statistics after "
                  "the call."),
        Standardizing("group_norm", "x weight? bias?", "out mean variance",
                      GroupNorm,
                      {{.name = "num_groups",
                        .type = AttrType::kInt,
                        .required = true,
                        .aliases = {"groups"}},
                       kEpsilon,
                       kFormat})
            .ATen("group_norm.default"),
        Standardizing("instance_norm", "x weight? bias?", "out mean variance",
                      InstanceNorm, {kEpsilon, kFormat}),
    });

}  // namespace
}  // namespace shardwise::channel_norm_rules
