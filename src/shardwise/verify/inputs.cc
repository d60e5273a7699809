#include "shardwise/verify/inputs.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "shardwise/verify/floats.h"

namespace shardwise {
namespace {

using enum Recipe::Style;

// How many values of a sparse tensor are not zero, on average at least.
constexpr double kFewestNonZeros = 8;
// The inputs that get a draw of their own.
constexpr int kMostLeads = 6;

int CeilLog2(int n) { return std::bit_width(static_cast<unsigned>(n - 1)); }

// The largest exponent that leaves room for the shares and their sum.
int TopExponent(const TensorSpec& spec) {
  const int positions = spec.mesh().Count(spec.layout().partial);
  return MaxExponent(spec.dtype()) - (positions == 1 ? 0
                                      : spec.dtype() == DType::kFloat16
                                          ? 4
                                          : 4 + CeilLog2(positions));
}

// For each element, how far along the dims it lies, from 0 to 1. Any cut leaves
// the ranks unlike parts of that range.
std::vector<double> Ramp(const Shape& shape, Random& random) {
  const auto dims = static_cast<double>(
      std::ranges::count_if(shape, [](int64_t size) { return size > 1; }));
  std::vector<double> ramp = {0};
  for (const int64_t size : shape) {
    if (size == 1) continue;
    const bool falls = random.Chance(0.5);
    const double step = 1 / (static_cast<double>(size - 1) * dims);
    std::vector<double> deeper;
    deeper.reserve(ramp.size() * size);
    for (const double start : ramp) {
      for (int64_t i = 0; i < size; ++i) {
        deeper.push_back(start +
                         static_cast<double>(falls ? size - 1 - i : i) * step);
      }
    }
    ramp = std::move(deeper);
  }
  return ramp;
}

// One tensor's values.
class Drawer {
 public:
  Drawer(const TensorSpec& spec, const Domain& domain, const Recipe& recipe,
         Random& random)
      : spec_(spec),
        domain_(domain),
        recipe_(recipe),
        random_(random),
        values_(Values::Zeros(spec.shape())),
        is_whole_(recipe.style == kIntegers || !IsFloat(spec.dtype())),
        steps_(is_whole_ ? 1 : int64_t{1} << DrawnDigits(spec)) {
    for (const int64_t size : spec.shape()) {
      odd_ = odd_ * size +
             static_cast<int64_t>(recipe.spot * static_cast<double>(size));
    }
  }

  Values Draw() && {
    if (values_.data.empty()) return std::move(values_);
    if (recipe_.style == kSkewed) ramp_ = Ramp(values_.shape, random_);
    if (spec_.dtype() == DType::kBool) {
      Fill([&](size_t i) { return Truth(i) ? 1 : 0; });
    } else if (domain_.adds_up) {
      for (int64_t left = domain_.limit - 1; left > 0; --left)
        ++values_.data[random_.Below(std::ssize(values_.data))];
    } else if (domain_.kind == Domain::kFraction) {
      Fill([&](size_t /*i*/) { return Fraction(); });
      Coarsen(spec_, values_);
    } else if (domain_.usual && recipe_.style == kPlain && recipe_.level == 0) {
      const double low = domain_.usual->first;
      const double width = domain_.usual->second - low;
      Fill([&](size_t /*i*/) { return low + width * Fraction(); });
      Coarsen(spec_, values_);
    } else if (domain_.kind == Domain::kIndex) {
      Fill([&](size_t i) { return Index(i); });
    } else {
      domain_.kind == Domain::kUnit ? DrawUnits() : DrawNumbers();
      PlantSpecial();
      if (spec_.dtype() == DType::kUInt8) Coarsen(spec_, values_);
    }
    return std::move(values_);
  }

 private:
  template <typename Value>
  void Fill(const Value& value) {
    for (size_t i = 0; i < values_.data.size(); ++i)
      values_.data[i] = static_cast<double>(value(i));
  }

  // Clear of 0 and 1.
  double Fraction() { return 0.03125 + 0.9375 * random_.Fraction(); }
  bool IsOdd(size_t i) const { return static_cast<int64_t>(i) == odd_; }
  bool Singles() const {
    return recipe_.style == kSpike || recipe_.style == kLone;
  }

  bool Truth(size_t i) {
    if (Singles()) return IsOdd(i) == (recipe_.sign > 0);
    if (recipe_.sign != 0 && recipe_.is_finite()) return recipe_.sign > 0;
    return random_.Chance(ramp_.empty() ? 0.5 : ramp_[i]);
  }

