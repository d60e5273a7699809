// The public C++ API. Inference needs only shardwise::infer, Explain, requests,
// files, dumps and pictures need shardwise::io, and Run, Verify and CheckClaim
// need shardwise::exec. docs/cpp.md lists the names that are public, and the
// headers for ops and devices of your own.
#ifndef SHARDWISE_SHARDWISE_H_
#define SHARDWISE_SHARDWISE_H_

// IWYU pragma: begin_exports
#include "shardwise/exec/calibrate.h"
#include "shardwise/graph/graph.h"
#include "shardwise/infer/infer.h"
#include "shardwise/io/cluster_document.h"
#include "shardwise/io/dump.h"
#include "shardwise/io/explain.h"
#include "shardwise/io/graph_document.h"
#include "shardwise/io/page.h"
#include "shardwise/io/picture.h"
#include "shardwise/layout/tensor_spec.h"
#include "shardwise/planner/autoshard.h"
#include "shardwise/verify/report_document.h"
#include "shardwise/verify/verify.h"
// IWYU pragma: end_exports

#endif  // SHARDWISE_SHARDWISE_H_
