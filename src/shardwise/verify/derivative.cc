#include "shardwise/verify/derivative.h"

#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "shardwise/base/interrupt.h"
#include "shardwise/base/status.h"
#include "shardwise/rule/gradient.h"
#include "shardwise/verify/compare.h"
#include "shardwise/verify/inputs.h"

namespace shardwise {
namespace {

// Unlike, so that a gradient cannot confuse two dims.
constexpr Sizes kSizes = {3, 5, 4, 2, 3};
// Of each input, in each draw.
constexpr int64_t kMostElements = 16;
// A slope is wrong only if it is at all of these: a long step bends, and a
// short one drowns in rounding.
constexpr double kSteps[] = {0x1p-12, 0x1p-8, 0x1p-18};
constexpr size_t kMostRemembered = 4096;

struct Finding {
  bool has_forward = false;
  bool tested = false;
  std::optional<Failure> failure;
};

// One call of a forward op on drawn values, and a loss: the dot product of its
// results with drawn gradients.
class Differences {
 public:
  Differences(const OpCall& call, const GradientCall& gradient,
              Finding& finding)
      : call_(call), gradient_(gradient), finding_(finding) {}

  absl::Status Test(const Reference& reference, const Recipe& recipe) {
    const TensorIds& ids = call_.declaration.inputs;
    inputs_.assign(ids.size(), std::nullopt);
    is_narrow_.resize(call_.declaration.tensors.size(), !reference.marks_noise);
    std::vector<Domain> domains(ids.size());
    for (size_t i = 0; i < ids.size(); ++i) {
      if (ids[i] == kAbsent) continue;
      if (reference.domain)
        domains[i] = reference.domain(call_, OperandName(call_.op->inputs, i));
      inputs_[i] = DrawValues(SpecOf(ids[i]), domains[i], recipe, random_);
    }
    SW_ASSIGN_OR_RETURN(results_, ComputeReference(call_, inputs_));
    // Somebody else's reference may work in float32. All of a result then fits
    // that, in every draw.
    for (size_t id = 0; id < results_.size(); ++id) {
      const auto fits = [](double x) {
        return !(std::abs(static_cast<float>(x) - x) > 0);
      };
      if (const auto& values = results_[id]; values && is_narrow_[id])
        is_narrow_[id] = absl::c_all_of(values->data, fits);
    }
    SW_ASSIGN_OR_RETURN(const ValueList grads, RunGradient());
    for (size_t i = 0; i < ids.size() && !finding_.failure; ++i) {
      const int output = gradient_.input_grads[i];
      auto& input = inputs_[i];
      if (!input || !IsFloat(SpecOf(ids[i]).dtype()) || output == kAbsent ||
          output >= std::ssize(grads)) {
        continue;
      }
      const auto& grad = grads[output];
      if (!grad) continue;
      const std::string name = OperandName(gradient_.op->outputs, output);
      if (grad->shape != input->shape) {
        Fail(name,
             absl::StrCat(" has shape ", ShapeText(grad->shape),
                          " for an input of shape ", ShapeText(input->shape)));
        break;
      }
      SW_RETURN_IF_ERROR(TestInput(*input, domains[i].frozen, name, *grad));
    }
    return absl::OkStatus();
  }

 private:
  // How much the loss changes, and the size of the terms that do.
  struct Change {
    double loss = 0;
    double size = 0;
    double rounding = 0;
  };

  // A slope, and how far off it may be in all and from rounding alone.
  struct Estimate {
    double slope = 0;
    double error = 0;
    double rounding = 0;
  };

  TensorSpec SpecOf(int id) const {
    return call_.SpecOf(
        id, Layout::Replicated(call_.declaration.tensors[id].dims.size()));
  }

