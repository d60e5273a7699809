#include "shardwise/verify/inputs.h"

#include <algorithm>
#include <cmath>

#include "shardwise/base/status.h"

namespace shardwise {
namespace {

// How many values of a sparse tensor are not zero, on average at least.
constexpr double kFewestNonZeros = 8;

// The spacing of drawn values. It leaves four bits for their sums.
double Spacing(DType dtype, bool integers) {
  if (integers || !IsFloat(dtype)) return 1;
  return std::ldexp(1, 4 - std::min(Precision(dtype), 44));
}

// How a sum or an average is shared out: `offsets` positions each get a random
// multiple of `unit`, up to `steps` of them, and one more makes up for it.
struct Sharing {
  int positions;
  int offsets;
  double unit;
  int64_t steps;
};

Sharing SharingOf(const TensorSpec& spec, bool integers) {
  const int positions = spec.mesh().Count(spec.layout().partial);
  const bool half = IsHalf(spec.dtype());
  const double spacing = Spacing(spec.dtype(), integers);
  Sharing sharing{positions,
                  std::min(positions - 1, half ? (integers ? 1 : 2) : 7),
                  spacing, static_cast<int64_t>(1 / spacing)};
  if (spacing == 1 && !half) sharing.steps = 4;
  if (spec.layout().reduce == Reduce::kAvg) {
    // Multiples of their number, so that every partial average is exact too.
    sharing.unit *= positions;
    sharing.steps = std::max<int64_t>(sharing.steps / positions, 1);
    if (half && positions > 32) sharing.offsets = 0;
  }
  return sharing;
}

// Writes the shares of `value` for each position. `owner` rotates.
void ShareOut(const TensorSpec& spec, const Sharing& sharing, double value,
              int owner, Random& random, std::vector<double>& shares) {
  const Reduce reduce = spec.layout().reduce;
  const auto other = [&](int i) -> double& {
    const int position = owner + 1 + i;
    return shares[position < sharing.positions ? position
                                               : position - sharing.positions];
  };
  const int others = sharing.positions - 1;
  shares[owner] = value;
  if (spec.dtype() == DType::kBool) {
    // The owner alone settles it when it holds the deciding value.
    const bool decides = (value != 0) == (Identity(reduce) <= 0);
    for (int i = 0; i < others; ++i) {
      other(i) = decides && !random.Chance(1.0 / sharing.positions) ? 1 - value
                                                                    : value;
    }
  } else if (reduce == Reduce::kMax || reduce == Reduce::kMin) {
    for (int i = 0; i < others; ++i) {
      const auto gap = static_cast<double>(1 + random.Below(4));
      other(i) = reduce == Reduce::kMax ? value - gap : value + gap;
    }
  } else if (reduce == Reduce::kProd) {
    for (int i = 0; i < others; ++i) {
      other(i) = random.NonZero(1) * (i == 0 && IsFloat(spec.dtype()) ? 2 : 1);
      shares[owner] /= other(i);
    }
  } else {
    for (int i = 0; i < others; ++i)
      other(i) = reduce == Reduce::kAvg ? value : 0;
    // Zeros stay zeros, or sparse values would not keep sums small.
    const int first = static_cast<int>(random.Below(others));
    for (int i = 0; i < sharing.offsets && value != 0; ++i) {
      const double offset = random.NonZero(sharing.steps) * sharing.unit;
      other(first + i < others ? first + i : first + i - others) += offset;
      shares[owner] -= offset;
    }
  }
}

// One of `count` values.
double DrawValue(DType dtype, const Domain& domain, double spacing,
                 double count, Random& random) {
  if (dtype == DType::kBool) return random.Chance(0.5) ? 1 : 0;
  const auto steps = static_cast<int64_t>(1 / spacing);  // From 0 to 1.
  switch (domain.kind) {
    case Domain::kIndex:
      if (domain.special && random.Chance(0.25)) {
        return static_cast<double>(*domain.special);
      }
      return static_cast<double>(random.Below(domain.limit));
    case Domain::kPositive: {
      const int64_t multiple = (steps + 1) / 2 + random.Below(steps + 1);
      return static_cast<double>(multiple) * spacing;
    }
    case Domain::kUnit: {
      // The logarithm of their product drifts by count times the spread
      // squared.
      const auto spread = static_cast<int64_t>(
          static_cast<double>(steps) / std::max(std::sqrt(count), 16.0));
      return random.NonZero(1) *
             (1 + (spread == 0 ? 0 : random.NonZero(spread) * spacing));
    }
    default:
      if (steps == 1) return random.NonZero(IsHalf(dtype) ? 2 : 5);
      return random.NonZero(2 * steps) * spacing;
  }
}

}  // namespace

int Precision(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return 8;
    case DType::kFloat16:
      return 11;
    case DType::kFloat32:
      return 24;
    case DType::kInt32:
      return 30;
    default:
      return 53;  // The reference's own.
  }
}

Values DrawValues(const TensorSpec& spec, const Domain& domain, bool integers,
                  double density, Random& random) {
  const double spacing = Spacing(spec.dtype(), integers);
  Values values = Values::Zeros(spec.shape());
  // A short tensor, such as a bias, would otherwise be thinned out to nothing.
  const auto size =
      static_cast<double>(std::max<size_t>(values.data.size(), 1));
  density = std::max(density, kFewestNonZeros / size);
  const bool sparse = density < 1 && domain.kind == Domain::kAny;
  for (double& value : values.data) {
    if (sparse && !random.Chance(density)) continue;
    value = DrawValue(spec.dtype(), domain, spacing, size, random);
  }
  return values;
}

absl::StatusOr<std::vector<Array>> DrawShares(const TensorSpec& spec,
                                              const Values& values,
                                              bool integers, Random& random) {
  const Sharing sharing = SharingOf(spec, integers);
  const size_t size = values.data.size();
  std::vector<double> all;
  if (sharing.positions > 1) {
    all.resize(size * sharing.positions);
    std::vector<double> shares(sharing.positions);
    auto owner = static_cast<int>(random.Below(sharing.positions));
    for (size_t i = 0; i < size; ++i) {
      if (++owner == sharing.positions) owner = 0;
      ShareOut(spec, sharing, values.data[i], owner, random, shares);
      for (size_t p = 0; p < shares.size(); ++p) all[p * size + i] = shares[p];
    }
  }
  const absl::Span<const double> drawn =
      sharing.positions > 1 ? all : values.data;
  std::vector<Array> arrays(sharing.positions);
  for (size_t p = 0; p < arrays.size(); ++p) {
    SW_ASSIGN_OR_RETURN(arrays[p],
                        Array::FromDoubles(spec.dtype(), spec.shape(),
                                           drawn.subspan(p * size, size)));
  }
  return arrays;
}

double ShareExcess(const TensorSpec& spec, bool integers) {
  const Reduce reduce = spec.layout().reduce;
  if (spec.dtype() == DType::kBool ||
      (reduce != Reduce::kSum && reduce != Reduce::kAvg)) {
    return 0;
  }
  const Sharing sharing = SharingOf(spec, integers);
  return 2 * sharing.offsets * static_cast<double>(sharing.steps) *
         sharing.unit;
}

}  // namespace shardwise
