#include "shardwise/exec/strided_copy.h"

#include <algorithm>
#include <cstring>

#include "absl/container/inlined_vector.h"
#include "shardwise/base/arithmetic.h"
#include "shardwise/base/parallel.h"

namespace shardwise {
namespace {

// Strides in bytes.
struct CopyDim {
  int64_t size = 1;
  int64_t from = 0;
  int64_t to = 0;
};

using CopyDims = absl::InlinedVector<CopyDim, 6>;

// In the destination's order, with dims that run on into each other merged.
CopyDims Coalesce(int element_size, absl::Span<const int64_t> shape,
                  absl::Span<const int64_t> from,
                  absl::Span<const int64_t> to) {
  CopyDims dims;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] == 1) continue;
    dims.push_back({shape[d], from[d] * element_size, to[d] * element_size});
  }
  std::ranges::sort(dims, std::greater(), &CopyDim::to);
  CopyDims merged;
  for (const CopyDim& dim : dims) {
    if (!merged.empty() && merged.back().from == dim.from * dim.size &&
        merged.back().to == dim.to * dim.size) {
      merged.back() = {merged.back().size * dim.size, dim.from, dim.to};
    } else {
      merged.push_back(dim);
    }
  }
  return merged;
}

CopyDim Remove(CopyDims& dims, CopyDims::iterator it) {
  const CopyDim dim = *it;
  dims.erase(it);
  return dim;
}

template <int kSize>
void CopyTile(const std::byte* from, std::byte* to, CopyDim rows,
              CopyDim columns) {
  for (int64_t r = 0; r < rows.size; ++r) {
    const std::byte* source = from + r * rows.from;
    std::byte* target = to + r * rows.to;
    if (columns.to == kSize && columns.from == kSize) {
      std::memcpy(target, source, columns.size * kSize);
    } else if (columns.to == kSize && columns.from == 0) {
      std::byte value[kSize];
      std::memcpy(value, source, kSize);
      for (int64_t c = 0; c < columns.size; ++c) {
        std::memcpy(target + c * kSize, value, kSize);
      }
    } else {
      for (int64_t c = 0; c < columns.size; ++c) {
        std::memcpy(target + c * columns.to, source + c * columns.from, kSize);
      }
    }
  }
}

// Goes through a dense buffer, so that each line of either array is used whole
// while it is in cache. Strides that are powers of two would else evict it.
constexpr int64_t kTransposeEdge = 64;

template <int kSize>
void TransposeTile(const std::byte* from, std::byte* to, CopyDim rows,
                   CopyDim columns) {
  constexpr int64_t kLine = kTransposeEdge * kSize;
  alignas(64) std::byte buffer[kTransposeEdge * kLine];
  CopyTile<kSize>(from, buffer, {columns.size, columns.from, kLine},
                  {rows.size, rows.from, kSize});
  for (int64_t r = 0; r < rows.size; ++r) {
    for (int64_t c = 0; c < columns.size; ++c) {
      std::memcpy(to + r * rows.to + c * kSize, buffer + c * kLine + r * kSize,
                  kSize);
    }
  }
}

template <int kSize>
void CopyBox(CopyDims dims, const std::byte* from, std::byte* to) {
  const CopyDim columns =
      dims.empty() ? CopyDim() : Remove(dims, dims.end() - 1);
  const auto dense = std::ranges::find(dims, kSize, &CopyDim::from);
  const bool transpose =
      dense != dims.end() && columns.from > kSize && columns.to == kSize;
  const CopyDim rows = dims.empty()
                           ? CopyDim()
                           : Remove(dims, transpose ? dense : dims.end() - 1);

  constexpr int64_t kTile = (int64_t{256} << 10) / kSize;
  const int64_t width =
      std::min(columns.size, transpose ? kTransposeEdge : kTile);
  const int64_t height =
      std::min(rows.size, transpose ? kTransposeEdge : kTile / width);
  const int64_t across = CeilDiv(columns.size, width);
  const int64_t down = CeilDiv(rows.size, height);
  int64_t tiles = across * down;
  for (const CopyDim& dim : dims) tiles *= dim.size;

  ParallelFor(
      tiles, 2 * width * height * kSize, [&](int64_t tile, int64_t end) {
        for (; tile < end; ++tile) {
          const int64_t c = tile % across * width;
          const int64_t r = tile / across % down * height;
          const std::byte* source = from + r * rows.from + c * columns.from;
          std::byte* target = to + r * rows.to + c * columns.to;
          int64_t rest = tile / across / down;
          for (auto dim = dims.rbegin(); rest > 0; rest /= dim->size, ++dim) {
            source += rest % dim->size * dim->from;
            target += rest % dim->size * dim->to;
          }
          (transpose ? TransposeTile<kSize>
                     : CopyTile<kSize>)(source, target,
                                        {std::min(height, rows.size - r),
                                         rows.from, rows.to},
                                        {std::min(width, columns.size - c),
                                         columns.from, columns.to});
        }
      });
}

}  // namespace

void StridedCopy(int element_size, absl::Span<const int64_t> shape,
                 const std::byte* from, absl::Span<const int64_t> from_strides,
                 std::byte* to, absl::Span<const int64_t> to_strides) {
  if (std::ranges::find(shape, 0) != shape.end()) return;
  const auto copy = element_size == 1   ? CopyBox<1>
                    : element_size == 2 ? CopyBox<2>
                    : element_size == 4 ? CopyBox<4>
                                        : CopyBox<8>;
  copy(Coalesce(element_size, shape, from_strides, to_strides), from, to);
}

}  // namespace shardwise
