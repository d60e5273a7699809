// References for the optimizers and for loss scaling.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "shardwise/verify/references/indexing.h"

namespace shardwise::optimizers_references {
namespace {

using Input = Example::Input;

double One(const ReferenceCall& call, absl::string_view name) {
  const Values* values = call.input(name);
  return values != nullptr ? values->data[0] : 0;
}

// Sets the output `to` to a number in the shape of the input `from`.
void SetOne(ReferenceCall& call, absl::string_view from, absl::string_view to,
            double value) {
  call.Set(to, {call.input(from)->shape, {value}});
}

Values Weight(const ReferenceCall& call) {
  const Values* master = call.input("master_param");
  return master != nullptr ? *master : *call.input("param");
}

void SetWeight(ReferenceCall& call, const Values& weight) {
  call.Set("param_out", weight);
  call.Set("master_param_out", weight);
}

void Sgd(ReferenceCall& call) {
  Values weight = Weight(call);
  for (size_t i = 0; i < weight.data.size(); ++i)
    weight.data[i] -= One(call, "learning_rate") * call.input("grad")->data[i];
  SetWeight(call, weight);
}

void Adam(ReferenceCall& call) {
  const bool skips = One(call, "skip_update") != 0;
  const auto beta1 = call.attr<double>("beta1");
  const auto beta2 = call.attr<double>("beta2");
  const double rate =
      One(call, "learning_rate") * NumberAttr(call, "lr_ratio", 1);
  const double decay =
      call.attr<bool>("with_decay") ? call.attr<double>("coeff") : 0;
  const Values* so_far = call.input("moment2_max");
  Values weight = Weight(call);
  Values first = *call.input("moment1");
  Values second = *call.input("moment2");
  Values peak = so_far != nullptr ? *so_far : second;
  for (size_t i = 0; !skips && i < weight.data.size(); ++i) {
    const double grad = call.input("grad")->data[i];
    first.data[i] = beta1 * first.data[i] + (1 - beta1) * grad;
    second.data[i] = beta2 * second.data[i] + (1 - beta2) * grad * grad;
    peak.data[i] = so_far != nullptr ? Larger(peak.data[i], second.data[i])
                                     : second.data[i];
    if (decay != 0) weight.data[i] *= 1 - rate * decay;
    weight.data[i] -= rate * (first.data[i] / (1 - One(call, "beta1_pow"))) /
                      (std::sqrt(peak.data[i] / (1 - One(call, "beta2_pow"))) +
                       call.attr<double>("epsilon"));
  }
  SetWeight(call, weight);
  call.Set("moment1_out", std::move(first));
  call.Set("moment2_out", std::move(second));
  call.Set("moment2_max_out", std::move(peak));
  SetOne(call, "beta1_pow", "beta1_pow_out",
         One(call, "beta1_pow") * (skips ? 1 : beta1));
  SetOne(call, "beta2_pow", "beta2_pow_out",
         One(call, "beta2_pow") * (skips ? 1 : beta2));
}

Domain State(const OpCall& /*call*/, absl::string_view input) {
  if (input.substr(0, 7) == "moment2") return {Domain::kPositive};
  return {input.substr(0, 4) == "beta" || input == "learning_rate"
              ? Domain::kFraction
              : Domain::kAny};
}

// Sets each out to `function` of its x.
template <typename Function>
void MapAll(ReferenceCall& call, const Function& function) {
  for (int i = 0; const Values* x = call.input(absl::StrCat("x", i)); ++i) {
    Values out = *x;
    for (double& value : out.data) value = function(value);
    call.Set(absl::StrCat("out", i), std::move(out));
  }
}

void Unscale(ReferenceCall& call) {
  bool found = false;
  MapAll(call, [&](double x) {
    found = found || !std::isfinite(x);
    return x / One(call, "scale");
  });
  call.Set("found_infinite", {{1}, {found ? 1.0 : 0.0}});
}

void UpdateScaling(ReferenceCall& call) {
  const bool found = One(call, "found_infinite") != 0;
  MapAll(call, [&](double x) { return found ? 0 : x; });
  double scale = One(call, "prev_loss_scaling");
  double good = One(call, "in_good_steps");
  double bad = One(call, "in_bad_steps");
  if (!call.attr<bool>("stop_update")) {
    good = found ? 0 : good + 1;
    bad = found ? bad + 1 : 0;
    if (bad == NumberAttr(call, "decr_every_n_nan_or_inf")) {
      bad = 0;
      scale = Larger(scale * call.attr<double>("decr_ratio"), 1);
    } else if (good == NumberAttr(call, "incr_every_n_steps")) {
      good = 0;
      const double grown = scale * call.attr<double>("incr_ratio");
      if (grown <= (DTypeOf(call.call(), "loss_scaling") == DType::kFloat64
                        ? DBL_MAX
                        : FLT_MAX))
        scale = grown;
    }
  }
  SetOne(call, "prev_loss_scaling", "loss_scaling", scale);
  SetOne(call, "in_good_steps", "out_good_steps", good);
  SetOne(call, "in_bad_steps", "out_bad_steps", bad);
}

Domain Scaling(const OpCall& /*call*/, absl::string_view input) {
  if (input.substr(0, 3) == "in_") return {Domain::kIndex, 2};
  return {input.find("scal") != absl::string_view::npos ? Domain::kPositive
                                                        : Domain::kAny};
}

std::vector<Example> SgdExamples(const Sizes& s, DType dtype) {
  const DType wide = Accumulator(dtype);
  return {{{Input{{s[0], s[1]}}, Input{{1}, wide}, Input{{s[0], s[1]}}}},
          {{Input{{s[2]}}, Input{{}, wide}, Input{{s[2]}, wide},
            Input{{s[2]}, wide}}}};
}

std::vector<Example> AdamExamples(const Sizes& s, DType dtype) {
  const Input one{{1}, Accumulator(dtype)};
  const Input matrix{{s[0], s[3]}, one.dtype};
  const Input row{{s[2]}, one.dtype};
  return {{{Input{matrix.shape},
            Input{matrix.shape},
            one,
            matrix,
            matrix,
            {},
            one,
            one}},
          {{Input{row.shape}, row, one, row, row, row, one, one, row,
            Input{{}, DType::kBool}},
           {{"beta1", 0.5}, {"beta2", 0.75}, {"epsilon", 0.25}}}};
}

std::vector<Example> UnscaleExamples(const Sizes& s, DType dtype) {
  return {{{Input{{1}, Accumulator(dtype)}, Input{{s[0], s[1]}},
            Input{{s[2] + 1}}, Input{{s[0], s[3]}}}}};
}

std::vector<Example> ScalingExamples(const Sizes& s, DType dtype) {
  const Input count{{1}, DType::kInt32};
  return {{{Input{{1}, DType::kBool}, Input{{1}, Accumulator(dtype)}, count,
            count, Input{{s[0], s[1]}}, Input{{s[2] + 1}}},
           {{"incr_every_n_steps", int64_t{2}},
            {"decr_every_n_nan_or_inf", int64_t{2}}}}};
}

const BuiltInReferences kReferences(
    {{"sgd", {Sgd, SgdExamples, nullptr, State}},
     {"adam", {Adam, AdamExamples, nullptr, State}},
     {"adamw", {Adam, AdamExamples, nullptr, State}},
     {"check_finite_and_unscale", {Unscale, UnscaleExamples, nullptr, Scaling}},
     {"update_loss_scaling",
      {UpdateScaling, ScalingExamples, nullptr, Scaling}}});

}  // namespace
}  // namespace shardwise::optimizers_references
