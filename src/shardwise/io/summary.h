// What Autoshard found, on one screen, and the parts that its page shares.
#ifndef SHARDWISE_IO_SUMMARY_H_
#define SHARDWISE_IO_SUMMARY_H_

#include <string>
#include <vector>

#include "shardwise/io/folder.h"
#include "shardwise/planner/autoshard.h"

namespace shardwise {

// These take a plan that has a Planning.
std::string Summarise(const Plan& plan);
// The parameters, the cluster and the mesh.
std::string Subject(const Plan& plan);
// Such as "573,000 tokens a second". Empty if no input has a batch.
std::string Throughput(const Plan& plan, double seconds);
std::string MfuText(const Planning& planning, double seconds);
std::string GapText(const Planning& planning);
// The ops that run again, views aside, with the bytes that they make.
Folded FoldedRecomputation(const Plan& plan, size_t most);
// The plan itself, and then the others.
std::vector<Alternative> WithAlternatives(const Plan& plan);

// A line on its time, and one on its memory.
std::string Explain(const Estimate& estimate);
// "1.83 s" or "410 us".
std::string SecondsText(double seconds);

}  // namespace shardwise

#endif  // SHARDWISE_IO_SUMMARY_H_
