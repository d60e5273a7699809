// A graph's plan in about a screen of text.
#ifndef SHARDWISE_IO_OVERVIEW_H_
#define SHARDWISE_IO_OVERVIEW_H_

#include <string>

#include "shardwise/infer/plan.h"
#include "shardwise/io/folder.h"

namespace shardwise {

// The parameters, and a device's traffic by mesh axis, work and memory.
std::string Totals(const Plan& plan);

// The layouts and the collectives, with one line for all the layers that agree.
std::string Overview(const Plan& plan);

// Their parts. A collective's text has its tensor and, on a second line, why.
Folded FoldedLayouts(const Plan& plan, size_t most);
Folded FoldedCollectives(const Plan& plan, size_t most);
std::string LayoutLines(const Plan& plan, size_t most);
// That of a training step includes the optimizer.
std::string MemoryText(const Plan& plan, std::string (*format)(int64_t));

}  // namespace shardwise

#endif  // SHARDWISE_IO_OVERVIEW_H_
