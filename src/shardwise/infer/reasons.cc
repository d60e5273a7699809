#include "shardwise/infer/reasons.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "shardwise/layout/placements.h"

namespace shardwise {
namespace {

std::string DescribeAxis(const Site& site, int axis, const FactorNames& names) {
  const auto name = [&](int factor) {
    return names ? names(factor)
                 : site.space->declaration().factors[factor].name;
  };
  const Choice& choice = site.space->ChoiceOf(site.strategy, axis);
  std::string text = AxesText(site.space->mesh(), AxisSet::Of(axis));
  if (choice.factor >= 0) {
    absl::StrAppend(&text, " splits ", name(choice.factor));
    if (const Blocks blocks = site.strategy.blocks[axis]; !blocks.is_plain())
      absl::StrAppend(&text, " with ", BlocksText(blocks));
  } else if (choice.carried) {
    absl::StrAppend(&text, " carries a partial ", Name(*choice.carried));
  } else {
    text += " replicates";
  }
  if (choice.scattered != kAbsent) {
    absl::StrAppend(&text, ", then splits ", name(choice.second_factor()));
  }
  if (choice.dispatches())
    absl::StrAppend(&text, " and dispatches it to a split ",
                    name(choice.routed_to));
  return text;
}

std::string DescribeAxes(const Site& site, AxisSet axes,
                         const FactorNames& names) {
  std::vector<std::string> parts;
  for (int axis : axes) parts.push_back(DescribeAxis(site, axis, names));
  return absl::StrJoin(parts, "; ");
}

}  // namespace

std::string AxesText(const Mesh& mesh, AxisSet axes) {
  std::string text;
  if (mesh.names().empty()) text = axes.size() == 1 ? "axis " : "axes ";
  for (int axis : axes) absl::StrAppend(&text, mesh.AxisLabel(axis), ",");
  if (!text.empty()) text.pop_back();
  return text;
}

std::string DescribeStrategy(const Site& site) {
  return DescribeAxes(site, AxisSet::FirstN(site.space->mesh().num_axes()), {});
}

std::string InputReason(const Site& site, int tensor, const Slot& arriving,
                        const FactorNames& names) {
  const Mesh& mesh = site.space->mesh();
  const Layout needed = site.space->Used(site.strategy, tensor);
  const std::vector<std::string> had = arriving.spec.dist_attr().placements();
  const std::vector<std::string> wanted = FormatPlacements(needed, mesh);
  AxisSet changed;
  for (int axis = 0; axis < mesh.num_axes(); ++axis) {
    if (had[axis] != wanted[axis]) changed.insert(axis);
  }
  const bool counted_once =
      !(needed.partial - arriving.spec.layout().partial).empty();
  return absl::StrCat(
      site.space->call().op->name, " needs ", arriving.tensor, " as ",
      absl::StrJoin(wanted, ","), ", not ", absl::StrJoin(had, ","),
      ", because ", DescribeAxes(site, changed, names),
      counted_once ? ", and the ranks' results must count it only once" : "");
}

std::string InnerReason(const Site& site, int tensor,
                        const FactorNames& names) {
  const Declaration& declaration = site.space->declaration();
  const Layout made = site.space->Made(site.strategy, tensor);
  const Layout used = site.space->Used(site.strategy, tensor);
  if (const Routing& routing = declaration.routing; routing.ids != kAbsent) {
    return absl::StrCat(
        DescribeAxes(site, used.split_axes() - made.split_axes(), names),
        ", so ",
        tensor == routing.ids ? "every rank must know where each row goes"
        : declaration.tensors[tensor].producer < 0
            ? "each row goes to the ranks that it chose"
            : "each row comes back from them, and is added up");
  }
  if (const Layout read = site.space->Read(site.strategy, tensor);
      read != used) {
    return absl::StrCat(DescribeAxes(site, read.blocked - used.blocked, names),
                        ", and each rank needs the elements of ",
                        declaration.tensors[tensor].name,
                        " that its part reads");
  }
  if (made.HasWindows()) {
    return absl::StrCat(DescribeAxes(site, made.blocked - used.blocked, names),
                        ", and each rank has terms of the elements of ",
                        declaration.tensors[tensor].name,
                        " that its part read");
  }
  const auto reader = absl::c_find_if(declaration.stages, [&](auto& stage) {
    return absl::c_linear_search(stage.inputs, tensor);
  });
  if (declaration.tensors[tensor].per_part >= 0) {
    return absl::StrCat(
        declaration.tensors[tensor].name, " sums up one rank's part (",
        DescribeAxes(site, made.used_axes() - used.used_axes(), names),
        "), and ", reader->kernel, " needs all parts");
  }
  return absl::StrCat(declaration.tensors[tensor].name, " is a partial ",
                      Name(made.reduce), " (",
                      DescribeAxes(site, made.partial - used.partial, names),
                      "), and ", reader->kernel, " needs it reduced");
}

}  // namespace shardwise
