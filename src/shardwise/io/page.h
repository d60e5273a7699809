// A plan of Autoshard as a web page, which has no script and loads nothing.
#ifndef SHARDWISE_IO_PAGE_H_
#define SHARDWISE_IO_PAGE_H_

#include <string>

#include "shardwise/infer/plan.h"

namespace shardwise {

// Its styles reach nothing outside it, so a notebook can embed it as it is.
absl::StatusOr<std::string> PageOf(const Plan& plan);

}  // namespace shardwise

#endif  // SHARDWISE_IO_PAGE_H_
