// Times the engine from C++, without the bindings.
#include <benchmark/benchmark.h>

#include "shardwise/shardwise.h"

namespace shardwise {
namespace {

// The first placements of each list, for a mesh of that many axes.
TensorSpec Spec(Shape shape, const Mesh& mesh,
                const std::vector<std::string>& placements) {
  std::string text;
  for (int axis = 0; axis < mesh.num_axes(); ++axis) {
    absl::StrAppend(&text, axis > 0 ? "," : "", placements[axis]);
  }
  return TensorSpec::FromPlacements(std::move(shape), mesh, text).value();
}

Mesh MeshOf(const benchmark::State& state) {
  return Mesh::Create(std::vector<int64_t>(state.range(0), 2)).value();
}

TensorSpec Rows(int64_t rows, const Mesh& mesh) {
  return Spec({rows, 4096}, mesh, {"S(0)", "S(1)", "R", "S(0)", "R", "S(1)"});
}

// `other` is the second input's shape and placements. The calls have new
// shapes.
void Infer(benchmark::State& state, const char* op, const Shape& other,
           const std::vector<std::string>& placements) {
  const Mesh mesh = MeshOf(state);
  std::vector<Specs> calls;
  for (int64_t rows = 2048; rows < 2048 + 64 * 256; rows += 64) {
    calls.push_back({Rows(rows, mesh), Spec(other, mesh, placements)});
  }
  for (size_t i = 0; state.KeepRunning(); ++i) {
    const Plan plan = InferForward(op, calls[i % calls.size()]).value();
    benchmark::DoNotOptimize(plan.outputs().size());
  }
}

void PlanReshard(benchmark::State& state) {
  const Mesh mesh = MeshOf(state);
  const TensorSpec source =
      Spec({2048, 4096}, mesh, {"P", "S(0)", "S(1)", "R", "P", "S(0)"});
  const TensorSpec target = Rows(2048, mesh);
  while (state.KeepRunning()) {
    benchmark::DoNotOptimize(Reshard(source, target).value().comm_bytes());
  }
}

void Sweep(benchmark::State& state, const char* op) {
  int64_t cases = 0;
  while (state.KeepRunning()) {
    cases += Verify(op, {.meshes = {MeshOf(state)}}).value().cases;
  }
  state.SetItemsProcessed(cases);
}

BENCHMARK_CAPTURE(Infer, matmul_fitting, "matmul", {4096, 1024},
                  {"R", "S(0)", "S(1)", "R", "S(1)", "S(0)"})
    ->DenseRange(1, 6);
BENCHMARK_CAPTURE(Infer, matmul_conflicting, "matmul", {4096, 1024},
                  {"S(1)", "S(1)", "S(0)", "P", "S(0)", "R"})
    ->DenseRange(1, 6);
BENCHMARK_CAPTURE(Infer, rms_norm, "rms_norm", {4096},
                  {"R", "R", "R", "R", "R", "R"})
    ->DenseRange(1, 6);
BENCHMARK(PlanReshard)->DenseRange(1, 6);
BENCHMARK_CAPTURE(Sweep, matmul, "matmul")
    ->DenseRange(1, 2)
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace shardwise

BENCHMARK_MAIN();
