#include "shardwise/planner/step_problem.h"

#include "absl/algorithm/container.h"
#include "shardwise/base/interrupt.h"
#include "shardwise/base/status.h"
#include "shardwise/graph/schedule.h"
#include "shardwise/graph/stages.h"
#include "shardwise/planner/footprints.h"
#include "shardwise/reshard/route.h"

namespace shardwise {
namespace {

// A step takes kExposed and the largest of the others. The last is only for
// micro-batches: the traffic that is to hide behind those of the HidingWindow,
// and the compute of the others.
enum Term : uint8_t { kExposed, kCompute, kHidden, kTail };

// Of plans that take as long, the best has the least of what hides,
constexpr double kHiddenWeight = 1e-4;
// and then the fewest steps and unusual layouts. A nudge is this part of
// what a node of the graph takes.
constexpr double kNudge = 4e-6;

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

}  // namespace

absl::StatusOr<std::unique_ptr<StepProblem>> StepProblem::Create(
    const Draft& draft, int stage, const Cluster& cluster,
    const AutoshardOptions& options, const Scheme& scheme) {
  const Mesh& mesh = draft.whole.pipeline.stages[stage];
  if (mesh.wide_axes().size() > kMaxWideAxes) {
    return TooLarge(
        "mesh ", mesh.ToString(), " is past autoshard's limit of ",
        kMaxWideAxes,
        " axes of several devices; merge two, or let it choose the mesh");
  }
  PropagateOptions own = OptionsOfStage(draft.whole, stage, draft.options);
  own.regather = scheme.regathers;
  Flow flow = FlowOfStage(draft.whole, stage, mesh);
  SW_ASSIGN_OR_RETURN(Network network,
                      Schedule(flow, own, !options.recompute.modules.empty()));
  std::unique_ptr<StepProblem> step(new StepProblem(
      draft, std::move(flow), std::move(network), cluster, options.optimizer));
  SW_RETURN_IF_ERROR(step->Pose(scheme));
  return step;
}

StepProblem::StepProblem(const Draft& draft, Flow flow, Network network,
                         Cluster cluster, Optimizer optimizer)
    : draft_(draft),
      flow_(std::move(flow)),
      network_(std::move(network)),
      cluster_(std::move(cluster)),
      optimizer_(optimizer),
      cost_{std::vector<double>(flow_.mesh.num_axes(), 0),
            std::vector<double>(flow_.mesh.num_axes(), 1),
            draft.fabrics[flow_.stage]},
      catalog_(flow_, network_),
      ideal_seconds_(draft.ideals[flow_.stage]),
      count_(flow_.pipeline.microbatches),
      num_times_(count_ > 1 ? kTail + 1 : kTail),
      nudge_(kNudge * draft.node_seconds) {}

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
                            *draft_.tables[flow_.stage], seconds, penalty,
                            kMostLayouts));
  AddSeconds();
  return absl::OkStatus();
}