  // Its outputs.
  absl::StatusOr<ValueList> RunGradient() {
    const Declaration& declaration = call_.declaration;
    weights_.assign(results_.size(), std::nullopt);
    Specs specs;
    ValueList values;
    for (const GradientInput& input : gradient_.inputs) {
      specs.emplace_back();
      auto& value = values.emplace_back();
      if (input.kind == GradientInput::kNone) continue;
      const bool is_input = input.kind == GradientInput::kInput;
      const int id =
          (is_input ? declaration.inputs : declaration.outputs)[input.index];
      specs.back() = SpecOf(id);
      value = is_input ? inputs_[input.index] : results_[id];
      if (input.kind == GradientInput::kOutputGrad)
        value = weights_[id] = DrawValues(SpecOf(id), {}, Recipe(), random_);
    }
    SW_ASSIGN_OR_RETURN(const OpCall call,
                        Declare(*gradient_.op, specs, gradient_.attrs));
    SW_ASSIGN_OR_RETURN(const ValueList all, ComputeReference(call, values));
    ValueList outputs;
    for (const int id : call.declaration.outputs)
      outputs.push_back(id == kAbsent ? std::nullopt : all[id]);
    return outputs;
  }

  // `element` is one of the inputs'.
  absl::StatusOr<Change> Move(double& element, double step) {
    const double before = std::exchange(element, element + step);
    const absl::StatusOr<ValueList> moved = ComputeReference(call_, inputs_);
    element = before;
    SW_RETURN_IF_ERROR(moved.status());
    Change change;
    double hidden = 0;  // The largest move that rounding could have hidden.
    for (size_t id = 0; id < weights_.size(); ++id) {
      const auto& weights = weights_[id];
      const auto& from = results_[id];
      const auto& to = (*moved)[id];
      const double unit = is_narrow_[id] ? 0x1p-22 : 0x1p-46;
      for (size_t e = 0; weights && from && to && e < weights->data.size();
           ++e) {
        const double term = weights->data[e] * (to->data[e] - from->data[e]);
        change.loss += term;
        change.size += std::abs(term);
        const double rounding =
            unit * std::abs(weights->data[e] * from->data[e]);
        hidden = std::max(hidden, rounding);
        // The input is rounded too.
        if (term != 0)
          change.rounding += rounding + unit * std::abs(before * term / step);
      }
    }
    change.rounding += hidden;
    return change;
  }

  absl::StatusOr<Estimate> Slope(double& element, double step) {
    SW_ASSIGN_OR_RETURN(const Change up, Move(element, step));
    SW_ASSIGN_OR_RETURN(const Change down, Move(element, -step));
    SW_ASSIGN_OR_RETURN(const Change half_up, Move(element, step / 2));
    SW_ASSIGN_OR_RETURN(const Change half_down, Move(element, -step / 2));
    const double wide = (up.loss - down.loss) / (2 * step);
    const double narrow = (half_up.loss - half_down.loss) / step;
    // Zero for a parabola, and the jump of the slope at a kink.
    const double kink =
        (4 * (half_up.loss + half_down.loss) - up.loss - down.loss) / step;
    const double rounding = (0x1p-20 * up.size + up.rounding) / step + floor_;
    return Estimate{(4 * narrow - wide) / 3,
                    4 * (std::abs(wide - narrow) + std::abs(kink)) + rounding,
                    rounding};
  }

