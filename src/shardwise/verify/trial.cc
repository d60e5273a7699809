#include "shardwise/verify/trial.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "shardwise/base/interrupt.h"
#include "shardwise/base/status.h"
#include "shardwise/verify/floats.h"
#include "shardwise/verify/shares.h"

namespace shardwise {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A smaller move would drown in the reference's own rounding, so this one is
// made instead, and its effect scaled down.
constexpr double kLeastMove = 0x1p-36;
// Enough to break a tie, and no more.
constexpr double kTieBreak = 0x1p-44;

double LargestOfAll(const ValueList& list) {
  double largest = 0;
  for (const auto& values : list) {
    if (values) largest = std::max(largest, LargestMagnitude(*values));
  }
  return largest;
}

// A sign for each element that flips at one place along each dim. The sum over
// such a block is what a rank's term can be, however the whole sum cancels.
std::vector<double> Patches(const Shape& shape, Random& random) {
  std::vector<double> signs = {random.Signed()};
  for (const int64_t size : shape) {
    const int64_t cut = random.Below(size);
    std::vector<double> deeper;
    deeper.reserve(signs.size() * size);
    for (const double sign : signs) {
      deeper.insert(deeper.end(), cut, sign);
      deeper.insert(deeper.end(), size - cut, -sign);
    }
    signs = std::move(deeper);
  }
  return signs;
}

// The reference may refuse values that it was not written for.
bool IsRefusal(const absl::Status& status) {
  return absl::IsInvalidArgument(status);
}

}  // namespace

double LargestMagnitude(const Values& values) {
  double largest = 0;
  for (const double value : values.data) {
    const double size = std::abs(value);
    if (size > largest && size < kInfinity) largest = size;
  }
  return largest;
}

bool IsFinite(const Values& values) {
  return std::ranges::all_of(values.data,
                             [](double x) { return std::isfinite(x); });
}

Trial::Trial(const Oracle& oracle, Specs inputs, const Recipe& recipe,
             uint64_t seed)
    : oracle_(&oracle),
      specs_(std::move(inputs)),
      recipe_(recipe),
      random_(seed) {
  for (size_t i = 0; i < specs_.size(); ++i) {
    const auto& spec = specs_[i];
    if (spec && IsFloat(spec->dtype())) floats_.push_back(i);
  }
}

void Trial::DrawInputs() {
  int integers = 0;
  for (size_t i = 0; i < specs_.size(); ++i) {
    const auto& spec = specs_[i];
    if (spec && !IsFloat(spec->dtype()) && spec->dtype() != DType::kBool &&
        oracle_->domains[i].kind != Domain::kIndex) {
      ++integers;
    }
  }
  inputs_.assign(specs_.size(), std::nullopt);
  for (size_t i = 0; i < specs_.size(); ++i) {
    const auto& spec = specs_[i];
    if (!spec) continue;
    Recipe own = recipe_;
    if (own.lead != Recipe::kAll && floats_[own.lead] != i) own = Recipe();
    // The product of all the inputs must fit, and for integers their sum too.
    int top = std::min(4 * Recipe::kTopLevel / std::max<int>(floats_.size(), 4),
                       MaxExponent(spec->dtype()) - 1);
    if (!IsFloat(spec->dtype()) && integers > 0) {
      const int bits =
          Precision(spec->dtype()) - std::ilogb(oracle_->length) - 1;
      top = std::max(bits / (oracle_->foreign ? 4 : std::max(integers, 2)) - 3,
                     0);
      // There is room to pass any narrower integer's limit: for one element of
      // each input, or for all those of a lone one.
      const bool is_lone = own.style == Recipe::kSpread && integers == 1;
      if (is_lone && oracle_->is_claim && oracle_->is_pointwise()) {
        top = own.level = std::min(bits - 4, 40);
      } else if (is_lone && oracle_->foreign) {
        top = std::clamp(bits - 3, top, std::max(top, 20));
      } else if (own.style == Recipe::kSpike && oracle_->foreign) {
        top = std::max(top, Precision(spec->dtype()) / std::max(integers, 2));
      }
      if (own.style == Recipe::kSkewed && top < 5) own = Recipe();
    }
    own.level = std::clamp(own.level, -std::max(top, 1), top);
    inputs_[i] = DrawValues(*spec, oracle_->domains[i], own, random_);
  }
}

