#include "shardwise/layout/spelling.h"

#include <algorithm>

#include "shardwise/base/arithmetic.h"
#include "shardwise/base/status.h"

namespace shardwise {
namespace {

absl::Status CheckDim(int64_t size, int d, const Layout& layout,
                      const Mesh& mesh) {
  const AxisList axes = layout.dims[d];
  const AxisList wide = axes.Only(mesh.wide_axes());
  const auto fail = [&](int axis, const auto&... parts) {
    return Invalid("mesh axis ", mesh.AxisLabel(axis), " cuts dim ", d,
                   " with ", BlocksText(layout.blocks[axis]), ", but ",
                   parts...);
  };
  Blocks outer = wide.empty() ? Blocks() : layout.blocks[wide[0]];
  const Blocks first = outer;
  for (const int axis : axes) {
    const Blocks blocks = layout.blocks[axis];
    const bool is_wide = mesh.size(axis) > 1;
    if (size == kUnknown && !blocks.is_plain())
      return fail(axis, "its size is unknown; give the real size");
    if (is_wide && blocks != first && (blocks.is_window() || first.is_window()))
      return fail(axis, "all axes of a dim must have one window");
    if (blocks.kind() == Blocks::kSections) {
      int64_t total = 0;
      for (const int64_t section : blocks.numbers())
        total = SaturatingAdd(total, section);
      if (total != size) {
        return fail(axis, "they add up to ", total, " and the dim has size ",
                    size, "; give sizes that add up to that");
      }
      if (is_wide && blocks != outer) {
        return fail(axis,
                    "an outer axis cuts it otherwise; put the sections on the "
                    "outermost axis, or use split_factor");
      }
    }
    if (is_wide) outer = blocks;
  }
  if (first.is_window() || size == kUnknown) return absl::OkStatus();
  const Cuts cuts = FollowCuts(size, axes, layout.blocks, mesh);
  if (cuts.misfit < 0) return absl::OkStatus();
  return fail(cuts.misfit, "that does not divide the ", cuts.misfit_length,
              " elements that reach it; give a factor that does",
              cuts.misfit == axes[0] ? ", or sections"
                                     : ", or let this axis cut first");
}

void SortAxes(Layout& layout, int d, const Mesh& mesh) {
  std::vector<int> axes = layout.dims[d].ToVector();
  int* outer = nullptr;
  for (size_t i = 0; i < axes.size(); ++i) {
    int& inner = axes[i];
    if (mesh.size(inner) == 1) continue;
    const int64_t factor =
        outer == nullptr ? 1 : layout.blocks[*outer].factor();
    const Blocks blocks = layout.blocks[inner];
    if (outer != nullptr && blocks.kind() == Blocks::kFactor &&
        factor % (blocks.factor() * mesh.size(inner)) == 0) {
      layout.SetBlocks(*outer, Blocks::Factor(factor / mesh.size(inner)));
      std::swap(*outer, inner);
      layout.dims[d] = AxisList();
      for (const int axis : axes) layout.dims[d].push_back(axis);
      return SortAxes(layout, d, mesh);
    }
    outer = &inner;
  }
}

// As the sections [1, 4] are over two ranks.
bool IsPlainAfterAll(int64_t size, int d, const Layout& layout,
                     const Mesh& mesh) {
  const auto is_plain = [&](int rank) {
    const Indices held =
        ShardIndices(size, layout.dims[d], layout.blocks, mesh, rank);
    const Range plain = ShardRange(size, layout.dims[d], mesh, rank);
    return held.is_range() &&
           (held.range() == plain || held.size() + plain.size == 0);
  };
  const auto next_is_plain = [&](int axis) {
    return is_plain(mesh.stride(axis));
  };
  return is_plain(0) &&
         std::ranges::all_of(layout.dims[d].ToVector(), next_is_plain) &&
         std::ranges::all_of(mesh.Group(0, layout.dims[d].ToSet()), is_plain);
}

void SpellDim(int64_t size, int d, Layout& layout, const Mesh& mesh) {
  for (const int axis : layout.dims[d]) {
    layout.SetBlocks(axis, mesh.size(axis) == 1 || size == 0
                               ? Blocks()
                               : Simplest(layout.blocks[axis]));
  }
  if (layout.IsPlain(d) || layout.WindowOf(d).is_window()) return;
  SortAxes(layout, d, mesh);
  if (!IsPlainAfterAll(size, d, layout, mesh)) return;
  for (const int axis : layout.dims[d]) layout.SetBlocks(axis, Blocks());
}

void AlignDim(int64_t size, int d, const Layout& outer, Layout& inner,
              const Mesh& mesh) {
  const AxisSet shared = outer.dims[d].ToSet();
  const AxisSet axes = inner.dims[d].ToSet();
  if (outer.IsPlain(d) || !(shared - axes).empty()) return;
  Layout spelled = inner;
  spelled.dims[d] = AxisList();
  spelled.Append(d, outer.dims[d], outer);
  spelled.Append(d, inner.dims[d].Only(axes - shared), inner);
  Layout canonical = spelled;
  SpellDim(size, d, canonical, mesh);
  if (canonical.CutsAlike(inner, d)) inner = spelled;
}

}  // namespace

absl::Status CheckBlocks(absl::Span<const int64_t> shape, const Layout& layout,
                         const Mesh& mesh) {
  for (int d = 0; d < layout.num_dims && !layout.IsPlain(); ++d) {
    if (!layout.IsPlain(d))
      SW_RETURN_IF_ERROR(CheckDim(shape[d], d, layout, mesh));
  }
  return absl::OkStatus();
}

Blocks Simplest(Blocks blocks) {
  if (blocks.kind() != Blocks::kSections) return blocks;
  std::vector<int64_t> sizes = blocks.numbers();
  std::erase(sizes, 0);
  if (sizes.empty()) return {};
  if (std::ranges::count(sizes, sizes[0]) == std::ssize(sizes))
    return Blocks::Factor(std::ssize(sizes));
  return Blocks::Sections(sizes);
}

Layout Canonical(absl::Span<const int64_t> shape, Layout layout,
                 const Mesh& mesh) {
  for (int d = 0; d < layout.num_dims && !layout.IsPlain(); ++d) {
    if (!layout.IsPlain(d)) SpellDim(shape[d], d, layout, mesh);
  }
  return layout;
}

void Align(absl::Span<const int64_t> shape, Layout& a, Layout& b,
           const Mesh& mesh) {
  for (int d = 0; d < a.num_dims && !(a.IsPlain() && b.IsPlain()); ++d) {
    if (a.dims[d].size() < b.dims[d].size()) AlignDim(shape[d], d, a, b, mesh);
    if (b.dims[d].size() < a.dims[d].size()) AlignDim(shape[d], d, b, a, mesh);
  }
}

Layout Restricted(absl::Span<const int64_t> shape, const Layout& layout,
                  AxisSet axes, const Mesh& mesh) {
  Layout kept = layout.Only(axes);
  for (int d = 0; d < kept.num_dims && !kept.IsPlain(); ++d) {
    Layout scaled = kept;
    int64_t gone = 1;
    for (const int axis : layout.dims[d]) {
      const int64_t factor = kept.blocks[axis].factor();
      if (!axes.contains(axis)) gone *= mesh.size(axis);
      if (factor > 1 && factor * gone <= kMaxSplitFactor)
        scaled.SetBlocks(axis, Blocks::Factor(factor * gone));
    }
    if (CheckDim(shape[d], d, scaled, mesh).ok()) {
      kept = scaled;
    } else if (!CheckDim(shape[d], d, kept, mesh).ok()) {
      for (const int axis : kept.dims[d]) kept.SetBlocks(axis, Blocks());
    }
  }
  return Canonical(shape, kept, mesh);
}

}  // namespace shardwise
