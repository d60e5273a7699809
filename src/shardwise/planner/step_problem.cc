#include "shardwise/planner/step_problem.h"

#include "absl/algorithm/container.h"
#include "shardwise/base/interrupt.h"
#include "shardwise/base/status.h"
#include "shardwise/graph/schedule.h"
#include "shardwise/planner/traffic.h"
#include "shardwise/reshard/route.h"

namespace shardwise {
namespace {

// A step takes kExposed and the larger of the other two.
enum Term : uint8_t { kExposed, kCompute, kHidden, kNumTimes };

// Of plans that take as long, the best has the least of what hides,
constexpr double kHiddenWeight = 1e-4;
// and then the fewest steps and unusual layouts. Together these nudges are at
// most this part of its time.
constexpr double kAllNudges = 1e-4;

// In ideal steps.
constexpr double kPriceOfABreach = 0.25;

constexpr int kMaxWideAxes = 3;
// Of one shape and dtype. A table has the square of it.
constexpr size_t kMostLayouts = 2048;

// Plain, with the axes of each dim in the mesh's order.
bool IsUsual(const Layout& layout) {
  return layout.IsPlain() && absl::c_all_of(layout.dims, [](AxisList axes) {
           return absl::c_is_sorted(axes.ToVector());
         });
}

Strategy Unsplit(const StrategySpace& space) {
  Strategy strategy;
  strategy.choices.fill(
      absl::c_find_if(space.choices(), std::mem_fn(&Choice::replicates)) -
      space.choices().begin());
  space.SetDefaultOrders(strategy);
  return strategy;
}

}  // namespace

absl::StatusOr<std::unique_ptr<StepProblem>> StepProblem::Create(
    const Graph& graph, const Cluster& cluster, const AutoshardOptions& options,
    const Scheme& scheme) {
  const Mesh& mesh = graph.mesh();
  SW_ASSIGN_OR_RETURN(const Fabric fabric, cluster.FabricOf(mesh));
  if (mesh.wide_axes().size() > kMaxWideAxes) {
    return TooLarge(
        "mesh ", mesh.ToString(), " is past autoshard's limit of ",
        kMaxWideAxes,
        " axes of several devices; merge two, or let it choose the mesh");
  }
  PropagateOptions own = graph.options();
  own.backward = options.optimizer != Optimizer::kNone;
  own.regather = false;
  own.cost.reset();
  Flow flow = graph.flow();
  SW_RETURN_IF_ERROR(Complete(flow, own));
  SW_RETURN_IF_ERROR(WidenSums(flow, [](size_t) { return true; }).status());
  own.regather = scheme.regathers;
  SW_ASSIGN_OR_RETURN(Network network, Schedule(flow, own, options.recompute));
  std::unique_ptr<StepProblem> step(new StepProblem(
      std::move(flow), std::move(network), cluster, options.optimizer, fabric));
  SW_RETURN_IF_ERROR(step->Pose(scheme));
  return step;
}

StepProblem::StepProblem(Flow flow, Network network, Cluster cluster,
                         Optimizer optimizer, const Fabric& fabric)
    : flow_(std::move(flow)),
      network_(std::move(network)),
      cluster_(std::move(cluster)),
      optimizer_(optimizer),
      cost_{std::vector<double>(flow_.mesh.num_axes(), 0),
            std::vector<double>(flow_.mesh.num_axes(), 1), fabric},
      catalog_(flow_, network_) {
  std::vector<double> unsplit;
  unsplit.reserve(flow_.calls.size());
  for (const Flow::Call& call : flow_.calls)
    unsplit.push_back(ComputeSeconds(call, Unsplit(*call.space)));
  for (const FlowNode& node : flow_.nodes) {
    if (node.call != kAbsent)
      ideal_seconds_ += unsplit[node.call] / flow_.mesh.num_devices();
  }
  nudge_ =
      kAllNudges * ideal_seconds_ /
      static_cast<double>(network_.events.size() + network_.variables.size());
}

double StepProblem::ComputeSeconds(const Flow::Call& call,
                                   const Strategy& strategy) const {
  const std::vector<Stage>& stages = call.space->declaration().stages;
  double seconds = 0;
  for (int s = 0; s < std::ssize(stages); ++s) {
    if (call.IsLive(stages[s].output))
      seconds += KernelSeconds(*call.space, strategy, s, cluster_);
  }
  return seconds;
}

// Whether it interleaves some dim in blocks too short for each device to get a
// part. Few such layouts could pay, and they take most of the time to price.
bool StepProblem::Starves(const Network::Variable& variable, int id) const {
  bool starves = false;
  const auto check = [&](const TensorSpec& type, const Layout& layout) {
    for (int d = 0; d < layout.num_dims; ++d) {
      if (layout.IsPlain(d) || layout.WindowOf(d).is_window()) continue;
      FollowCuts(type.shape()[d], layout.dims[d], layout.blocks, flow_.mesh,
                 [&](int axis, int64_t block) {
                   starves |= block > 0 && block < flow_.mesh.size(axis);
                 });
    }
  };
  if (variable.call == kAbsent) {
    check(flow_.types[variable.type], catalog_.layout(id));
    return starves;
  }
  const StrategySpace& space = *flow_.calls[variable.call].space;
  for (int t = 0; t < std::ssize(space.declaration().tensors); ++t) {
    const Layout& layout = catalog_.layout(catalog_.LayoutOf(id, t));
    if (!layout.IsPlain())
      check(space.SpecOf(catalog_.strategy(id), t, layout), layout);
  }
  return starves;
}

absl::Status StepProblem::Pose(const Scheme& scheme) {
  std::vector<bool> is_weight(network_.variables.size());
  for (size_t i = 0; i < flow_.given.size(); ++i)
    is_weight[network_.homes[flow_.inputs[i]].variable] =
        flow_.given[i].role == Role::kWeight;
  const std::vector<int> axes = flow_.mesh.wide_axes().ToVector();
  const bool is_plain =
      absl::c_all_of(network_.fixed_layouts,
                     [](const Layout& layout) { return layout.IsPlain(); });
  std::vector<const Posed::Ids*> choices;
  for (const Network::Variable& variable : network_.variables) {
    const int start = catalog_.Start(variable);
    const bool is_bound = is_weight[choices.size()];
    Posed::Ids& list = lists_[{Catalog::KindOf(variable, start), is_bound}];
    choices.push_back(&list);
    if (!list.empty()) continue;
    SW_RETURN_IF_ERROR(CheckInterrupt());
    list = catalog_.Around(variable, start, axes);
    if (is_plain && list.size() > 1)
      std::erase_if(list, [&](int id) { return Starves(variable, id); });
    if (!is_bound) continue;
    std::erase_if(list, [&](int id) {
      const AxisSet split = catalog_.layout(id).split_axes();
      return !(split & scheme.whole).empty() ||
             (catalog_.layout(id).num_dims > 1 &&
              !((scheme.split & flow_.mesh.wide_axes()) - split).empty());
    });
  }
  if (scheme.gives_way) SW_RETURN_IF_ERROR(GiveWay(choices));
  SW_RETURN_IF_ERROR(PoseSeconds(std::move(choices), kNever));
  peaks_.emplace(flow_, network_, catalog_, *posed_, cost_, optimizer_);
  const auto turn =
      absl::c_find_if(network_.events, [&](const Network::Event& event) {
        return event.node != kAbsent && flow_.nodes[event.node].is_backward;
      });
  SetDepths(turn == network_.events.end()
                ? std::numeric_limits<int>::max()
                : network_.node_variables[turn->node]);
  return peaks_->Add({static_cast<int>(turn - network_.events.begin())});
}

absl::Status StepProblem::PoseSeconds(std::vector<const Posed::Ids*> choices,
                                      double penalty) {
  const auto seconds = [&](const TensorSpec& type, const Layout& from,
                           const Layout& to) {
    return Router(type.shape(), type.dtype(), flow_.mesh, &cost_)
               .Price(from, to) +
           nudge_;
  };
  SW_ASSIGN_OR_RETURN(
      posed_, Posed::Create(flow_, network_, catalog_, std::move(choices),
                            seconds, penalty, kMostLayouts));
  AddSeconds();
  return absl::OkStatus();
}

// Frees the links that a plan breaches if each breach has a price.
absl::Status StepProblem::GiveWay(
    const std::vector<const Posed::Ids*>& choices) {
  SW_RETURN_IF_ERROR(PoseSeconds(choices, kPriceOfABreach * ideal_seconds_));
  Minimiser minimiser(problem(), {Terms(kNumTimes, 1)}, /*effort=*/0);
  SW_RETURN_IF_ERROR(minimiser.Explore());
  if (minimiser.best().empty()) return absl::OkStatus();
  const Posed::Ids ids = posed_->IdsOf(minimiser.best());
  const auto layout = [&](const Network::End& end) {
    const int id = ids[end.variable];
    return catalog_.layout(
        end.tensor == kAbsent ? id : catalog_.LayoutOf(id, end.tensor));
  };
  for (Network::Link& link : network_.links)
    link.may_stir =
        network_.Breaches(flow_, link, layout(link.from), layout(link.to)) > 0;
  return absl::OkStatus();
}

// Variables from `turn` on are the backward pass's, and go with the last
// forward one that they are linked to.
void StepProblem::SetDepths(int turn) {
  Problem& problem = posed_->problem();
  for (const Problem::Link& link : problem.links) {
    const auto [early, late] =
        std::minmax(link.ends[0].variable, link.ends[1].variable);
    int& depth = problem.variables[late].depth;
    if (early < turn) depth = std::max(depth, early);
  }
  for (int v = 1; v < std::ssize(problem.variables); ++v) {
    int& depth = problem.variables[v].depth;
    if (v < turn) depth = v;
    if (depth == 0) depth = problem.variables[v - 1].depth;
  }
}

void StepProblem::AddSeconds() {
  Problem& problem = posed_->problem();
  problem.num_terms = kNumTimes;
  for (int v = 0; v < std::ssize(network_.variables); ++v) {
    const Network::Variable& variable = network_.variables[v];
    if (variable.call == kAbsent) {
      problem.variables[v].charges.push_back(
          {kExposed, kAnyState, posed_->Amounts(v, {-1}, [&](int id) {
             return IsUsual(catalog_.layout(id)) ? 0 : nudge_;
           })});
      continue;
    }
    const Flow::Call& call = flow_.calls[variable.call];
    const auto* compute = posed_->Amounts(v, {-1, kCompute}, [&](int id) {
      return ComputeSeconds(call, catalog_.strategy(id)) + nudge_;
    });
    const auto* within = posed_->Amounts(v, {-1, kExposed}, [&](int id) {
      return absl::c_accumulate(call.InnerPrices(catalog_.strategy(id), &cost_),
                                0.0);
    });
    for (const States states : {kAnyState, Only(kAgain)}) {
      if ((states & variable.states) == 0) continue;
      problem.variables[v].charges.push_back({kCompute, states, compute});
      problem.variables[v].charges.push_back({kExposed, states, within});
    }
  }
  const std::vector<bool> hidden = HiddenTensors(flow_);
  for (const Network::Event& event : network_.events) {
    if (event.link == kAbsent) continue;
    problem.links[event.link].tolls.push_back(
        {hidden[network_.copies[event.writes[0]].tensor] ? kHidden : kExposed,
         {kAnyState, event.if_again ? Only(kAgain) : kAnyState}});
  }
}

Goal StepProblem::Fastest() const {
  return {
      {1, kHiddenWeight, kHiddenWeight}, {kCompute, kHidden}, cluster_.memory};
}

Goal StepProblem::Smallest() const {
  // Time only settles ties: the ideal one is worth a thousandth of a byte.
  return {Terms(kNumTimes, ideal_seconds_ > 0 ? 1e-3 / ideal_seconds_ : 1)};
}

double StepProblem::BoundInSeconds(double bound) const {
  return std::max(bound / (1 + 2 * kHiddenWeight) - kAllNudges * ideal_seconds_,
                  0.0);
}

double StepProblem::ModelFlops() const {
  std::array<double, 2> flops{};
  for (const FlowNode& node : flow_.nodes) {
    if (node.call == kAbsent) continue;
    const Flow::Call& call = flow_.calls[node.call];
    const Declaration& declaration = call.space->declaration();
    for (int s = 0; IsHeavy(declaration) && s < std::ssize(declaration.stages);
         ++s) {
      if (call.IsLive(declaration.stages[s].output))
        flops[node.is_backward ? 1 : 0] +=
            call.space->StageFlops(Unsplit(*call.space), s);
    }
  }
  return flops[0] + std::min(flops[1], 2 * flops[0]);
}

std::shared_ptr<const GraphPlan> StepProblem::PlanOf(
    const Assignment& values) const {
  if (judged_ != nullptr && values == judged_values_) return judged_;
  return std::make_shared<const GraphPlan>(
      PlacedFlow{flow_, network_, posed_->SolutionOf(values), cost_});
}

absl::StatusOr<double> StepProblem::PeakOf(const Assignment& values) {
  judged_.reset();
  const std::shared_ptr<const GraphPlan> source = judged_ = PlanOf(values);
  judged_values_ = values;
  const std::vector<Footprint> footprints =
      Footprints(Plan(source), optimizer_);
  const auto peak = std::ranges::max_element(footprints, {}, &Footprint::total);
  const auto bytes = static_cast<double>(peak->total());
  const std::vector<Step>& steps = source->program().steps;
  if (steps.empty() || bytes <= Fastest().Peak(problem().TermsOf(values)))
    return bytes;
  const std::vector<int>& events = source->notes().events;
  const size_t step = peak - footprints.begin();
  Moment moment{events[step]};
  for (size_t s = step + 1; s-- > 0;) {
    if (events[s] != moment.event) break;
    if (steps[s].kind != StepKind::kKernel) continue;
    moment.part = 2 * steps[s].stage + (s < step ? 1 : 0);
    break;
  }
  SW_RETURN_IF_ERROR(peaks_->Add(moment));
  return bytes;
}

absl::Status StepProblem::AddAllPeaks() {
  for (const Moment moment : peaks_->All())
    SW_RETURN_IF_ERROR(peaks_->Add(moment));
  return absl::OkStatus();
}

}  // namespace shardwise