  int64_t Index(size_t i) {
    if (recipe_.style == kSpike && IsOdd(i))
      return recipe_.sign > 0 ? domain_.limit - 1 : 0;
    // All name one place, as when every token goes to one expert.
    if (recipe_.style == kLone && recipe_.sign > 0 && !domain_.special)
      return static_cast<int64_t>(recipe_.spot *
                                  static_cast<double>(domain_.limit));
    double special = ramp_.empty() ? 0.25 : 0.9 * ramp_[i];
    if (recipe_.style == kLone) special = IsOdd(i) ? 0 : 1;
    if (domain_.special && random_.Chance(special)) return *domain_.special;
    return random_.Below(recipe_.style == kTied
                             ? std::min<int64_t>(domain_.limit, 2)
                             : domain_.limit);
  }

  void DrawUnits() {
    // The logarithm of their product drifts by count times the spread squared.
    const auto steps = static_cast<double>(steps_);
    const auto count = static_cast<double>(values_.data.size());
    const auto spread =
        static_cast<int64_t>(steps / std::max(std::sqrt(count), 16.0));
    Fill([&](size_t /*i*/) {
      if (recipe_.style == kTied && random_.Chance(0.25)) return 0.0;
      return (spec_.dtype() == DType::kUInt8 ? 1 : random_.NonZero(1)) *
             (1 + (spread == 0 ? 0 : random_.NonZero(spread) / steps));
    });
  }

  double Ordinary() {
    if (domain_.kind != Domain::kAny) {
      const int64_t multiple = (steps_ + 1) / 2 + random_.Below(steps_ + 1);
      return (domain_.kind == Domain::kNonZero ? random_.NonZero(1) : 1) *
             static_cast<double>(multiple) / static_cast<double>(steps_);
    }
    if (is_whole_) return random_.NonZero(IsHalf(spec_.dtype()) ? 2 : 5);
    return random_.NonZero(2 * steps_) / static_cast<double>(steps_);
  }

  // `value` with `sign`, if there is one and the domain has it.
  double Signed(double value, int sign) const {
    const bool has_sign =
        domain_.kind == Domain::kAny || domain_.kind == Domain::kNonZero;
    return sign != 0 && has_sign ? std::abs(value) * sign : value;
  }

  // Of a magnitude from 2^-top to 2^top.
  double Spread(int top) {
    const double digits = std::copysign(1 + random_.Fraction(), Ordinary());
    return digits * TwoTo(static_cast<int>(random_.Below(2 * top + 1)) - top);
  }

  double Number(size_t i) {
    const bool any = domain_.kind == Domain::kAny;
    switch (recipe_.style) {
      case kSkewed: {
        // Not 0, which would make NaN of another input's overflow.
        const double shifted = Ordinary() + (any ? 4 * ramp_[i] - 2 : 0);
        return (shifted == 0 ? 1 : shifted) * std::exp2(5 * ramp_[i]);
      }
      case kSpike:
        // An integer has low digits too, and its square is under twice 4^level.
        if (is_whole_ && IsOdd(i))
          return Signed(1 + 0.4 * random_.Fraction(), recipe_.sign) *
                 TwoTo(recipe_.level);
        return IsOdd(i)
                   ? Signed(Ordinary(), recipe_.sign) * TwoTo(recipe_.level)
                   : Signed(Ordinary(), -recipe_.sign);
      case kLone:
        return IsOdd(i) || !any ? Signed(Ordinary(), recipe_.sign) : 0;
      case kTied:
        return static_cast<double>(any ? random_.Below(4) - 1
                                       : random_.Below(2) + 1);
      case kChances:
        return 0.125 + 0.75 * random_.Fraction();
      case kSpread:
        return Spread(recipe_.level);
      case kExtreme:
        return IsOdd(i) ? Spread(0) * TwoTo(TopExponent(spec_))
                        : Spread(MaxExponent(spec_.dtype()) - 1);
      case kPlain:
        return Signed(Ordinary(), recipe_.sign) * TwoTo(recipe_.level);
      default:
        return Ordinary();
    }
  }

  void DrawNumbers() {
    if (recipe_.style != kIntegers) {
      Fill([&](size_t i) { return Number(i); });
      return Coarsen(spec_, values_);
    }
    // A short tensor, such as a bias, would otherwise be thinned out to
    // nothing.
    const double density =
        std::max(recipe_.density,
                 kFewestNonZeros / static_cast<double>(values_.data.size()));
    const bool sparse = density < 1 && domain_.kind == Domain::kAny;
    Fill([&](size_t /*i*/) {
      return sparse && !random_.Chance(density) ? 0 : Ordinary();
    });
  }

