#include "shardwise/exec/overlap.h"

#include <algorithm>

namespace shardwise {
namespace {

using BySide = std::array<int64_t, 3>;

// `count` runs of `length` places along one dim, `steps` apart.
struct Stripe {
  BySide starts;
  int64_t length;
  int64_t count = 1;
  BySide steps{};

  // Takes in `next` as a further run, if it is in step.
  bool Takes(const Stripe& next) {
    BySide gaps;
    for (size_t side = 0; side < gaps.size(); ++side)
      gaps[side] = next.starts[side] - starts[side] - (count - 1) * steps[side];
    if (next.length != length || (count > 1 && gaps != steps)) return false;
    steps = gaps;
    ++count;
    return true;
  }
};

using Stripes = absl::InlinedVector<Stripe, 1>;

// Adds their number of places to `common`.
Stripes StripesOf(const Indices& a, const Indices& b, int64_t& common) {
  Stripes stripes;
  Stripe run{{}, 0};
  const auto end_run = [&] {
    if (run.length > 0 && (stripes.empty() || !stripes.back().Takes(run)))
      stripes.push_back(run);
  };
  for (int64_t i = 0; i < a.size();) {
    const Range here = a.RunAt(i);
    const int64_t j = b.Below(here.start);
    if (j == b.size()) break;
    const Range there = b.RunAt(j);
    if (there.start > here.start) {
      i = a.Below(there.start);
      continue;
    }
    if (run.starts[0] + run.length != i || run.starts[1] + run.length != j) {
      end_run();
      run = {{i, j, common}, 0};
    }
    const int64_t length = std::min(here.size, there.size);
    run.length += length;
    common += length;
    i += length;
  }
  end_run();
  return stripes;
}

}  // namespace

Overlap::Overlap(const Region& first, const Region& second) {
  absl::InlinedVector<Stripes, 4> stripes;
  Shape common(first.size());
  for (size_t d = 0; d < first.size(); ++d) {
    stripes.push_back(StripesOf(first[d], second[d], common[d]));
    size *= common[d];
    if (size == 0) return;
  }
  const std::array strides = {DenseStrides(ShapeOf(first)),
                              DenseStrides(ShapeOf(second)),
                              DenseStrides(common)};
  pieces.emplace_back();
  for (size_t d = 0; d < first.size(); ++d) {
    const size_t count = pieces.size();
    pieces.resize(count * stripes[d].size());
    for (size_t i = pieces.size(); i-- > 0;) {
      const Stripe& stripe = stripes[d][i / count];
      Piece& piece = pieces[i];
      if (i >= count) piece = pieces[i % count];
      if (stripe.count > 1) piece.shape.push_back(stripe.count);
      piece.shape.push_back(stripe.length);
      for (size_t side = 0; side < strides.size(); ++side) {
        const int64_t stride = strides[side][d];
        piece.offsets[side] += stripe.starts[side] * stride;
        if (stripe.count > 1)
          piece.strides[side].push_back(stripe.steps[side] * stride);
        piece.strides[side].push_back(stride);
      }
    }
  }
}

Overlap::Overlap(const Region& first, const Region& second,
                 absl::Span<const int64_t> rows)
    : size(0) {
  const int64_t width = first[1].size();
  for (size_t i = 0; width > 0 && i < rows.size(); ++i) {
    const std::array starts = {first[0].Below(rows[i]) * width,
                               second[0].Below(rows[i]) * width, size};
    size += width;
    const auto follows = [&](Side side) {
      return pieces.back().offsets[side] + pieces.back().shape[0] ==
             starts[side];
    };
    if (pieces.empty() || !follows(kFirst) || !follows(kSecond))
      pieces.push_back({{0}, starts, {Shape{1}, Shape{1}, Shape{1}}});
    pieces.back().shape[0] += width;
  }
}

Region WholeOf(absl::Span<const int64_t> shape) {
  Region region;
  for (const int64_t size : shape) region.emplace_back(Range{0, size});
  return region;
}

}  // namespace shardwise
