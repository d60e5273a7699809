// Where to cut a row of layers into the chunks of a pipeline. Cuts are each
// chunk's first layer, and the chunks go to the stages in turn.
#ifndef SHARDWISE_PLANNER_CUTS_H_
#define SHARDWISE_PLANNER_CUTS_H_

#include <vector>

namespace shardwise {

// By stage.
std::vector<double> Loads(const std::vector<double>& layers,
                          const std::vector<int>& cuts, int stages);

// For stages whose loads, each times its drag, are near the most even. There
// are no fewer layers than chunks.
std::vector<int> EvenCuts(const std::vector<double>& layers, int chunks,
                          const std::vector<double>& drags);

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_CUTS_H_
