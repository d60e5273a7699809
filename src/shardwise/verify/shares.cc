#include "shardwise/verify/shares.h"

#include <algorithm>
#include <cmath>

#include "shardwise/base/status.h"
#include "shardwise/verify/floats.h"
#include "shardwise/verify/inputs.h"

namespace shardwise {
namespace {

class Sharing {
 public:
  Sharing(const TensorSpec& spec, bool integers)
      : dtype_(spec.dtype()),
        reduce_(spec.layout().reduce),
        positions_(spec.mesh().Count(spec.layout().partial)),
        elements_(static_cast<double>(NumElements(spec.shape()))),
        offsets_(ShareOffsets(spec, integers)),
        is_whole_(integers || !IsFloat(dtype_)),
        steps_(!is_whole_       ? int64_t{1} << DrawnDigits(spec)
               : IsHalf(dtype_) ? 1
                                : 4),
        unit_(is_whole_ ? 1 : 1 / static_cast<double>(steps_)) {
    if (reduce_ != Reduce::kAvg) return;
    // Multiples of their number, so that every partial average is exact too.
    unit_ *= positions_;
    steps_ = std::max<int64_t>(steps_ / positions_, 1);
  }

  int positions() const { return positions_; }
  double Excess() const {
    return 2 * offsets_ * static_cast<double>(steps_) * unit_;
  }

  // Writes the shares of `value` for each position.
  void ShareOut(double value, bool is_rare, bool lone_nans, Random& random,
                std::vector<double>& shares) const {
    const auto owner = static_cast<int>(random.Below(positions_));
    const auto other = [&](int i) -> double& {
      const int position = owner + 1 + i;
      return shares[position < positions_ ? position : position - positions_];
    };
    const int others = positions_ - 1;
    std::ranges::fill(shares, value);
    if (!std::isfinite(value)) {
      // One term is enough to spoil a sum or a product, and hides the others.
      const bool spoils = reduce_ == Reduce::kProd ||
                          (reduce_ <= Reduce::kAvg && std::isnan(value));
      for (int i = 0; i < others && spoils; ++i) other(i) = 1;
      for (int i = 0; i < others && lone_nans && !spoils && std::isnan(value);
           ++i)
        other(i) = reduce_ == Reduce::kMax ? 4 : -4;
      return;
    }
    double size = is_whole_ || value == 0 ? 1 : TwoTo(std::ilogb(value));
    // Those of a large integer differ in their high digits too.
    if (is_whole_ && !IsFloat(dtype_) && std::abs(value) >= 1024)
      size = std::floor(std::abs(value) * (1 + random.Fraction()) / 32);
    if (dtype_ == DType::kBool) {
      // The owner alone settles it when it holds the deciding value.
      const bool decides = (value != 0) == (Identity(reduce_) <= 0);
      for (int i = 0; i < others && decides; ++i) {
        if (is_rare || !random.Chance(1.0 / positions_)) other(i) = 1 - value;
      }
    } else if (reduce_ == Reduce::kMax || reduce_ == Reduce::kMin) {
      for (int i = 0; i < others; ++i) {
        const double gap = static_cast<double>(1 + random.Below(4)) * size;
        other(i) += reduce_ == Reduce::kMax ? -gap : gap;
      }
    } else if (reduce_ == Reduce::kProd) {
      // Only a few are unequal in size, or a rank's product of all would
      // overflow.
      const bool doubles = IsFloat(dtype_) && random.Chance(8 / elements_);
      for (int i = 0; i < others; ++i) {
        other(i) = random.NonZero(1) * (i == 0 && doubles ? 2 : 1);
        shares[owner] /= other(i);
      }
    } else {
      for (int i = 0; i < others && reduce_ == Reduce::kSum; ++i) other(i) = 0;
      // Whole zeros stay zeros, or sparse values would not keep sums small.
      if (value == 0 && is_whole_ && IsFloat(dtype_)) return;
      const int first = static_cast<int>(random.Below(others));
      for (int i = 0; i < offsets_; ++i) {
        const double offset = random.NonZero(steps_) * unit_ * size;
        other(first + i < others ? first + i : first + i - others) += offset;
        shares[owner] -= offset;
      }
    }
  }

