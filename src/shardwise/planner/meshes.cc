#include "shardwise/planner/meshes.h"

#include <algorithm>
#include <array>

namespace shardwise {
namespace {

using Sizes = std::vector<int64_t>;

// The ways to write `count` as `parts` factors above 1 that do not rise.
std::vector<Sizes> Factorings(int64_t count, int parts, int64_t most) {
  if (parts == 0)
    return count == 1 ? std::vector<Sizes>(1) : std::vector<Sizes>();
  std::vector<Sizes> all;
  for (int64_t first = 2; first <= std::min(count, most); ++first) {
    if (count % first != 0) continue;
    for (Sizes& rest : Factorings(count / first, parts - 1, first)) {
      rest.insert(rest.begin(), first);
      all.push_back(std::move(rest));
    }
  }
  return all;
}

Mesh NamedMesh(Sizes shape, const Sizes& within = {}) {
  shape.insert(shape.end(), within.begin(), within.end());
  const std::array<std::vector<std::string>, 3> names = {
      {{"cards"}, {"outer", "inner"}, {"outer", "middle", "inner"}}};
  return *Mesh::Create(shape, names[shape.size() - 1]);
}

}  // namespace

std::vector<Mesh> MeshesFor(int64_t nodes, int64_t cards) {
  const int64_t size = nodes * cards;
  std::vector<Mesh> meshes = {NamedMesh({size})};
  for (int axes = 2; axes <= 3; ++axes) {
    for (int outer = 0; outer <= axes; ++outer) {
      for (const Sizes& across : Factorings(nodes, outer, size)) {
        for (const Sizes& within : Factorings(cards, axes - outer, size))
          meshes.push_back(NamedMesh(across, within));
      }
    }
    // Tensor parallelism over a part of a node.
    for (int64_t inner = 2; axes == 2 && nodes > 1 && inner < cards; ++inner) {
      if (cards % inner == 0)
        meshes.push_back(NamedMesh({size / inner}, {inner}));
    }
  }
  return meshes;
}

}  // namespace shardwise
