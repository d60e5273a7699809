// Plans with the mistakes that sharding rules really make. The verifier must
// reject each of them on every device:
//
//   for (const PlantedFault& fault : PlantedFaults(DType::kFloat32)) {
//     ExpectCaught(fault, backend);
//   }
#ifndef SHARDWISE_TESTS_VERIFY_PLANTED_FAULTS_H_
#define SHARDWISE_TESTS_VERIFY_PLANTED_FAULTS_H_

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "shardwise/infer/infer.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/verify/verify.h"

namespace shardwise {

struct PlantedFault {
  std::string name;
  Plan sound;  // The plan before the fault went in.
  Plan faulty;
  std::string tensor;  // The first that comes out wrong,
  int rank = 0;        // and the first rank on which it does.
};

namespace planted {

// Specs on one mesh and of one dtype.
struct SpecMaker {
  Mesh mesh;
  DType dtype;

  TensorSpec operator()(Shape shape, absl::string_view placements) const {
    return *TensorSpec::FromPlacements(std::move(shape), mesh, placements,
                                       dtype);
  }
};

inline SpecMaker On(std::vector<int64_t> mesh, DType dtype) {
  return {*Mesh::Create(std::move(mesh)), dtype};
}

// `edit` takes a ProgramBuilder that holds a copy of the sound program.
template <typename Edit>
PlantedFault Plant(std::string name, const Plan& sound, std::string tensor,
                   Edit edit) {
  ProgramBuilder builder(sound.mesh(), nullptr);
  builder.program() = sound.source().program();
  edit(builder);
  return {std::move(name), sound,
          MakePlan(sound.source().summary(), builder.program()),
          std::move(tensor)};
}

// Drops the step of this kind. Its readers get what it would have read.
inline void Bypass(Program& program, StepKind kind) {
  const auto dropped =
      std::find_if(program.steps.begin(), program.steps.end(),
                   [&](const Step& step) { return step.kind == kind; });
  for (Step& step : program.steps) {
    std::replace(step.reads.begin(), step.reads.end(), dropped->writes,
                 int{dropped->reads[0]});
  }
  program.steps.erase(dropped);
}

// Says that the result of a step, counted from the last, lies otherwise than it
// does.
inline void Relabel(Program& program, const TensorSpec& spec, int back = 0) {
  Step& step = program.steps.rbegin()[back];
  program.slots[step.writes].spec = step.source = step.target = spec;
}

inline PlantedFault BiasOnEveryRank(DType dtype, int64_t k = 8, int64_t n = 6) {
  const SpecMaker spec = On({2}, dtype);
  const Plan plan = *InferForward(
      "fused_gemm_epilogue",
      {spec({4, k}, "S(1)"), spec({k, n}, "S(0)"), spec({n}, "R")});
  return Plant("BiasOnEveryRank", plan, "out", [](ProgramBuilder& builder) {
    Bypass(builder.program(), StepKind::kMakePartial);
  });
}

inline PlantedFault ActivationBeforeTheReduction(DType dtype) {
  const SpecMaker spec = On({2}, dtype);
  const Plan plan = *InferForward(
      "fused_gemm_epilogue", {spec({4, 8}, "S(1)"), spec({8, 6}, "S(0)")},
      {{"activation", "gelu"}, {"reserve", false}}, {.strategy = "k>R"});
  return Plant("ActivationBeforeTheReduction", plan, "out",
               [&](ProgramBuilder& builder) {
                 Bypass(builder.program(), StepKind::kAllReduce);
                 Relabel(builder.program(), spec({4, 6}, "P"));
                 const int out = builder.Reshard(builder.program().outputs[0],
                                                 Layout::Replicated(2), "");
                 builder.program().outputs[0] = out;
               });
}

inline PlantedFault PartialTimesPartial(DType dtype) {
  const SpecMaker spec = On({2}, dtype);
  const Plan plan =
      *InferForward("matmul", {spec({4, 8}, "P"), spec({8, 6}, "P")}, {},
                    {.strategy = "P(x)"});
  return Plant("PartialTimesPartial", plan, "out", [](ProgramBuilder& builder) {
    Bypass(builder.program(), StepKind::kAllReduce);
  });
}

inline PlantedFault NormOverTheLocalWidth(DType dtype) {
  const SpecMaker spec = On({2}, dtype);
  const Plan plan =
      *InferForward("rms_norm", {spec({4, 16}, "S(1)"), spec({16}, "S(0)")});
  return Plant(
      "NormOverTheLocalWidth", plan, "inv_var", [](ProgramBuilder& builder) {
        Site& site = builder.program().sites[0];
        OpCall call = site.space->call();
        for (Stage& stage : call.declaration.stages) {
          if (stage.kernel == "inv_rms") stage.constants[0] /= 2;
        }
        site.space =
            std::make_shared<StrategySpace>(*StrategySpace::Create(call));
      });
}

inline PlantedFault WeightGradientMarkedReplicated(DType dtype) {
  const SpecMaker spec = On({2}, dtype);
  const Plan plan = *InferForward(
      "matmul_grad",
      {spec({4, 8}, "S(0)"), spec({8, 6}, "R"), spec({4, 6}, "S(0)")});
  return Plant("WeightGradientMarkedReplicated", plan, "y_grad",
               [&](ProgramBuilder& builder) {
                 Relabel(builder.program(), spec({8, 6}, "R"));
               });
}

inline PlantedFault AxesInSwappedOrder(DType dtype) {
  const SpecMaker spec = On({2, 2}, dtype);
  const Plan plan =
      *InferForward("matmul", {spec({8, 4}, "S(0),S(0)"), spec({4, 6}, "R,R")});
  PlantedFault fault =
      Plant("AxesInSwappedOrder", plan, "out", [&](ProgramBuilder& builder) {
        Relabel(builder.program(), spec({8, 6}, "S(0,order=1),S(0,order=0)"));
      });
  fault.rank = 1;
  return fault;
}

// Both ranks should hold the whole result, but rank 1 has lost its bias.
inline PlantedFault OneWrongReplica(DType dtype) {
  const SpecMaker spec = On({2}, dtype);
  const Plan plan =
      *InferForward("fused_gemm_epilogue",
                    {spec({4, 8}, "R"), spec({8, 6}, "R"), spec({6}, "R")});
  PlantedFault fault =
      Plant("OneWrongReplica", plan, "out", [&](ProgramBuilder& builder) {
        Program& program = builder.program();
        const int bias =
            builder.Reshard(program.inputs[2], spec({6}, "P").layout(), "");
        program.steps[0].reads[2] = bias;
        std::swap(program.steps[0], program.steps[1]);
      });
  fault.rank = 1;
  return fault;
}

inline Plan ExpertsGrad(DType dtype, const char* strategy) {
  const SpecMaker spec = On({2}, dtype);
  return *InferForward("experts_grad",
                       {spec({6, 4}, "R"), On({2}, DType::kInt64)({6, 2}, "R"),
                        spec({6, 2}, "R"), spec({3, 6, 4}, "R"),
                        spec({3, 4, 3}, "R"), spec({6, 4}, "R")},
                       {}, {.strategy = strategy});
}

// As when they are averaged over the group, like those of other weights.
inline PlantedFault ExpertGradientsScaledByTheGroup(DType dtype) {
  return Plant("ExpertGradientsScaledByTheGroup", ExpertsGrad(dtype, "t"),
               "down_grad", [&](ProgramBuilder& builder) {
                 Relabel(builder.program(),
                         On({2}, dtype)({3, 4, 3}, "P(avg)"));
               });
}

inline PlantedFault RouterGradientLeftUnreduced(DType dtype) {
  return Plant("RouterGradientLeftUnreduced", ExpertsGrad(dtype, "e"),
               "weights_grad", [&](ProgramBuilder& builder) {
                 Relabel(builder.program(), On({2}, dtype)({6, 2}, "R"), 2);
               });
}

}  // namespace planted

inline std::vector<PlantedFault> PlantedFaults(DType dtype) {
  return {planted::BiasOnEveryRank(dtype),
          planted::ActivationBeforeTheReduction(dtype),
          planted::PartialTimesPartial(dtype),
          planted::NormOverTheLocalWidth(dtype),
          planted::WeightGradientMarkedReplicated(dtype),
          planted::AxesInSwappedOrder(dtype),
          planted::OneWrongReplica(dtype),
          planted::ExpertGradientsScaledByTheGroup(dtype),
          planted::RouterGradientLeftUnreduced(dtype)};
}

// The sound plan passes on `backend`, and the faulty one fails with a report
// that names the step, the rank, its card, the index, both values and a
// request.
inline void ExpectCaught(const PlantedFault& fault, const Backend& backend,
                         uint64_t seed = 0) {
  using testing::HasSubstr;
  SCOPED_TRACE(absl::StrCat(fault.name, ", seed ", seed));
  const VerifyOptions options{.backend = backend, .seed = seed};
  const absl::StatusOr<Report> sound = Verify(fault.sound, options);
  ASSERT_TRUE(sound.ok()) << sound.status();
  EXPECT_TRUE(sound->ok()) << sound->ToString();

  const absl::StatusOr<Report> report = Verify(fault.faulty, options);
  ASSERT_TRUE(report.ok()) << report.status();
  EXPECT_FALSE(report->ok());
  ASSERT_EQ(report->failures.size(), 1);
  const Failure& failure = report->failures[0];
  EXPECT_THAT(failure.step, HasSubstr("makes " + fault.tensor));
  EXPECT_EQ(failure.tensor, fault.tensor);
  EXPECT_EQ(failure.rank, fault.rank);
  EXPECT_EQ(failure.card, backend.device->Card(fault.rank));
  EXPECT_GT(std::abs(failure.actual - failure.expected), failure.tolerance);
  EXPECT_THAT(failure.request, HasSubstr(fault.sound.op()));
  for (const std::string& part :
       {failure.step, absl::StrCat("rank ", fault.rank), failure.card,
        fault.tensor + ShapeText(failure.index),
        absl::StrFormat("%.17g", failure.actual),
        absl::StrFormat("%.17g", failure.expected), failure.request}) {
    EXPECT_THAT(report->ToString(), HasSubstr(part));
  }
}

}  // namespace shardwise

#endif  // SHARDWISE_TESTS_VERIFY_PLANTED_FAULTS_H_