// A bound on every partial sum, on any rank and under any strategy. It comes
// from the sizes alone where that is below `limit`.
absl::StatusOr<double> Trial::BoundSums(double limit) const {
  double quick = oracle_->length;
  for (size_t i = 0; i < specs_.size(); ++i) {
    const auto& spec = specs_[i];
    const auto& drawn = inputs_[i];
    if (!spec || !drawn || oracle_->domains[i].kind == Domain::kIndex) continue;
    quick *= 1 + LargestMagnitude(*drawn) + ShareExcess(*spec);
  }
  if (quick <= limit) return quick;
  ValueList magnitudes = inputs_;
  for (size_t i = 0; i < specs_.size(); ++i) {
    const auto& spec = specs_[i];
    auto& drawn = magnitudes[i];
    if (!spec || !drawn || oracle_->domains[i].kind == Domain::kIndex) continue;
    const double excess = ShareExcess(*spec);
    for (double& value : drawn->data) {
      value = value == 0 ? 0 : std::abs(value) + excess;
    }
  }
  SW_ASSIGN_OR_RETURN(const ValueList bounds, oracle_->compute(magnitudes, 0));
  return LargestOfAll(bounds);
}

// Thins out integers until every sum fits the dtype. False if none are left.
absl::StatusOr<bool> Trial::DrawIntegers() {
  const double limit = TwoTo(Precision(oracle_->coarsest));
  for (int attempt = 0; attempt < 12; ++attempt) {
    SW_RETURN_IF_ERROR(CheckInterrupt());
    DrawInputs();
    SW_ASSIGN_OR_RETURN(const double bound, BoundSums(limit));
    if (bound <= limit) {
      SW_ASSIGN_OR_RETURN(expected_, oracle_->compute(inputs_, 0));
      return recipe_.density == 1 || LargestOfAll(expected_) > 0;
    }
    recipe_.density *= 0.8 * std::sqrt(limit / bound);
  }
  return false;
}

bool Trial::IsMixed() const {
  return reach_.empty() && !recipe_.is_far() &&
         (!recipe_.is_finite() ||
          (recipe_.style == Recipe::kPlain && recipe_.sign == 0));
}

absl::Status Trial::Evaluate() {
  SW_RETURN_IF_ERROR(CheckInterrupt());
  SW_ASSIGN_OR_RETURN(expected_, oracle_->compute(inputs_, 0));
  tolerance_ = oracle_->Tolerance(IsMixed());
  gain_ = loss_ = 1;
  for (const size_t i : floats_) {
    const std::optional<Values>& values =
        reach_.empty() ? inputs_[i] : reach_[i];
    if (!values) continue;
    double smallest = 1;
    for (const double value : values->data) {
      const double size = std::abs(value);
      if (size < smallest && size > 0) smallest = size;
    }
    const double largest = std::max(LargestMagnitude(*values), 1.0);
    const bool divides = oracle_->domains[i].kind != Domain::kAny;
    gain_ *= divides ? std::max(largest, 1 / smallest) : largest;
    loss_ *= divides ? std::min(smallest, 1 / largest) : smallest;
  }
  return absl::OkStatus();
}

absl::StatusOr<Trial> Trial::Draw(const Oracle& oracle, const Specs& inputs,
                                  Recipe recipe, uint64_t seed) {
  Trial trial(oracle, inputs, recipe, seed);
  if (trial.is_exact()) {
    SW_ASSIGN_OR_RETURN(const bool drawn, trial.DrawIntegers());
    if (drawn) return trial;
    trial.recipe_ = Recipe();
  }
  int& level = trial.recipe_.level;
  // Products soon leave float16, and would leave too little to compare.
  const bool is_narrow = oracle.coarsest == DType::kFloat16 &&
                         (oracle.stages > 1 || trial.floats_.size() > 1);
  if (is_narrow) level = std::min(level, MaxExponent(DType::kFloat16) - 1);
  for (;; level /= 2) {
    trial.DrawInputs();
    // The first draw's saved tensors are arbitrary, so that nothing cancels.
    if (oracle.prepare &&
        (recipe.style != Recipe::kPlain || recipe.level != 0)) {
      const auto coarsen = [&](size_t i, size_t like) {
        auto& values = trial.inputs_[i];
        const auto& own = inputs[i];
        const auto& spec = inputs[like];
        if (own && spec && values && own->dtype() == spec->dtype())
          Coarsen(*spec, *values);
      };
      // A saved maximum must not be rounded to below the element that it is.
      for (const size_t i : trial.floats_) {
        for (const size_t like : trial.floats_) coarsen(i, like);
      }
      oracle.prepare(trial.inputs_);
      for (const size_t i : trial.floats_) coarsen(i, i);
    }
    SW_RETURN_IF_ERROR(trial.Evaluate());
    if (!is_narrow || level <= 1 ||
        LargestOfAll(trial.expected_) < trial.Overflow(DType::kFloat16) ||
        (!oracle.multiplies && !oracle.has_float16_intermediate)) {
      return trial;
    }
  }
}

