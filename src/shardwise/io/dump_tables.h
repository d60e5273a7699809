// A dump's layouts and tensors, each stored once, and its reshard matrices.
#ifndef SHARDWISE_IO_DUMP_TABLES_H_
#define SHARDWISE_IO_DUMP_TABLES_H_

#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "shardwise/io/messages.h"

namespace shardwise {

class DumpTables {
 public:
  // The index of the spec's shape and dtype.
  int AddTensor(const TensorSpec& spec);
  // The index of its layout, which joins the matrix of its tensor.
  int AddLayout(const TensorSpec& spec);

  // Refuses matrices past kMaxDumpEntries.
  absl::Status CheckSize() const;
  // `cost` may be null.
  absl::Status WriteTo(const Mesh& mesh, const CostModel* cost,
                       proto::Dump& dump) const;

 private:
  struct Tensor {
    TensorSpec spec;
    std::vector<int> layouts;  // Ascending.
  };

  absl::Status WriteTensor(const Tensor& tensor, const CostModel* cost,
                           proto::Dump::Tensor& message) const;

  std::vector<Layout> layouts_;
  std::vector<Tensor> tensors_;
  absl::flat_hash_map<Layout, int> layout_indices_;
  absl::flat_hash_map<std::pair<Shape, DType>, int> tensor_indices_;
};

}  // namespace shardwise

#endif  // SHARDWISE_IO_DUMP_TABLES_H_