  absl::Status TestInput(Values& input, Range frozen, const std::string& name,
                         const Values& grad) {
    // A formula for a slope may cancel where that has all but vanished.
    floor_ = 0x1p-40 * (1 + LargestMagnitude(input));
    const int64_t size = std::ssize(input.data);
    for (int64_t n = 0; n < std::min(size, kMostElements); ++n) {
      SW_RETURN_IF_ERROR(CheckInterrupt());
      const int64_t e = size <= kMostElements ? n : random_.Below(size);
      const double claimed = grad.data[e];
      Estimate found;
      // A slope that is no number, outside the op's domain, contradicts
      // nothing.
      const auto differs = [&] {
        return std::isfinite(found.slope + found.error) &&
               !(std::abs(claimed - found.slope) <= found.error);
      };
      if (e < frozen.start || e >= frozen.end()) {
        for (const double step : kSteps) {
          SW_ASSIGN_OR_RETURN(const Estimate next, Slope(input.data[e], step));
          // A step whose rounding would hide the difference cannot clear it.
          if (step != kSteps[0] &&
              next.rounding > std::abs(claimed - found.slope) / 2)
            continue;
          found = next;
          if (!differs()) break;
        }
      }
      finding_.tested |= std::isfinite(found.slope);
      if (!differs()) continue;
      Failure& failure = Fail(name, "");
      failure.index = IndexOf(input.shape, e);
      failure.actual = claimed;
      failure.expected = found.slope;
      failure.tolerance = found.error;
      absl::StrAppendFormat(
          &failure.message,
          "%s is %.9g where the input is %.9g, but finite differences give "
          "%.9g",
          failure.index.empty() ? "" : ShapeText(failure.index), claimed,
          input.data[e], found.slope);
      break;
    }
    return absl::OkStatus();
  }

  Failure& Fail(const std::string& name, absl::string_view rest) {
    return finding_.failure.emplace(
        Failure{.message = absl::StrCat("it is not the derivative of ",
                                        Printable(call_.op->name), ": ",
                                        Printable(name), rest),
                .step = "the reference of " + Printable(gradient_.op->name),
                .tensor = name});
  }