  void PlantSpecial() {
    const Domain::Kind kind = domain_.kind;
    double& odd = values_.data[odd_];
    if (recipe_.style == kPlain && recipe_.level < 0 &&
        (kind == Domain::kAny || kind == Domain::kUnit)) {
      odd = 0;
    }
    if (!IsFloat(spec_.dtype()) || kind == Domain::kPositive) return;
    using Limits = std::numeric_limits<double>;
    if (recipe_.style == kNan && domain_.agreed >= Domain::kNanToo)
      odd = Limits::quiet_NaN();
    if (recipe_.style == kInfinite && domain_.agreed == Domain::kInfinityToo) {
      odd = kind == Domain::kAny || recipe_.sign > 0
                ? recipe_.sign * Limits::infinity()
                : 0;
    }
  }

  const TensorSpec& spec_;
  const Domain& domain_;
  const Recipe& recipe_;
  Random& random_;
  Values values_;
  const bool is_whole_;
  const int64_t steps_;  // Between 0 and 1.
  int64_t odd_ = 0;
  std::vector<double> ramp_;
};

}  // namespace

std::vector<Recipe> RecipesFor(Battery battery, int floats, bool foreign,
                               Random& random) {
  constexpr int kTop = Recipe::kTopLevel;
  const auto anyone = [&] { return static_cast<int>(random.Below(floats)); };
  const auto sign = static_cast<int>(random.NonZero(1));
  std::vector<Recipe> recipes = {{kPlain}, {kSpread, kTop}};
  const auto add = [&](std::initializer_list<Recipe> more) {
    for (const Recipe& recipe : more) recipes.push_back(recipe);
  };
  if (battery != Battery::kLinear) {
    add({{kSkewed},
         {kSpike, kTop, 1},
         {kSpike, kTop, -1},
         {kLone, 0, sign},
         {kPlain, -10}});
  }
  if (battery == Battery::kFull) {
    add({{kLone, 0, -sign},
         {kTied},
         {kPlain, 0, 1},
         {kPlain, 4},
         {kPlain, 7, -1},
         {kPlain, 7, 1},
         {kPlain, kTop},
         {kPlain, -kTop}});
  }
  if (floats > 0 && battery == Battery::kFull) {
    const int first = anyone();
    for (int i = 0; i < std::min(floats, kMostLeads); ++i) {
      const int lead = (first + i) % floats;
      add({{kNan, 0, 0, lead}, {kExtreme, 0, 0, lead}});
      if (floats > 1) add({{kPlain, 12, 0, lead}, {kLone, 0, 0, lead}});
    }
    add({{kInfinite, 0, 1, anyone()}, {kInfinite, 0, -1, anyone()}});
  } else if (floats > 0 && foreign) {
    add({{kNan}, {kInfinite, 0, sign}});
  } else if (floats > 0) {
    add({{random.Chance(0.5) ? kNan : kInfinite, 0, sign, anyone()}});
  }
  if (floats > 0 && foreign) add({{kChances}});
  for (Recipe& recipe : recipes) recipe.spot = random.Fraction();
  return recipes;
}

Values DrawValues(const TensorSpec& spec, const Domain& domain,
                  const Recipe& recipe, Random& random) {
  return Drawer(spec, domain, recipe, random).Draw();
}

// Four bits are left for the sums of shares. An average adds them all up first,
// which for a half type is done in float32.
int DrawnDigits(const TensorSpec& spec) {
  const int digits = std::min(Precision(spec.dtype()), 44) - 4;
  if (spec.layout().reduce != Reduce::kAvg || IsHalf(spec.dtype()))
    return digits;
  return digits - CeilLog2(spec.mesh().Count(spec.layout().partial));
}

void Coarsen(const TensorSpec& spec, Values& values) {
  if (!IsFloat(spec.dtype())) {
    for (double& value : values.data) {
      const double whole = std::copysign(std::ceil(std::abs(value)), value);
      value = Wrapped(spec.dtype(), whole);
      if (value == 0 && whole != 0) value = 1;
    }
    return;
  }
  const uint64_t kept = ~uint64_t{0} << (52 - DrawnDigits(spec));
  const double least = 4 * LeastNormal(spec.dtype());
  const double most = TwoTo(TopExponent(spec)) * (2 - 0x1p-52);
  for (double& value : values.data) {
    if (value == 0 || !std::isfinite(value)) continue;
    value = std::copysign(std::clamp(std::abs(value), least, most), value);
    value = std::bit_cast<double>(std::bit_cast<uint64_t>(value) & kept);
  }
}

}  // namespace shardwise