absl::StatusOr<Trial> Trial::On(const Oracle& oracle, const Specs& inputs,
                                ValueList values, ValueList reach) {
  Trial trial(oracle, inputs, Recipe(), 0);
  trial.inputs_ = std::move(values);
  trial.reach_ = std::move(reach);
  SW_RETURN_IF_ERROR(trial.Evaluate());
  return trial;
}

double Trial::Underflow(DType dtype) const {
  if (tolerance_ == 0 || !IsFloat(dtype)) return 0;
  // A device may flush what is too small for its accumulator, while float16
  // loses digits one by one, in each rank's term.
  const double flushed = 256 * LeastNormal(oracle_->accumulator) * gain_;
  const bool amplified = oracle_->has_float16_intermediate;
  return flushed + tolerance_ *
                       LeastNormal(amplified ? DType::kFloat16 : dtype) *
                       (amplified ? gain_ : 1) * 2 * std::sqrt(oracle_->ranks);
}

double Trial::Overflow(DType dtype) const {
  return std::min(TwoTo(MaxExponent(dtype)),
                  TwoTo(MaxExponent(oracle_->accumulator)) * loss_) /
         4;
}

Values Trial::Reach(size_t input) const {
  Values reach = (reach_.empty() ? inputs_ : reach_)[input].value_or(Values());
  const int offsets =
      reach_.empty() ? ShareOffsets(specs_[input].value_or(TensorSpec()), false)
                     : 0;
  const double shared = 1 + std::sqrt(offsets);
  for (double& size : reach.data)
    size = (size == 0 && offsets > 0 ? 1 : std::abs(size)) * shared;
  if (oracle_->quantises()) {
    const double least = LargestMagnitude(reach);
    for (double& size : reach.data) size = std::max(size, least);
  }
  return reach;
}

// The inputs as one rank may see them: where the shares of a partial input
// cancel, one of them takes the place of their sum. Its kernels round at that
// size. Nothing if no shares do.
std::optional<ValueList> Trial::WithShares() {
  std::optional<ValueList> seen;
  for (const size_t i : floats_) {
    const auto& spec = specs_[i];
    const auto& values = inputs_[i];
    if (!spec || !values || ShareOffsets(*spec, false) == 0 ||
        oracle_->domains[i].kind != Domain::kAny) {
      continue;
    }
    const Values reach = Reach(i);
    for (size_t e = 0; e < reach.data.size(); ++e) {
      if (!(reach.data[e] > 16 * std::abs(values->data[e]))) continue;
      if (!seen) seen = inputs_;
      if (auto& own = (*seen)[i])
        own->data[e] = reach.data[e] * random_.Signed();
    }
  }
  return seen;
}

// How far each float moves for a move of size 1. `by_value` moves equal values
// alike, so that ties stay ties.
ValueList Trial::Directions(const ValueList& start, bool by_value) {
  ValueList directions(inputs_.size());
  const uint64_t salt = random_.Next();
  for (const size_t i : floats_) {
    if (by_value) {
      for (double& value :
           directions[i].emplace(start[i].value_or(Values())).data)
        value *= Random(salt ^ std::bit_cast<uint64_t>(value)).Signed();
      continue;
    }
    Values& direction = directions[i].emplace(Reach(i));
    const std::vector<double> blocks = Patches(direction.shape, random_);
    for (size_t e = 0; e < blocks.size(); ++e)
      direction.data[e] *= blocks[e] + random_.Signed();
  }
  return directions;
}

absl::StatusOr<ValueList> Trial::Moved(ValueList moved,
                                       const ValueList& directions, double size,
                                       double noise) const {
  for (const size_t i : floats_) {
    auto& values = moved[i];
    const auto& direction = directions[i];
    for (size_t e = 0; values && direction && e < values->data.size(); ++e) {
      double& value = values->data[e];
      if (std::isfinite(value)) value += size * direction->data[e];
    }
  }
  return oracle_->compute(moved, noise);
}

// The largest in tensor `id`, or infinity if it is not known.
double Trial::UnshardedError(size_t id) const {
  if (id >= unsharded_.size()) return kInfinity;
  const auto& got = unsharded_[id];
  const auto& want = expected_[id];
  if (!got || !want) return kInfinity;
  double error = 0;
  for (size_t e = 0; e < want->data.size(); ++e)
    error = std::max(error, std::abs(got->data[e] - want->data[e]));
  return error;
}