  const OpCall& call_;
  const GradientCall& gradient_;
  Finding& finding_;
  Random random_{0};
  ValueList inputs_;
  ValueList results_;  // By the declaration's ids,
  ValueList weights_;  // as are the gradients that were drawn for them.
  double floor_ = 0;
  std::vector<bool> is_narrow_;  // By the declaration's ids.
};

// `example` of `forward`, if that is a valid call whose gradient is `op`.
absl::Status TestExample(const OpDef& forward, const Reference& reference,
                         const Example& example, const OpDef& op,
                         Finding& finding) {
  SW_ASSIGN_OR_RETURN(const Specs inputs,
                      example.InputsOn(Mesh(), DType::kFloat64));
  const absl::StatusOr<OpCall> call = Declare(forward, inputs, example.attrs);
  if (!call.ok()) return absl::OkStatus();
  const absl::StatusOr<GradientCall> gradient = GradientOf(*call);
  // One that is named as the gradient but cannot be wired up is not tested.
  finding.has_forward |= !gradient.ok() && op.name == forward.name + "_grad";
  if (!gradient.ok() || gradient->op != &op) return absl::OkStatus();
  finding.has_forward = true;
  Differences differences(*call, *gradient, finding);
  std::vector<Recipe> recipes = {
      {}, {.level = 3}, {.level = 5, .sign = 1}, {.level = 5, .sign = -1}};
  // The thresholds of somebody else's op may lie anywhere.
  if (!reference.marks_noise) {
    for (const int level : {-10, 8, 17}) recipes.push_back({.level = level});
  }
  for (const Recipe& recipe : recipes) {
    if (finding.failure) break;
    const absl::Status status = differences.Test(reference, recipe);
    // A reference may refuse the example, or its values.
    if (!absl::IsInvalidArgument(status)) SW_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

// `example` with the attributes that `forward` shares with `call`.
Example WithAttrsOf(const OpCall& call, const OpDef& forward, Example example) {
  for (const auto& attr : call.attrs) {
    const auto named = [&](const auto& other) {
      return other.first == attr.first;
    };
    if (absl::c_none_of(forward.attrs, [&](const AttrDef& def) {
          return def.name == attr.first;
        })) {
      continue;
    }
    std::erase_if(example.attrs, named);
    example.attrs.push_back(attr);
  }
  return example;
}

// The forward call that `call` seems to be the gradient of, going by names.
Example ExampleLike(const OpCall& call, const OpDef& forward) {
  Example example;
  for (size_t i = 0; i < forward.inputs.size(); ++i) {
    const std::string name = OperandName(forward.inputs, i);
    int id = call.FindTensor(name);
    if (id == kAbsent) id = call.FindTensor(name + "_grad");
    example.inputs.emplace_back();
    if (id == kAbsent) continue;
    const TensorDecl& tensor = call.declaration.tensors[id];
    example.inputs.back() = {
        tensor.shape(), IsFloat(tensor.dtype) ? DType::kFloat64 : tensor.dtype};
  }
  return WithAttrsOf(call, forward, std::move(example));
}

// On every example as it is, or with `own_attrs` on the first that takes the
// call's. `call` is one of `op`, or of its forward op.
absl::StatusOr<Finding> Test(const OpDef& op, const OpCall& call,
                             const std::vector<std::string>& ops,
                             bool own_attrs) {
  Finding finding;
  for (const std::string& name : ops) {
    SW_ASSIGN_OR_RETURN(const OpDef* forward, FindOp(name));
    if (forward->name != name ||
        (!forward->gradient && op.name != name + "_grad"))
      continue;
    const absl::StatusOr<const Reference*> found = FindReference(name);
    if (!found.ok()) continue;
    const Reference& reference = **found;
    std::vector<Example> examples;
    if (reference.examples)
      examples = reference.examples(kSizes, DType::kFloat64);
    if (own_attrs) examples.push_back(ExampleLike(call, *forward));
    for (const Example& example : examples) {
      SW_RETURN_IF_ERROR(TestExample(
          *forward, reference,
          own_attrs ? WithAttrsOf(call, *forward, example) : example, op,
          finding));
      if (finding.failure) return finding;
      if (own_attrs && finding.tested) break;
    }
  }
  return finding;
}

}  // namespace

absl::StatusOr<std::optional<Failure>> CheckDerivative(const OpCall& call,
                                                       Report& report) {
  const auto is_gradient = [](const std::string& input) {
    return absl::StrContains(input, "_grad");
  };
  if (!is_gradient(call.op->name) &&
      absl::c_none_of(call.op->inputs, is_gradient))
    return std::nullopt;
  // References are never replaced, so a finding holds until an op is added.
  thread_local absl::flat_hash_map<std::string, Finding> findings;
  if (findings.size() > kMostRemembered) findings.clear();
  const std::vector<std::string> ops = Ops();
  std::string key = absl::StrCat(ops.size(), " ", call.op->name);
  Finding all;
  for (const bool own_attrs : {false, true}) {
    for (size_t i = 0; own_attrs && i < call.attrs.size(); ++i) {
      if (call.op->attrs[i].type != AttrType::kShape)
        absl::StrAppend(&key, " ", AttrText(call.attrs[i].second));
    }
    if (own_attrs && all.tested && call.attrs.empty()) break;
    if (own_attrs) key += ";";
    auto known = findings.find(key);
    if (known == findings.end()) {
      SW_ASSIGN_OR_RETURN(Finding finding,
                          Test(*call.op, call, ops, own_attrs));
      known = findings.insert_or_assign(key, std::move(finding)).first;
    }
    if (known->second.failure) return known->second.failure;
    all.has_forward |= known->second.has_forward;
    all.tested |= known->second.tested;
  }
  if (all.has_forward && !all.tested) {
    report.Gap(
        absl::StrCat(call.op->name,
                     " was not tested as a derivative: no example of its "
                     "forward op gave a slope; name its operands as that op's, "
                     "and their gradients <name>_grad"));
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<Failure>> CheckGradientOf(const OpCall& forward) {
  const absl::StatusOr<GradientCall> gradient = GradientOf(forward);
  SW_ASSIGN_OR_RETURN(const Reference* reference,
                      FindReference(forward.op->name));
  if (!gradient.ok() || forward.attrs.empty() || reference->marks_noise ||
      !forward.op->is_listed)
    return std::nullopt;
  SW_ASSIGN_OR_RETURN(
      Finding finding,
      Test(*gradient->op, forward, {forward.op->name}, /*own_attrs=*/true));
  return std::move(finding.failure);
}

}  // namespace shardwise
