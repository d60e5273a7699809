// Clusters and estimates as documents.
#ifndef SHARDWISE_IO_CLUSTER_DOCUMENT_H_
#define SHARDWISE_IO_CLUSTER_DOCUMENT_H_

#include "shardwise/io/document.h"
#include "shardwise/planner/estimate.h"

namespace shardwise {

// With every figure, so that it stays the same if a preset changes.
Document ToDocument(const Cluster& cluster);
Document ToDocument(const Estimate& estimate);

template <>
absl::StatusOr<Cluster> FromDocument(const Document& document);
template <>
absl::StatusOr<Estimate> FromDocument(const Document& document);

}  // namespace shardwise

#endif  // SHARDWISE_IO_CLUSTER_DOCUMENT_H_
