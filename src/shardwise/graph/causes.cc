// Which annotations a collective comes from.
#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "shardwise/graph/placed_flow.h"

namespace shardwise {
namespace {

// Whether both use `axis`, and in the same way.
bool Agree(const Layout& a, const Layout& b, int axis) {
  return a.used_axes().contains(axis) && b.used_axes().contains(axis) &&
         a.DimOf(axis) == b.DimOf(axis);
}

// The annotated tensor that fixes the home of `id`, or kAbsent.
int Annotated(const Flow& flow, int id) {
  while (id != kAbsent && !flow.tensors[id].annotation)
    id = flow.tensors[id].like;
  return id != kAbsent && flow.tensors[id].arrival ? kAbsent : id;
}

}  // namespace

Causes::Causes(const PlacedFlow& placed) : placed_(placed) {
  for (int axis = 0; axis < placed.flow.mesh.num_axes(); ++axis) Trace(axis);
}

// An op owes its choice to an input that it takes as it lies, and failing that
// to a reader that takes its result as it lies.
void Causes::Trace(int axis) {
  const Flow& flow = placed_.flow;
  std::vector<int>& of_made =
      of_made_.emplace_back(flow.tensors.size(), kAbsent);
  std::vector<int>& of_node = of_node_.emplace_back(flow.nodes.size(), kAbsent);
  // For each tensor, how its readers find it, and who is behind that.
  std::vector<Layout> lies(flow.tensors.size());
  std::vector<int> behind(flow.tensors.size(), kAbsent);
  const auto deliver = [&](int id, const Layout& made) {
    const Layout* home = placed_.LayoutAt(placed_.network.homes[id]);
    lies[id] = home != nullptr ? *home : made;
    behind[id] =
        Annotated(flow, id) != kAbsent ? Annotated(flow, id) : of_made[id];
  };
  for (int id : flow.inputs) deliver(id, Layout());
  for (size_t n = 0; n < flow.nodes.size(); ++n) {
    const FlowNode& node = flow.nodes[n];
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const int id = node.inputs[i];
      if (!flow.Reads(node, i) || !Agree(lies[id], placed_.Taken(n, i), axis))
        continue;
      // An annotation of the input itself says more than one far upstream.
      if (of_node[n] == kAbsent || behind[id] == id) of_node[n] = behind[id];
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] == kAbsent) continue;
      of_made[node.outputs[i]] = of_node[n];
      deliver(node.outputs[i], placed_.Left(n, i));
    }
  }
  for (size_t n = flow.nodes.size(); n-- > 0;) {
    const FlowNode& node = flow.nodes[n];
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const int id = node.outputs[i];
      if (id != kAbsent && of_node[n] == kAbsent &&
          Agree(lies[id], placed_.Left(n, i), axis)) {
        of_node[n] = behind[id];
      }
    }
    for (int id : node.outputs) {
      if (id != kAbsent) of_made[id] = of_node[n];
    }
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const int id = node.inputs[i];
      if (id != kAbsent && behind[id] == kAbsent &&
          Agree(lies[id], placed_.Taken(n, i), axis)) {
        behind[id] = of_node[n];
      }
    }
  }
}

// A move follows from annotations if it leads to one, if its reader owes its
// strategy to one, or if it reduces terms that one has brought about.
std::string Causes::Text(const Step& step, int tensor,
                         std::optional<size_t> node, int goal) const {
  if (node &&
      placed_.network.variables[placed_.network.node_variables[*node]].forced !=
          kAbsent) {
    return absl::StrCat("; caused by the given strategy of ",
                        placed_.flow.nodes[*node].name);
  }
  std::vector<absl::string_view> names;
  const auto add = [&](int id) {
    if (id == kAbsent) return false;
    const std::string& name = placed_.flow.tensors[id].name;
    if (!absl::c_linear_search(names, name)) names.push_back(name);
    return true;
  };
  const int own = tensor == goal ? kAbsent : Annotated(placed_.flow, tensor);
  bool follows = false;
  for (const int axis : step.axes) {
    if (tensor != kAbsent && add(own != kAbsent ? own : of_made_[axis][tensor]))
      follows |= step.source.layout().partial.contains(axis) || !node;
    follows |=
        add(node ? of_node_[axis][*node] : Annotated(placed_.flow, goal));
  }
  if (names.empty()) return "; the planner's own choice";
  return absl::StrCat(
      follows ? "; caused by" : "; the planner's own choice, given",
      " the annotation", names.size() > 1 ? "s" : "", " of ",
      absl::StrJoin(names, " and "));
}

}  // namespace shardwise
