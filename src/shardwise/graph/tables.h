// The prices between the layouts of a type, which the stages of a pipeline
// mostly share.
#ifndef SHARDWISE_GRAPH_TABLES_H_
#define SHARDWISE_GRAPH_TABLES_H_

#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "shardwise/layout/tensor_spec.h"
#include "shardwise/solve/problem.h"

namespace shardwise {

// For one way of pricing, on meshes of one shape.
class Tables {
 public:
  // Several threads call it at once.
  using Price = absl::FunctionRef<double(const TensorSpec& type,
                                         const Layout& from, const Layout& to)>;

  // It lasts as long as this does.
  absl::StatusOr<const Problem::Table*> Get(const TensorSpec& type,
                                            std::vector<Layout> layouts,
                                            Price price);

 private:
  struct Known {
    std::vector<Layout> layouts;
    std::unique_ptr<Problem::Table> table;
  };

  absl::flat_hash_map<std::pair<Shape, DType>, std::vector<Known>> known_;
};

}  // namespace shardwise

#endif  // SHARDWISE_GRAPH_TABLES_H_
