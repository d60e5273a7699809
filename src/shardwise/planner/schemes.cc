#include "shardwise/planner/schemes.h"

#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/infer.h"

namespace shardwise {
namespace {

// Without annotations and reshard nodes, but with the batch split by axis 0.
absl::StatusOr<Graph> BatchSplit(const Graph& graph, const Mesh& mesh,
                                 NamedTexts stationary) {
  Graph bare(mesh, {.stationary = std::move(stationary)});
  int64_t batch = 0;
  for (const Graph::Input& input : graph.inputs()) {
    SW_RETURN_IF_ERROR(bare.AddInput(input));
    if (input.role != Role::kInput || input.shape.empty()) continue;
    if (batch == 0) batch = input.shape[0];
    if (input.shape[0] == batch)
      SW_RETURN_IF_ERROR(
          bare.Annotate(input.name, mesh.num_axes() == 1 ? "S(0)" : "S(0),R"));
  }
  absl::flat_hash_map<std::string, std::string> sources;
  const auto rename = [&](std::string& name) {
    if (const auto found = sources.find(name); found != sources.end())
      name = found->second;
  };
  for (Graph::Node node : graph.nodes()) {
    absl::c_for_each(node.inputs, rename);
    if (node.op == kReshardOp) {
      sources[node.name] = node.inputs[0];
    } else {
      SW_RETURN_IF_ERROR(bare.AddNode(std::move(node)).status());
    }
  }
  for (std::string name : graph.outputs()) {
    rename(name);
    if (!absl::c_linear_search(bare.outputs(), name))
      SW_RETURN_IF_ERROR(bare.AddOutputs({name}));
  }
  return bare;
}

}  // namespace

absl::StatusOr<std::vector<NamedScheme>> UsualSchemes(const Graph& graph,
                                                      const Cluster& cluster) {
  const int64_t size = cluster.size();
  const AxisSet data = AxisSet::Of(0);
  SW_ASSIGN_OR_RETURN(const Graph flat,
                      BatchSplit(graph, *Mesh::Create({size}, {"dp"}),
                                 {{"dp", "activations"}}));
  std::vector<NamedScheme> schemes = {
      {"data parallel", flat, {.whole = data}},
      {"FSDP", flat, {.split = data, .regathers = true}}};
  const bool is_given = graph.has_mesh() && graph.mesh().num_axes() == 2 &&
                        graph.mesh().size(1) > 1;
  for (int64_t inner = 2; inner <= size; ++inner) {
    if (is_given ? inner != graph.mesh().size(1) : cluster.cards % inner != 0)
      continue;
    SW_ASSIGN_OR_RETURN(
        Graph nested,
        BatchSplit(graph, *Mesh::Create({size / inner, inner}, {"dp", "tp"}),
                   {{"dp", "activations"}, {"tp", "weights"}}));
    schemes.push_back({"FSDP + tensor parallel",
                       std::move(nested),
                       {.split = AxisSet::FirstN(2), .regathers = true}});
  }
  return schemes;
}

}  // namespace shardwise
