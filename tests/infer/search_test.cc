// Holds the branch-and-bound search against a scan of every strategy.
#include "shardwise/infer/search.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "shardwise/infer/dispatch.h"
#include "shardwise/infer/infer.h"
#include "shardwise/io/request_json.h"
#include "shardwise/reshard/route.h"
#include "shardwise/verify/random.h"
#include "shardwise/verify/reference.h"

namespace shardwise {
namespace {

// One call of an op, with its operands in random layouts.
struct Problem {
  StrategySpace space;
  Specs inputs;
  Specs outputs;
  std::optional<CostModel> cost;

  const Declaration& declaration() const { return space.declaration(); }
  const CostModel* cost_model() const { return cost ? &*cost : nullptr; }

  double Price(int tensor, const Layout& from, const Layout& to) const {
    const TensorDecl& declared = declaration().tensors[tensor];
    const Shape shape = declared.shape();
    return Router(shape, declared.dtype, space.mesh(), cost_model())
        .Price(from, to);
  }

  // Those of the layouts that the search is given.
  Offers OffersFor(bool forward) const {
    Offers offers;
    const auto add = [&](const Specs& specs, const TensorIds& ids) {
      for (size_t i = 0; i < specs.size(); ++i) {
        if (const auto& spec = specs[i])
          space.AddOffers(ids[i], spec->layout(), offers);
      }
    };
    if (forward) add(inputs, declaration().inputs);
    add(outputs, declaration().outputs);
    return offers;
  }

