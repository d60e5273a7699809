// A step of an optimizer on one weight. Paddle's ops write in place, and these
// give the new values.
#include "shardwise/rule/entry.h"

namespace shardwise::optimizers_rules {
namespace {

// What every optimizer takes. State is in the dtype in which param is computed.
class Weight {
 public:
  explicit Weight(Rule& r) : r_(r) {
    r.RequireFloat(param_);
    if (r.dtype("grad") != Accumulator(r.dtype("param")))
      r.SameDType({param_, grad_});
    RequireWith("multi_precision", "master_param");
  }

  const Dims& dims() const { return dims_; }
  Tensor grad() const { return grad_; }

  Tensor State(absl::string_view name, const Dims& own) const {
    const Tensor state = r_.Input(name, own);
    r_.RequireDType(state, Accumulator(r_.dtype("param")));
    return state;
  }
  // Of shape [] or [1].
  Dims One(absl::string_view name) const {
    return r_.num_dims(name) == 0 ? Dims() : Unsplit(1);
  }

  // The flag may be left out, since the input says as much.
  void RequireWith(absl::string_view flag, absl::string_view input) const {
    const auto* is_set = FindAttr<bool>(r_.attrs(), flag);
    if (is_set != nullptr && *is_set != r_.Has(input))
      r_.Fail("give ", input, " if ", flag, " is True, and not otherwise");
  }

  // `kernel` gets the weight and the learning rate before `inputs`.
  void Update(absl::string_view kernel, std::vector<Tensor> inputs) const {
    inputs.insert(inputs.begin(), {master_ ? master_ : param_, rate_});
    const Tensor updated =
        r_.Stage(kernel, inputs, master_ ? "master_param_out" : "param_out",
                 dims_)
            .Flops(4);
    if (master_)
      r_.Stage("copy", {updated}, "param_out", dims_)
          .As(r_.dtype("param"))
          .Flops(0);
  }

 private:
  Rule& r_;
  const Dims dims_ = r_.Factors("d", r_.num_dims("param"));
  const Tensor param_ = r_.Input("param", dims_);
  const Tensor grad_ = r_.Input("grad", dims_);
  const Tensor master_ = State("master_param", dims_);
  const Tensor rate_ = State("learning_rate", One("learning_rate"));
};

const Kernel kSgd("sgd", [](Expr param, Expr rate, Expr grad) {
  return param - rate * grad;
});

void Sgd(Rule& r) {
  const Weight weight(r);
  weight.Update(kSgd, {weight.grad()});
}

Expr Unless(const Expr& skips, const Expr& old, const Expr& fresh) {
  return skips.present() ? Select(skips, old, fresh) : fresh;
}

// The constants are the decay, and the power of the gradient.
const Kernel kMoment("moment", [](Scope& s, Expr moment, Expr grad,
                                  Expr skips) {
  const Expr term = s.constant(1) == 2 ? grad * grad : grad;
  return Unless(skips, moment,
                moment * s.Constant(0) + term * (1 - s.Constant(0)));
});
const Kernel kPeak("moment_max", [](Expr peak, Expr moment, Expr skips) {
  return Unless(skips, peak, Max(peak, moment));
});
const Kernel kPower("beta_pow", [](Scope& s, Expr power, Expr skips) {
  return Unless(skips, power, power * s.Constant(0));
});
const Kernel kAdam("adam", [](Scope& s, Expr param, Expr base_rate, Expr first,
                              Expr second, Expr first_pow, Expr second_pow,
                              Expr skips) {
  const Expr rate = base_rate * s.Scalar("lr_ratio");
  const Expr step =
      first /
      (Sqrt(second) / s.Keep(Sqrt(1 - second_pow)) + s.Scalar("epsilon")) *
      s.Keep(rate / (1 - first_pow));
  const Expr kept = s.attr<bool>("with_decay")
                        ? param * s.Keep(1 - rate * s.Scalar("coeff"))
                        : param;
  return Unless(skips, param, kept - step);
});

void Adam(Rule& r) {
  const Weight weight(r);
  const Dims& dims = weight.dims();
  weight.RequireWith("amsgrad", "moment2_max");
  if (r.attr<double>("epsilon") < 0)
    r.Fail("epsilon is ", r.attr<double>("epsilon"),
           ", but cannot be negative");
  const Tensor skips = r.Input("skip_update", weight.One("skip_update"));
  r.RequireDType(skips, DType::kBool);
  const Tensor peak = weight.State("moment2_max", dims);
  std::array<Tensor, 2> moments;
  std::array<Tensor, 2> powers;
  for (int i = 0; i < 2; ++i) {
    moments[i] = weight.State(absl::StrCat("moment", i + 1), dims);
    const std::string name = absl::StrCat("beta", i + 1, "_pow");
    powers[i] = weight.State(name, weight.One(name));
  }
  for (int i = 0; i < 2; ++i) {
    const std::string name = absl::StrCat("beta", i + 1);
    const auto beta = r.attr<double>(name);
    if (beta < 0 || beta >= 1)
      r.Fail(name, " is ", beta, ", but must be from 0 to below 1");
    moments[i] = r.Stage(kMoment, {moments[i], weight.grad(), skips},
                         absl::StrCat("moment", i + 1, "_out"), dims)
                     .Constants({beta, i + 1.0})
                     .Flops(3);
    r.Stage(kPower, {powers[i], skips}, name + "_pow_out", r.DimsOf(powers[i]))
        .Constants({beta});
  }
  if (peak)
    moments[1] =
        r.Stage(kPeak, {peak, moments[1], skips}, "moment2_max_out", dims);
  weight.Update(kAdam, {moments[0], moments[1], powers[0], powers[1], skips});
}

const AttrDef kMultiPrecision{.name = "multi_precision"};

Entry AdamWith(const char* name, std::vector<AttrDef> attrs) {
  attrs.insert(attrs.begin(), {{"beta1", AttrType::kFloat, 0.9},
                               {"beta2", AttrType::kFloat, 0.999},
                               {"epsilon", AttrType::kFloat, 1e-8},
                               {.name = "lazy_mode", .fallback = false},
                               kMultiPrecision,
                               {.name = "amsgrad"}});
  return {name,
          "param grad learning_rate moment1 moment2 moment2_max? beta1_pow "
          "beta2_pow master_param? skip_update?",
          "param_out moment1_out moment2_out moment2_max_out? beta1_pow_out "
          "beta2_pow_out master_param_out?",
          Adam, std::move(attrs)};
}

const Family kOps(
    "Optimizers",
    {
        Entry("sgd", "param learning_rate grad master_param?",
              "param_out master_param_out?", Sgd, {kMultiPrecision}),
        AdamWith("adam", {}),
        AdamWith("adamw", {{"lr_ratio", AttrType::kFloat, 1.0},
                           {.name = "coeff",
                            .type = AttrType::kFloat,
                            .fallback = 0.01,
                            .aliases = {"weight_decay"}},
                           {.name = "with_decay", .fallback = true}}),
    });

}  // namespace
}  // namespace shardwise::optimizers_rules