// Frees the links that a plan breaches if each breach has a price.
absl::Status StepProblem::GiveWay(
    const std::vector<const Posed::Ids*>& choices) {
  SW_RETURN_IF_ERROR(PoseSeconds(choices, kPriceOfABreach * ideal_seconds_));
  Minimiser minimiser(problem(), {Terms(num_times_, 1)}, /*effort=*/0);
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

StepProblem::Shares StepProblem::OfCompute() const {
  if (count_ == 1) return {{kCompute, 1}};
  return {{kCompute, count_}, {kTail, count_ - HidingWindow(flow_.pipeline)}};
}

StepProblem::Shares StepProblem::OfTraffic(int tensor, bool is_once) const {
  const double times = is_once ? 1 : count_;
  if (!draft_.hidden[flow_.tensors[tensor].origin]) return {{kExposed, times}};
  if (count_ == 1) return {{kHidden, 1}};
  return {{kHidden, times},
          {kTail, is_once ? 1 : HidingWindow(flow_.pipeline)}};
}

void StepProblem::Charge(int variable, States states, const Shares& shares,
                         const std::vector<double>* seconds) {
  for (const auto& [term, scale] : shares) {
    posed_->problem().variables[variable].charges.push_back(
        {term, states, seconds, scale});
  }
}

void StepProblem::AddSecondsOfOp(int v) {
  const Network::Variable& variable = network_.variables[v];
  const Flow::Call& call = flow_.calls[variable.call];
  const int count = flow_.pipeline.microbatches;
  const auto* compute = posed_->Amounts(v, {-1, kCompute}, [&](int id) {
    return ComputeSeconds(call, catalog_.strategy(id), cluster_, count) +
           nudge_;
  });
  const auto* within = posed_->Amounts(v, {-1, kExposed}, [&](int id) {
    return absl::c_accumulate(
        call.InnerPrices(catalog_.strategy(id), &cost_, count), 0.0);
  });
  for (const States states : {kAnyState, Only(kAgain)}) {
    if ((states & variable.states) == 0) continue;
    Charge(v, states, OfCompute(), compute);
    Charge(v, states, {{kExposed, count_}}, within);
  }
}

// For an event that leads to where the micro-batches add up their terms.
void StepProblem::AddSecondsOfSum(const Network::Event& event) {
  const Network::End from = network_.copies[event.reads[0]].end;
  const Network::Copy& sum = network_.copies[event.writes[0]];
  const TensorSpec& type = flow_.TypeOf(sum.tensor);
  const double rate = AccumulationSeconds(type.dtype(), cluster_);
  Charge(sum.end.variable, kAnyState, OfCompute(),
         posed_->Amounts(sum.end.variable, {-2}, [&](int id) {
           return rate *
                  static_cast<double>(
                      type.WithLayout(catalog_.layout(id)).LargestShardBytes());
         }));
  if (from.tensor == kAbsent) return;
  const Declaration& maker =
      flow_.calls[network_.variables[from.variable].call].space->declaration();
  if (!IsProduct(maker, maker.tensors[from.tensor].producer)) return;
  for (const auto& [term, scale] : OfCompute()) {
    posed_->problem().links[event.link].tolls.push_back(
        {.term = term, .is_rebate = true, .scale = scale * rate});
  }
}

void StepProblem::AddSecondsOfArrivals() {
  for (int copy = 0; copy < std::ssize(network_.copies); ++copy) {
    const Network::Copy& own = network_.copies[copy];
    const int v = own.end.variable;
    const auto spec = [&](int id) {
      return flow_.TypeOf(own.tensor).WithLayout(catalog_.layout(id));
    };
    const auto& arrival = flow_.tensors[own.tensor].arrival;
    if (!arrival || copy != network_.rests[own.tensor]) continue;
    const auto seconds = [&](int id) {
      return cluster_.TransferSeconds(
          draft_.fabrics[arrival->from], draft_.fabrics[flow_.stage],
          static_cast<double>(spec(id).LargestShardBytes()));
    };
    Charge(v, kAnyState, OfTraffic(own.tensor, arrival->is_once),
           posed_->Amounts(v, {-3, arrival->from}, seconds));
  }
}

void StepProblem::AddSeconds() {
  Problem& problem = posed_->problem();
  problem.num_terms = num_times_;
  for (int v = 0; v < std::ssize(network_.variables); ++v) {
    if (network_.variables[v].call != kAbsent) {
      AddSecondsOfOp(v);
      continue;
    }
    Charge(v, kAnyState, {{kExposed, count_}},
           posed_->Amounts(v, {-1}, [&](int id) {
             return IsUsual(catalog_.layout(id)) ? 0 : nudge_;
           }));
  }
  AddSecondsOfArrivals();
  for (const Network::Event& event : network_.events) {
    if (event.link == kAbsent) continue;
    if (network_.copies[event.writes[0]].is_sum) AddSecondsOfSum(event);
    for (const auto& [term, scale] :
         OfTraffic(network_.copies[event.writes[0]].tensor,
                   network_.links[event.link].is_once)) {
      problem.links[event.link].tolls.push_back(
          {.term = term,
           .states = {kAnyState, event.if_again ? Only(kAgain) : kAnyState},
           .scale = scale});
    }
  }
}

Goal StepProblem::Fastest() const {
  Goal goal{.cap = cluster_.memory};
  for (int term = kCompute; term < num_times_; ++term) {
    goal.weights.push_back(kHiddenWeight);
    goal.competing.push_back(term);
  }
  return goal;
}

Goal StepProblem::Smallest() const {
  // Time only settles ties: the ideal one is worth a thousandth of a byte.
  return {Terms(num_times_, ideal_seconds_ > 0 ? 1e-3 / ideal_seconds_ : 1)};
}

double StepProblem::BoundInSeconds(double bound) const {
  const auto nudges =
      static_cast<double>(network_.events.size() + network_.variables.size());
  return std::max(
      bound / (1 + (num_times_ - 1) * kHiddenWeight) - nudges * count_ * nudge_,
      0.0);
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
  const Footprints footprints(Plan(source), optimizer_);
  const auto bytes = static_cast<double>(footprints.peaks[flow_.stage].total());
  const std::vector<Step>& steps = source->program().steps;
  if (steps.empty() || bytes <= Fastest().Peak(problem().TermsOf(values)))
    return bytes;
  const std::vector<int>& events = source->notes().events;
  const size_t step =
      std::ranges::max_element(footprints.by_step, {}, &Footprint::total) -
      footprints.by_step.begin();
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
