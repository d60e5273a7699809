// The two ops of dynamic loss scaling, each over many gradients. An axis splits
// the same dim of all that have it.
#include <cmath>

#include "shardwise/rule/entry.h"

namespace shardwise::loss_scaling_rules {
namespace {

std::vector<Tensor> Gradients(Rule& r) {
  std::vector<Tensor> all;
  Dims shared;
  for (std::string name = "x0"; r.Has(name);
       name = absl::StrCat("x", all.size())) {
    Dims dims;
    for (const int64_t size : r.shape(name)) {
      const size_t d = dims.size();
      if (d == shared.size())
        shared = shared + r.Factor(absl::StrCat("d", d), size);
      dims = dims + (size == r.Count({shared[d]})
                         ? Dims{shared[d]}
                         : Sectioned({shared[d]}, {size}));
    }
    all.push_back(r.Input(name, dims));
    r.RequireFloat(all.back());
  }
  return all;
}

// Of shape [] or [1].
Tensor One(Rule& r, absl::string_view name) {
  return r.Input(name, r.num_dims(name) == 0 ? Dims() : Unsplit(1));
}

// The first input at the result's places. They are the same, but for their
// labels.
Expr InPlace(Scope& s) {
  Picks picks;
  for (size_t d = 0; d < s.labels(0).size(); ++d) {
    const Label from = s.labels(0)[d];
    const Label to = s.labels(Scope::kResult)[d];
    if (from.id != to.id) picks.push_back({from, s.Position({to})});
  }
  return s.Gather(s[0], picks);
}

void EachBy(Rule& r, absl::string_view kernel, const std::vector<Tensor>& all,
            Tensor other) {
  for (size_t i = 0; i < all.size(); ++i)
    r.Stage(kernel, {all[i], other}, absl::StrCat("out", i), r.DimsOf(all[i]));
}

const Kernel kUnscale("unscale", [](Scope& s) { return InPlace(s) / s[1]; });
const Kernel kAnyInfinite("any_infinite", [](Scope& s) {
  Expr found;
  for (int i = 0; i < s.num_inputs(); ++i)
    found = s.Keep(found || s.Fold(Reduce::kAny, !(Abs(s[i]) < HUGE_VAL)));
  return found;
});

void Unscale(Rule& r) {
  const Tensor scale = One(r, "scale");
  const std::vector<Tensor> all = Gradients(r);
  r.RequireFloat(scale);
  r.Stage(kAnyInfinite, all, "found_infinite", Unsplit(1))
      .ReducedBy(Reduce::kAny)
      .As(DType::kBool);
  EachBy(r, kUnscale, all, scale);
}

const Kernel kZeroIf("zero_if",
                     [](Scope& s) { return Select(s[1], 0, InPlace(s)); });

// In these, a count starts again once it is due.
Expr IsDue(Scope& s, const Expr& steps, bool bad) {
  return steps + 1 ==
         s.Scalar(bad ? "decr_every_n_nan_or_inf" : "incr_every_n_steps");
}

// The constant says whether it counts the bad steps.
const Kernel kSteps("count_steps", [](Scope& s, Expr steps, Expr found) {
  if (s.attr<bool>("stop_update")) return steps;
  const bool bad = s.constant(0) != 0;
  return Select((bad ? found : !found) && !IsDue(s, steps, bad), steps + 1, 0);
});
const Kernel kRescale("rescale", [](Scope& s, Expr scale, Expr found, Expr good,
                                    Expr bad) {
  if (s.attr<bool>("stop_update")) return scale;
  const Expr grown = scale * s.Scalar("incr_ratio");
  return Select(
      found,
      Select(IsDue(s, bad, true), Max(scale * s.Scalar("decr_ratio"), 1),
             scale),
      Select(IsDue(s, good, false) && Abs(grown) < HUGE_VAL, grown, scale));
});

void UpdateScaling(Rule& r) {
  const Tensor found = One(r, "found_infinite");
  const Tensor scale = One(r, "prev_loss_scaling");
  const Tensor good = One(r, "in_good_steps");
  const Tensor bad = One(r, "in_bad_steps");
  const std::vector<Tensor> all = Gradients(r);
  r.RequireDType(found, DType::kBool);
  if (r.dtype("prev_loss_scaling") != DType::kFloat64)
    r.RequireDType(scale, DType::kFloat32);
  r.RequireIndex(good);
  r.RequireIndex(bad);
  for (const char* name : {"incr_every_n_steps", "decr_every_n_nan_or_inf"}) {
    if (r.attr<int64_t>(name) < 1)
      r.Fail(name, " is ", r.attr<int64_t>(name), ", but must be positive");
  }
  r.Stage(kRescale, {scale, found, good, bad}, "loss_scaling", r.DimsOf(scale));
  r.Stage(kSteps, {good, found}, "out_good_steps", r.DimsOf(good))
      .Constants({0.0});
  r.Stage(kSteps, {bad, found}, "out_bad_steps", r.DimsOf(bad))
      .Constants({1.0});
  EachBy(r, kZeroIf, all, found);
}

const Family kOps(
    "Optimizers",
    {
        Entry("check_finite_and_unscale", "scale x*", "found_infinite out*",
              Unscale)
            .Note("Divides each x by scale. Over split ones, found_infinite is "
                  "P(any)."),
        Entry("update_loss_scaling",
              "found_infinite prev_loss_scaling in_good_steps in_bad_steps x*",
              "loss_scaling out_good_steps out_bad_steps out*", UpdateScaling,
              {{"incr_every_n_steps", AttrType::kInt, int64_t{2000}},
               {"decr_every_n_nan_or_inf", AttrType::kInt, int64_t{1}},
               {"incr_ratio", AttrType::kFloat, 2.0},
               {"decr_ratio", AttrType::kFloat, 0.5},
               {.name = "stop_update", .fallback = false}})
            .Note("Each x becomes zeros if found_infinite."),
    });

}  // namespace
}  // namespace shardwise::loss_scaling_rules
