#include "shardwise/verify/compare.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_format.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/reasons.h"

namespace shardwise {
namespace {

double ReduceTwo(Reduce reduce, bool logical, double a, double b) {
  if (std::isnan(a) || std::isnan(b)) return a + b;
  switch (reduce) {
    case Reduce::kMax:
    case Reduce::kAny:
      return std::max(a, b);
    case Reduce::kMin:
    case Reduce::kAll:
      return std::min(a, b);
    case Reduce::kProd:
      return a * b;
    default:
      return logical ? std::max(a, b) : a + b;
  }
}

std::vector<double> ReducedShard(const TensorSpec& spec, const Shards& shards,
                                 int rank) {
  std::vector<double> values = shards[rank].ToDoubles();
  const Layout& layout = spec.layout();
  if (layout.partial.empty()) return values;
  const std::vector<int> group = spec.mesh().Group(rank, layout.partial);
  for (size_t member = 1; member < group.size(); ++member) {
    const std::vector<double> term = shards[group[member]].ToDoubles();
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = ReduceTwo(layout.reduce, spec.dtype() == DType::kBool,
                            values[i], term[i]);
    }
  }
  if (layout.reduce == Reduce::kAvg) {
    for (double& value : values) value /= static_cast<double>(group.size());
  }
  return values;
}

// The global index of element `position` of `box`.
std::vector<int64_t> GlobalIndex(const Box& box, int64_t position) {
  std::vector<int64_t> index(box.size());
  for (size_t d = box.size(); d-- > 0; position /= box[d].size) {
    index[d] = box[d].start + position % box[d].size;
  }
  return index;
}

// Where each run of `box` along the last dim starts in the global tensor.
std::vector<int64_t> RowStarts(const Shape& shape, const Box& box) {
  std::vector<int64_t> starts = {0};
  for (size_t d = 0; d < box.size(); ++d) {
    const int64_t count = d + 1 < box.size() ? box[d].size : 1;
    std::vector<int64_t> deeper;
    deeper.reserve(starts.size() * count);
    for (int64_t start : starts) {
      for (int64_t i = 0; i < count; ++i) {
        deeper.push_back(start * shape[d] + box[d].start + i);
      }
    }
    starts = std::move(deeper);
  }
  return starts;
}

std::string ValueText(absl::string_view tensor, const Failure& failure) {
  return absl::StrFormat("%s%s is %.17g", Printable(tensor),
                         failure.index.empty() ? "" : ShapeText(failure.index),
                         failure.actual);
}

}  // namespace

double LeastNormal(DType dtype) {
  return dtype == DType::kFloat16   ? 0x1p-14
         : dtype == DType::kFloat64 ? 0x1p-1022
                                    : 0x1p-126;
}

Comparison Compare(const Expectation& expected, const Shards& shards) {
  const TensorSpec& spec = expected.spec;
  const Mesh& mesh = spec.mesh();
  const AxisSet partial = spec.layout().partial;
  const double scale = expected.scale > 0
                           ? std::max(expected.scale, LeastNormal(spec.dtype()))
                           : 0;
  const double allowed = IsFloat(spec.dtype()) ? expected.tolerance * scale : 0;
  Comparison result;
  double largest = 0;
  for (int rank : mesh.Group(0, AxisSet::FirstN(mesh.num_axes()) - partial)) {
    const Box box = spec.LocalSlices(rank);
    if (NumElements(box) == 0) continue;
    const std::vector<double> actual = ReducedShard(spec, shards, rank);
    const int64_t width = box.empty() ? 1 : box.back().size;
    int64_t position = 0;
    for (int64_t start : RowStarts(spec.shape(), box)) {
      for (int64_t i = 0; i < width; ++i, ++position) {
        const double want = expected.values.data[start + i];
        const double got = actual[position];
        const double error = std::abs(got - want);
        result.compared |= !std::isnan(want);
        if (error > largest) largest = error;
        if (error <= allowed || got == want || result.failure ||
            (std::isnan(got) && std::isnan(want))) {
          continue;
        }
        Failure failure{.tensor = std::string(expected.tensor),
                        .rank = rank,
                        .index = GlobalIndex(box, position),
                        .expected = want,
                        .actual = got,
                        .tolerance = allowed};
        failure.message = absl::StrFormat(
            "%s%s, but must be %.17g (tolerance %.2g)",
            ValueText(expected.tensor, failure),
            partial.empty() ? ""
                            : " once reduced over " + AxesText(mesh, partial),
            want, allowed);
        result.failure = std::move(failure);
      }
    }
  }
  result.error = scale > 0 ? largest / scale : largest;
  // Values that underflow altogether could be anything.
  if (scale > expected.scale && expected.scale <= allowed)
    result.compared = false;
  return result;
}

std::optional<Failure> FindUnequalReplica(absl::string_view tensor,
                                          const TensorSpec& spec,
                                          const Shards& shards) {
  const AxisSet used = spec.layout().used_axes();
  const AxisSet replicas = spec.mesh().wide_axes() - used;
  if (replicas.empty()) return std::nullopt;
  const int size = SizeOf(spec.dtype());
  for (int first : spec.mesh().Group(0, used)) {
    const Array& model = shards[first];
    for (int rank : spec.mesh().Group(first, replicas)) {
      const std::byte* end = model.data() + model.bytes();
      if (rank == first || std::equal(model.data(), end, shards[rank].data()))
        continue;
      const int64_t position =
          (std::mismatch(model.data(), end, shards[rank].data()).first -
           model.data()) /
          size;
      Failure failure{.tensor = std::string(tensor),
                      .rank = rank,
                      .index = GlobalIndex(spec.LocalSlices(rank), position),
                      .expected = model.ToDoubles()[position],
                      .actual = shards[rank].ToDoubles()[position]};
      failure.message =
          absl::StrFormat("%s, but its replica on rank %d has %.17g",
                          ValueText(tensor, failure), first, failure.expected);
      return failure;
    }
  }
  return std::nullopt;
}

}  // namespace shardwise
