// Pieces of the text that explanations, reports and errors share.
#ifndef SHARDWISE_INFER_PHRASES_H_
#define SHARDWISE_INFER_PHRASES_H_

#include <cstdint>
#include <string>

#include "shardwise/infer/plan.h"

namespace shardwise {

// One line, such as "all_reduce squares over tp: 12,288 bytes".
std::string StepText(const Step& step);

// "12,288".
std::string WithCommas(int64_t number);
// "1,024 bytes", or "unknown bytes".
std::string BytesText(int64_t bytes);
// "512 bytes" or "122.3 GB".
std::string RoundBytes(int64_t bytes);
// "1 op" or "1,024 ops".
std::string Counted(int64_t count, absl::string_view noun);

// "mesh 2x4", or "2 stages of mesh 4, with 8 micro-batches".
std::string ArrangementText(const Plan& plan);

}  // namespace shardwise

#endif  // SHARDWISE_INFER_PHRASES_H_
