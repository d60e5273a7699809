// A pipeline's stages, in words.
#ifndef SHARDWISE_IO_STAGE_ROWS_H_
#define SHARDWISE_IO_STAGE_ROWS_H_

#include <optional>
#include <string>
#include <vector>

#include "shardwise/planner/estimate.h"

namespace shardwise {

struct StageRow {
  std::string devices;  // "processes 8 to 15".
  std::string modules;  // Those of its weights: "embed, layers.{0..3}".
  std::optional<Estimate> estimate;  // For a plan from Autoshard.
};

// Both are empty for a plan with one stage.
std::vector<StageRow> StageRows(const Plan& plan);
std::string StageLines(const Plan& plan);

}  // namespace shardwise

#endif  // SHARDWISE_IO_STAGE_ROWS_H_