 private:
  DType dtype_;
  Reduce reduce_;
  int positions_;
  double elements_;
  int offsets_;
  bool is_whole_;
  // An offset is a multiple of `unit_`, up to `steps_` of them.
  int64_t steps_;
  double unit_;
};

}  // namespace

int ShareOffsets(const TensorSpec& spec, bool integers) {
  const Reduce reduce = spec.layout().reduce;
  const int positions = spec.mesh().Count(spec.layout().partial);
  const bool half = IsHalf(spec.dtype());
  const bool adds = reduce == Reduce::kSum ||
                    (reduce == Reduce::kAvg && !(half && positions > 32));
  if (!adds || spec.dtype() == DType::kBool) return 0;
  return std::min(positions - 1, half ? (integers ? 1 : 2) : 7);
}

double ShareExcess(const TensorSpec& spec) {
  return Sharing(spec, /*integers=*/true).Excess();
}

absl::StatusOr<std::vector<Array>> DrawShares(const TensorSpec& spec,
                                              const Values& values,
                                              bool integers, bool wide,
                                              Random& random, bool lone_nans) {
  const Sharing sharing(spec, integers);
  const int positions = sharing.positions();
  const size_t size = values.data.size();
  std::vector<double> all;
  if (positions > 1) {
    all.resize(size * positions);
    std::vector<double> shares(positions);
    // The shares of an extreme are clamped instead.
    const bool wraps = !KeepsReplicas(spec.layout().reduce);
    const int64_t zeros = std::ranges::count(values.data, 0);
    for (size_t i = 0; i < size; ++i) {
      const double value = values.data[i];
      sharing.ShareOut(
          value, (value == 0 ? zeros : std::ssize(values.data) - zeros) == 1,
          lone_nans, random, shares);
      for (size_t p = 0; p < shares.size(); ++p)
        all[p * size + i] =
            wraps ? Wrapped(spec.dtype(), shares[p]) : shares[p];
    }
  }
  const absl::Span<const double> drawn = positions > 1 ? all : values.data;
  const DType dtype =
      wide && IsFloat(spec.dtype()) ? DType::kFloat64 : spec.dtype();
  std::vector<Array> arrays(positions);
  for (size_t p = 0; p < arrays.size(); ++p) {
    SW_ASSIGN_OR_RETURN(
        arrays[p],
        Array::FromDoubles(dtype, spec.shape(), drawn.subspan(p * size, size)));
  }
  return arrays;
}

absl::StatusOr<ShardedInputs> ShardedInputs::Draw(const Specs& specs,
                                                  const ValueList& values,
                                                  bool integers, bool wide,
                                                  Random& random,
                                                  bool lone_nans) {
  ShardedInputs inputs;
  inputs.specs_.resize(specs.size());
  inputs.shares_.resize(specs.size());
  for (size_t i = 0; i < specs.size(); ++i) {
    const auto& spec = specs[i];
    if (!spec) continue;
    const auto& drawn = values[i];
    if (!drawn) continue;
    inputs.specs_[i] = &*spec;
    SW_ASSIGN_OR_RETURN(inputs.shares_[i], DrawShares(*spec, *drawn, integers,
                                                      wide, random, lone_nans));
  }
  return inputs;
}

absl::StatusOr<Array> ShardedInputs::operator()(size_t input, int rank) const {
  const TensorSpec& spec = *specs_[input];
  const int position = spec.mesh().IndexInGroup(rank, spec.layout().partial);
  return shares_[input][position].Take(spec.LocalRanges(rank));
}

}  // namespace shardwise
