// Writes inputs for the fuzzer to start from, in a folder for each target under
// the present one: a request, a plan and a graph for each example of each op.
#include <filesystem>
#include <fstream>

#include "shardwise/shardwise.h"
#include "shardwise/verify/random.h"
#include "shardwise/verify/sweep.h"

namespace shardwise {
namespace {

void Write(const std::string& target, absl::string_view bytes) {
  static int count = 0;
  std::filesystem::create_directories(target);
  std::ofstream(absl::StrCat(target, "/seed-", count++)) << bytes;
}

template <typename T>
void WriteEither(const std::string& target, const T& value, Random& random) {
  Write(target, *ToDocument(value).Serialize(
                    random.Chance(0.5) ? Format::kJsonLines : Format::kBinary));
}

absl::StatusOr<Graph> GraphOf(const Request& request, const Mesh& mesh) {
  Graph graph(mesh, {.backward = FindOp(request.op + "_grad").ok(),
                     .cost = request.cost});
  Graph::Node node{"node", request.op, {}, request.attrs};
  for (const auto& spec : request.inputs) {
    node.inputs.push_back(spec ? absl::StrCat("t", node.inputs.size()) : "");
    if (!spec) continue;
    SW_RETURN_IF_ERROR(graph.AddInput({node.inputs.back(), spec->shape(),
                                       spec->dtype(), IsFloat(spec->dtype())}));
    SW_RETURN_IF_ERROR(graph.Annotate(node.inputs.back(), spec->dist_attr()));
  }
  SW_RETURN_IF_ERROR(graph.AddNodes({node, {"last", "add", {"node", "node"}}}));
  SW_RETURN_IF_ERROR(graph.AddOutputs({"last"}));
  return graph;
}

void WriteCall(const std::string& op, const SweptCall& call, const Mesh& mesh,
               Random& random) {
  Request request{.op = op, .inputs = call.inputs, .attrs = call.attrs};
  if (call.inputs.empty()) request.mesh = mesh;
  for (auto& spec : request.inputs) {
    if (spec) spec = RandomLayout(*spec, random);
    if (spec && random.Chance(0.2)) spec = RandomBlocks(*spec, random);
  }
  if (random.Chance(0.2)) request.cost = CostModel{{1e-6, 0}, {1e9, 1e10}};
  const Plan plan = *Infer(request);
  if (random.Chance(0.3)) WriteEither("plan", plan, random);
  if (const auto graph = GraphOf(request, mesh); graph.ok()) {
    WriteEither("graph", *graph, random);
  }
  if (random.Chance(0.03)) {
    request.filter = {.partial_inputs = false, .axes = std::vector{0}};
    WriteEither("dump", *MakeDump({{request}}), random);
  }
  request.direction = static_cast<Direction>(random.Below(3));
  if (request.direction == Direction::kBackward || random.Chance(0.4)) {
    request.outputs = plan.outputs().specs;
    request.claim = random.Chance(0.3);
  } else if (random.Chance(0.3)) {
    request.strategy = plan.strategy();
  }
  Write("request_json", *ToDocument(request).Serialize(Format::kJsonLines));
  Write("request_binary", *ToDocument(request).Serialize(Format::kBinary));
}

}  // namespace
}  // namespace shardwise

int main() {
  using shardwise::SweptCall;
  const shardwise::Mesh mesh = *shardwise::Mesh::Create({2, 3}, {"dp", "tp"});
  shardwise::Random random(0);
  for (const std::string& op : shardwise::Ops()) {
    const auto calls = SweptCalls(op, mesh, shardwise::DType::kFloat32);
    for (const SweptCall& call : calls.value_or(std::vector<SweptCall>())) {
      if (random.Chance(0.3)) shardwise::WriteCall(op, call, mesh, random);
    }
  }
}