  std::string ToString() const {
    return RequestJson({.op = space.call().op->name,
                        .inputs = inputs,
                        .attrs = space.call().attrs,
                        .outputs = outputs,
                        .cost = cost},
                       0);
  }
};

template <typename T>
T OneOf(Random& random, const std::vector<T>& values) {
  return values[random.Below(std::ssize(values))];
}

Problem Draw(const std::string& op, int num_axes, bool pin, Random& random) {
  std::vector<int64_t> shape;
  CostModel cost;
  for (int axis = 0; axis < num_axes; ++axis) {
    shape.push_back(OneOf<int64_t>(random, {1, 2, 2, 2, 3, 4}));
    cost.latency.push_back(OneOf<double>(random, {0, 1e-7, 1e-5}));
    cost.bandwidth.push_back(OneOf<double>(random, {1e8, 1e9, 1e9, 3e10}));
  }
  const Mesh mesh = *Mesh::Create(shape);
  const int64_t unit = random.Chance(0.5) ? mesh.num_devices() : 1;
  Sizes sizes;
  for (int64_t& size : sizes) {
    size = unit * OneOf<int64_t>(random, {1, 2, 3, 4, 4, 7, 12, 50});
  }
  const DType dtype =
      OneOf<DType>(random, {DType::kFloat32, DType::kBFloat16, DType::kInt32});
  const auto examples = (*FindReference(op))->examples(sizes, dtype);
  if (examples.empty()) return Draw(op, num_axes, pin, random);
  const Example example = OneOf(random, examples);

  std::vector<Reduce> carried;
  const bool interleaves = num_axes < 3 && random.Chance(0.3);
  const auto shuffled = [&](const TensorSpec& spec) {
    TensorSpec result = RandomLayout(spec, random);
    if (interleaves) result = RandomBlocks(result, random);
    carried.push_back(result.layout().reduce);
    return result;
  };
  Specs inputs;
  for (const auto& input : example.inputs) {
    inputs.emplace_back();
    if (!input) continue;
    inputs.back() = shuffled(*TensorSpec::Replicated(
        input->shape, mesh, input->dtype.value_or(dtype)));
  }
  const absl::StatusOr<OpCall> declared =
      Declare(op, inputs, example.attrs, mesh);
  // An example need not suit every size and dtype.
  if (!declared.ok()) return Draw(op, num_axes, pin, random);
  const OpCall& call = *declared;
  Specs outputs;
  for (int id : call.declaration.outputs) {
    const bool first = outputs.empty();
    outputs.emplace_back();
    if (!pin || id == kAbsent || (!first && random.Chance(0.5))) continue;
    const size_t num_dims = call.declaration.tensors[id].dims.size();
    outputs.back() = shuffled(call.SpecOf(id, Layout::Replicated(num_dims)));
  }
  return {*StrategySpace::Create(call, carried), inputs, outputs,
          random.Chance(0.4) ? std::optional(cost) : std::nullopt};
}

bool Uses(const Specs& specs, int axis) {
  return std::any_of(specs.begin(), specs.end(), [&](const auto& spec) {
    return spec && spec->layout().used_axes().contains(axis);
  });
}

// Whether an input arrives partial on `axis`, or split along `factors`.
bool CallsForPartial(const Problem& problem, int axis, FactorSet factors) {
  const Declaration& declaration = problem.declaration();
  for (size_t i = 0; i < problem.inputs.size(); ++i) {
    const std::optional<TensorSpec>& input = problem.inputs[i];
    if (!input) continue;
    const Dims& dims = declaration.tensors[declaration.inputs[i]].dims;
    if (input->layout().partial.contains(axis)) return true;
    const int d = input->layout().DimOf(axis);
    if (d < 0) continue;
    for (int factor : dims[d].factors()) {
      if (HasFactor(factors, factor)) return true;
    }
  }
  return false;
}

bool ObeysRestrictions(const Problem& problem, int axis, const Choice& choice) {
  if (!Uses(problem.inputs, axis) && !Uses(problem.outputs, axis)) {
    return choice.replicates();
  }
  const Declaration& declaration = problem.declaration();
  for (size_t i = 0; i < problem.inputs.size(); ++i) {
    const std::optional<TensorSpec>& input = problem.inputs[i];
    const bool is_padded =
        input && input->layout().DimOf(axis) >= 0 &&
        choice.tensors[declaration.inputs[i]].used.is_partial();
    if (is_padded && choice.carries_order() &&
        MayMeetInfinity(declaration, choice, {})) {
      return false;
    }
  }
  for (size_t i = 0; i < declaration.outputs.size(); ++i) {
    const int id = declaration.outputs[i];
    if (id == kAbsent || problem.outputs[i]) continue;
    const Stage& stage = declaration.stages[declaration.tensors[id].producer];
    if (!choice.tensors[id].used.is_partial()) continue;
    if (!CallsForPartial(problem, axis, stage.reduced)) return false;
    const bool merges =
        std::ranges::any_of(declaration.stages, [&](const Stage& other) {
          return other.optional &&
                 declaration.tensors[other.output].per_part == choice.factor;
        });
    if (merges && !CallsForPartial(problem, axis, 0) &&
        CallsForPartial(problem, axis, declaration.tensors[id].factors))
      return false;
  }
  return true;
}

// Every strategy whose choices pass `allowed(axis, choice)`.
template <typename Allowed>
std::vector<Strategy> StrategiesWhere(const StrategySpace& space,
                                      const Offers& offers, Allowed allowed) {
  std::vector<std::vector<bool>> table(space.mesh().num_axes());
  for (int axis = 0; axis < std::ssize(table); ++axis) {
    for (const Choice& choice : space.choices()) {
      table[axis].push_back(allowed(axis, choice));
    }
  }
  std::vector<Strategy> strategies = *space.List({}, offers);
  std::erase_if(strategies, [&](const Strategy& strategy) {
    for (size_t axis = 0; axis < table.size(); ++axis) {
      if (!table[axis][strategy.choices[axis]]) return true;
    }
    return false;
  });
  return strategies;
}

double ForwardPrice(const Problem& problem, const Strategy& strategy) {
  const auto& [space, inputs, outputs, cost] = problem;
  const Dispatch dispatch(space, strategy);
  double price = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int id = problem.declaration().inputs[i];
    if (const auto& spec = inputs[i]) {
      price += problem.Price(id, spec->layout(), space.Used(strategy, id)) +
               (dispatch.Moves(id) ? dispatch.Price(id, problem.cost_model())
                                   : problem.Price(id, space.Used(strategy, id),
                                                   space.Read(strategy, id)));
    }
  }
  for (const Stage& stage : problem.declaration().stages) {
    if (dispatch.Moves(stage.output)) {
      price += dispatch.Price(stage.output, problem.cost_model());
      continue;
    }
    const Shape shape = space.ShapeOf(strategy, stage.output);
    price += Router(shape, problem.declaration().tensors[stage.output].dtype,
                    space.mesh(), problem.cost_model())
                 .Price(space.Made(strategy, stage.output),
                        space.Used(strategy, stage.output));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const int id = problem.declaration().outputs[i];
    if (const auto& spec = outputs[i]) {
      price += problem.Price(id, space.Used(strategy, id), spec->layout());
    }
  }
  return price;
}

// Which of `specs` the strategy lays otherwise.
std::vector<bool> Moved(const Problem& problem, const Strategy& strategy,
                        const Specs& specs, const TensorIds& ids) {
  std::vector<bool> moved;
  for (size_t i = 0; i < specs.size(); ++i) {
    const std::optional<TensorSpec>& spec = specs[i];
    moved.push_back(spec &&
                    spec->layout() != problem.space.Used(strategy, ids[i]));
  }
  return moved;
}

// The tie rules in their order: the lesser wins.
auto TieBreak(const Problem& problem, const Strategy& strategy) {
  const Declaration& declaration = problem.declaration();
  double work = 0;
  for (int s = 0; s < std::ssize(declaration.stages); ++s) {
    work += problem.space.StageWork(strategy, s);
  }
  Strategy plain = strategy;
  problem.space.SetDefaultOrders(plain);
  return std::tuple(
      work, Moved(problem, strategy, problem.inputs, declaration.inputs),
      Moved(problem, strategy, problem.outputs, declaration.outputs),
      problem.space.Interleaves(strategy), strategy.choices,
      plain.orders != strategy.orders);
}

// Fails if a rival is cheaper than `chosen`, or as cheap and wins the tie.
template <typename Price, typename Tie>
void ExpectBest(const Problem& problem, const Strategy& chosen,
                const std::vector<Strategy>& rivals, Price price, Tie tie) {
  const double least = price(chosen);
  bool listed = false;
  for (const Strategy& rival : rivals) {
    const double other = price(rival);
    if (other > least * (1 + 1e-14)) continue;
    listed |= rival.choices == chosen.choices && rival.orders == chosen.orders;
    ASSERT_TRUE(other >= least * (1 - 1e-12) && !(tie(rival) < tie(chosen)))
        << problem.space.Id(rival) << " at " << other << " beats "
        << problem.space.Id(chosen) << " at " << least << " for "
        << problem.ToString();
  }
  EXPECT_TRUE(listed) << problem.ToString();
}

class SearchTest : public testing::TestWithParam<std::string> {
 protected:
  // Draws problems on 1 to 4 axes. Those on many take long to scan, so only the
  // products and the norm get the full number.
  template <typename Check>
  void ForEachProblem(double pinned, Check check) {
    const std::string& op = GetParam();
    const bool full = op.starts_with("matmul") || op.starts_with("rms_norm") ||
                      op.starts_with("fused_gemm_epilogue");
    int num_axes = 0;
    for (int rounds :
         full ? std::vector{30, 100, 30, 5} : std::vector{10, 20, 1}) {
      for (++num_axes; rounds > 0; --rounds) {
        check(Draw(op, num_axes, random_.Chance(pinned), random_));
      }
    }
  }