// A formula such as 1 - tanh(x)^2 cancels where no input is to blame. It is
// then off by a rounding error of the size that it has at an ordinary x, and
// the unsharded kernel shows as much.
absl::Status Trial::ProbeOrdinarySize() {
  if (probes_ == 1 && oracle_->unsharded)
    unsharded_ = oracle_->unsharded(inputs_).value_or(ValueList());
  ValueList tamed = inputs_;
  const size_t chosen = probes_ % (floats_.size() + 1);
  for (size_t f = 0; f < floats_.size(); ++f) {
    const size_t i = floats_[f];
    const auto& spec = specs_[i];
    if (spec && (f == chosen || chosen == floats_.size()))
      tamed[i] = DrawValues(*spec, oracle_->domains[i], Recipe(), random_);
  }
  SW_ASSIGN_OR_RETURN(const ValueList results, oracle_->compute(tamed, 0));
  const double tolerance = oracle_->AccumulatorTolerance(IsMixed());
  for (size_t id = 0; id < results.size(); ++id) {
    const auto& values = results[id];
    const double most = 4 * UnshardedError(id);
    for (size_t e = 0; values && e < slack_[id].size(); ++e) {
      // A size beyond the inputs' is a constant's, such as a mask's.
      const double size = std::min(std::abs(values->data[e]), 4 * gain_);
      slack_[id][e] = std::max(slack_[id][e], std::min(tolerance * size, most));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Trial::Probe(bool is_near) {
  const double work = std::max(oracle_->bytes, oracle_->points);
  // Without float inputs, only the reference's own noise moves a result.
  const double most = oracle_->is_large() || floats_.empty() ? 16
                      : is_near ? std::clamp(0x1p26 / work, 64.0, 4096.0)
                                : 64;
  if (tolerance_ == 0 || (floats_.empty() && oracle_->foreign) ||
      probes_ >= most)
    return false;
  SW_RETURN_IF_ERROR(CheckInterrupt());
  for (size_t id = slack_.size(); id < expected_.size(); ++id) {
    const auto& values = expected_[id];
    slack_.emplace_back(values ? values->data.size() : 0);
  }
  const bool by_value = ++probes_ % 4 == 0 && !oracle_->continuous;
  if (oracle_->foreign && !oracle_->rounds_alike) {
    const absl::Status status = ProbeOrdinarySize();
    if (!IsRefusal(status)) SW_RETURN_IF_ERROR(status);
  }
  // The effect of a longer move may level off, as in a cosine or a softmax.
  const double size = by_value ? tolerance_ : std::max(tolerance_, kLeastMove);
  const double noise = oracle_->AccumulatorTolerance(IsMixed()) * size /
                       tolerance_ * (1 + random_.Fraction());

  const std::optional<ValueList> shared =
      probes_ % 3 == 0 ? WithShares() : std::nullopt;
  const ValueList& start = shared ? *shared : inputs_;
  const ValueList directions = Directions(start, by_value);
  const absl::StatusOr<ValueList> far = Moved(start, directions, size, noise);
  // Both moves break a tie in the same way, so its jump is no slack.
  const bool breaks_ties = !by_value && !oracle_->continuous;
  const bool has_near = breaks_ties || shared;
  const absl::StatusOr<ValueList> near =
      has_near ? Moved(start, directions, breaks_ties ? kTieBreak : 0, 0)
               : ValueList();
  for (const absl::Status& status : {far.status(), near.status()}) {
    if (IsRefusal(status)) return true;
    SW_RETURN_IF_ERROR(status);
  }
  for (size_t id = 0; id < slack_.size(); ++id) {
    const auto& to = (*far)[id];
    const auto& from = (has_near ? *near : expected_)[id];
    if (!to || !from) continue;
    // Where a mere rounding moves a result across the tensor's range, as it
    // does the cosine of 2^60, the run's value is one more sample of that
    // range. The probes' largest need not reach it.
    const double chaos = size == tolerance_ && oracle_->foreign
                             ? LargestMagnitude(*from)
                             : kInfinity;
    for (size_t e = 0; e < slack_[id].size(); ++e) {
      // A NaN, from a move out of the op's domain, changes nothing.
      const double change = std::abs(to->data[e] - from->data[e]);
      slack_[id][e] = std::max(
          slack_[id][e], change * (change > chaos ? 2 : tolerance_ / size));
    }
  }
  return true;
}

}  // namespace shardwise
