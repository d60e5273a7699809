#include "shardwise/exec/senders.h"

#include "shardwise/exec/overlap.h"

namespace shardwise {

std::vector<Sender> SendersAlong(const Mesh& mesh, int to, AxisSet axes,
                                 AxisSet reduced) {
  std::vector<Sender> senders;
  for (const int from : mesh.Group(to, axes))
    senders.push_back({from, mesh.IndexInGroup(from, reduced)});
  return senders;
}

std::vector<Sender> SendersOfSpills(const Step& step,
                                    absl::FunctionRef<Region(int)> before,
                                    int to, const Region& after) {
  const Layout& layout = step.source.layout();
  bool overlaps = false;
  for (int d = 0; d < layout.num_dims; ++d) {
    if (!layout.WindowOf(d).is_window()) continue;
    const Window window = layout.WindowOf(d).window();
    overlaps |= window.taps > 1 || window.beyond != Beyond::kNothing;
  }
  std::vector<Sender> senders;
  for (const int from : step.source.mesh().Group(to, step.axes)) {
    if (Overlap(before(from), after).size > 0)
      senders.push_back(
          {from, overlaps ? static_cast<int>(senders.size()) : 0});
  }
  return senders;
}

bool KeepsValues(const Step& step, int rank) {
  const Reduce reduce = step.target.layout().reduce;
  return reduce == Reduce::kAvg || KeepsReplicas(reduce) ||
         step.source.mesh().IndexInGroup(
             rank, step.axes - step.source.layout().split_axes()) == 0;
}

}  // namespace shardwise