  Random random_{static_cast<uint64_t>(GTEST_FLAG_GET(random_seed))};
};

TEST_P(SearchTest, ForwardFindsTheLowestPriceAndBreaksTiesAsDocumented) {
  ForEachProblem(0.5, [](const Problem& problem) {
    const auto allowed = [&](int axis, const Choice& choice) {
      return ObeysRestrictions(problem, axis, choice);
    };
    ExpectBest(
        problem,
        *SearchForward(problem.space, problem.inputs, problem.outputs,
                       problem.cost_model()),
        StrategiesWhere(problem.space, problem.OffersFor(/*forward=*/true),
                        allowed),
        [&](const Strategy& s) { return ForwardPrice(problem, s); },
        [&](const Strategy& s) { return TieBreak(problem, s); });
  });
}

TEST_P(SearchTest, InputsThatFitGetTheAnswerOfTheSearch) {
  for (int round = 0; round < 60; ++round) {
    Problem problem = Draw(GetParam(), 1 + round % 3, false, random_);
    const StrategySpace& space = problem.space;
    Strategy lain = space.Unsplit();
    for (int axis = 0; axis < space.mesh().num_axes(); ++axis) {
      lain.choices[axis] = random_.Below(
          std::min(std::ssize(space.choices()),
                   std::ssize(problem.declaration().factors) + 1));
    }
    space.SetDefaultOrders(lain);
    if (!space.IsValid(lain)) continue;
    for (size_t i = 0; i < problem.inputs.size(); ++i) {
      std::optional<TensorSpec>& input = problem.inputs[i];
      if (!input) continue;
      const Layout used = space.Used(lain, problem.declaration().inputs[i]);
      input = input->WithLayout(
          used.Only(random_.Chance(0.8) ? used.split_axes() : AxisSet()));
    }
    // A list of outputs takes it through the search, though none is pinned.
    EXPECT_EQ(
        space.Id(*SearchForward(space, problem.inputs, {}, nullptr)),
        space.Id(*SearchForward(space, problem.inputs, Specs(1), nullptr)))
        << problem.ToString();
  }
}

TEST_P(SearchTest, BackwardFindsTheOutputsThatAreCheapestToReach) {
  ForEachProblem(1, [](const Problem& problem) {
    const TensorIds& ids = problem.declaration().outputs;
    AxisSet partial;
    for (const auto& spec : problem.outputs) {
      if (spec) partial |= spec->layout().partial;
    }
    const auto allowed = [&](int axis, const Choice& choice) {
      return choice.carried
                 ? partial.contains(axis)
                 : choice.replicates() || Uses(problem.outputs, axis);
    };
    const auto price = [&](const Strategy& strategy) {
      double total = 0;
      for (size_t i = 0; i < ids.size(); ++i) {
        if (const auto& spec = problem.outputs[i]) {
          total += problem.Price(ids[i], spec->layout(),
                                 problem.space.Used(strategy, ids[i]));
        }
      }
      return total;
    };
    ExpectBest(
        problem,
        *SearchBackward(problem.space, problem.outputs, problem.cost_model()),
        StrategiesWhere(problem.space, problem.OffersFor(/*forward=*/false),
                        allowed),
        price, [&](const Strategy& s) {
          return Moved(problem, s, problem.outputs, ids);
        });
  });
}

std::vector<std::string> OwnNames() {
  std::vector<std::string> names = Ops();
  std::erase_if(names, [](const std::string& name) {
    return (*FindOp(name))->name != name;
  });
  return names;
}

INSTANTIATE_TEST_SUITE_P(Ops, SearchTest, testing::ValuesIn(OwnNames()),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace shardwise
