#include "shardwise/planner/peaks.h"

#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/dispatch.h"
#include "shardwise/planner/footprints.h"
#include "shardwise/reshard/route.h"

namespace shardwise {
namespace {

// The first numbers of keys for Posed::Amounts. Those of time are negative.
constexpr int kShardKey = 0;
constexpr int kWithinKey = 1;

double ShardBytes(const TensorSpec& type, const Layout& layout) {
  return static_cast<double>(type.WithLayout(layout).LargestShardBytes());
}

// The most that a reshard holds beyond its source.
double OnTheWay(const TensorSpec& type, const Layout& from, const Layout& to,
                bool frees_source, const CostModel& cost) {
  const double freed = frees_source ? ShardBytes(type, from) : 0;
  double before = freed;
  double most = 0;
  for (const Move& move :
       Router(type.shape(), type.dtype(), type.mesh(), &cost).Moves(from, to)) {
    const double made = ShardBytes(type, move.to);
    most = std::max(most, std::exchange(before, made) + made - freed);
  }
  return most;
}

// The last stage that reads the tensor `id` whatever the strategy, or -1.
int LastReader(const Flow::Call& call, int id) {
  const std::vector<Stage>& stages = call.space->declaration().stages;
  for (int s = static_cast<int>(stages.size()); s-- > 0;) {
    if (call.IsLive(stages[s].output) && !stages[s].optional &&
        absl::c_linear_search(stages[s].inputs, id))
      return s;
  }
  return -1;
}

}  // namespace

Peaks::Peaks(const Flow& flow, const Network& network, const Catalog& catalog,
             Posed& posed, const CostModel& cost, Optimizer optimizer)
    : flow_(flow),
      network_(network),
      catalog_(catalog),
      posed_(posed),
      cost_(cost),
      lives_(network.copies.size()) {
  for (int copy = 0; copy < std::ssize(lives_); ++copy)
    lives_[copy].family = copy;
  for (int e = 0; e < std::ssize(network.events); ++e)
    network.events[e].node == kAbsent ? Note(e) : NoteOp(e);
  NoteEnds(optimizer);
}

void Peaks::NoteEnds(Optimizer optimizer) {
  const Moment end{static_cast<int>(network_.events.size())};
  const auto hold = [&](int id) {
    lives_[network_.rests[id]].always =
        SizeOf(flow_.TypeOf(id).dtype()) *
        (flow_.tensors[id].across.varies() ? flow_.pipeline.microbatches : 1);
  };
  for (const int id : flow_.inputs) {
    const auto& arrival = flow_.tensors[id].arrival;
    std::vector<Touch>& touches = lives_[network_.rests[id]].touches;
    if (!arrival) {
      hold(id);
    } else if (arrival->is_once) {
      if (!touches.empty()) hold(id);
    } else if (!touches.empty()) {
      touches.insert(touches.begin(), {{touches[0].moment.event, -1}, true});
    }
  }
  for (const int id : flow_.outputs) {
    lives_[network_.rests[id]].touches.push_back({end});
    const FlowTensor& tensor = flow_.tensors[id];
    if (tensor.across.varies() && !tensor.is_only_sent) hold(id);
    if (tensor.like == kAbsent || !network_.is_weight[tensor.like]) continue;
    hold(id);
    lives_[network_.rests[tensor.like]].always +=
        StateBytes(optimizer, flow_.TypeOf(id).dtype());
  }
  for (size_t copy = 0; copy < lives_.size(); ++copy) {
    Life& life = lives_[copy];
    if (flow_.tensors[network_.copies[copy].tensor].is_settled) {
      life.touches.clear();
      life.always = 0;
    } else if (life.link != kAbsent && network_.links[life.link].is_once) {
      life.touches = {{{-1}, true}, {end}};
      life.serves_all = true;
    }
  }
}

void Peaks::Note(int index) {
  const Network::Event& event = network_.events[index];
  const int from = event.reads[0];
  const int to = event.writes[0];
  lives_[from].touches.push_back(
      {{index}, false, false, !event.if_again || StatesOf(to) == Only(kAgain)});
  lives_[to].touches.push_back({{index}, true, event.if_again});
  lives_[to].link = event.link;
  lives_[to].parent = from;
  lives_[to].family = lives_[from].family;
  links_[{from, to}] = event.link;
}

void Peaks::NoteOp(int index) {
  const Network::Event& event = network_.events[index];
  const Flow::Call& call = flow_.calls[flow_.nodes[event.node].call];
  for (const int copy : event.reads) {
    if (copy == kAbsent) continue;
    const int stage = LastReader(call, network_.copies[copy].end.tensor);
    lives_[copy].touches.push_back({{index, 2 * stage}, false, event.if_again});
  }
  const bool has_one_result =
      std::ssize(event.writes) - absl::c_count(event.writes, kAbsent) == 1;
  for (const int copy : event.writes) {
    if (copy == kAbsent) continue;
    const int id = network_.copies[copy].end.tensor;
    const int stage = call.space->declaration().tensors[id].producer;
    lives_[copy].touches.push_back(
        {{index, 2 * stage + 1}, true, event.if_again});
    lives_[copy].has_a_purpose =
        has_one_result && StatesOf(copy) != Only(kAgain);
  }
}

// The states in which it was made before `moment`, and is read then or later.
States Peaks::HeldIn(int copy, Moment moment) const {
  const Life& life = lives_[copy];
  if (life.always > 0) return StatesOf(copy);
  States held = 0;
  for (const State state : {kOnce, kSaved, kAgain}) {
    bool is_made = false;
    bool may_trust = false;
    for (const Touch& touch : life.touches) {
      if (touch.if_again && state != kAgain) continue;
      if (touch.writes) {
        if (touch.moment >= moment) break;
        is_made = true;
        may_trust = life.has_a_purpose && StatesOf(copy) != Only(kAgain) &&
                    (state == kSaved || touch.if_again);
      } else if ((touch.is_certain || std::exchange(may_trust, false)) &&
                 is_made && touch.moment >= moment) {
        held |= Only(state);
      }
    }
  }
  return held & StatesOf(copy);
}

bool Peaks::Descends(int copy, int ancestor) const {
  while (copy != kAbsent && copy != ancestor) copy = lives_[copy].parent;
  return copy != kAbsent;
}

const std::vector<double>* Peaks::ShardsOf(int copy) {
  const Network::End end = network_.copies[copy].end;
  const TensorSpec& spec = flow_.TypeOf(network_.copies[copy].tensor);
  return posed_.Amounts(end.variable, {kShardKey, end.tensor}, [&](int value) {
    return ShardBytes(
        spec, catalog_.layout(end.tensor == kAbsent
                                  ? value
                                  : catalog_.LayoutOf(value, end.tensor)));
  });
}

void Peaks::Count(int copy, States states, int term, Family& counted,
                  double scale) {
  const Life& life = lives_[copy];
  const auto& [end, id, is_sum] = network_.copies[copy];
  const int type = flow_.tensors[id].type;
  Problem& problem = posed_.problem();
  if (life.always == 0 && !counted.empty()) {
    // If it is one buffer with any, it is with its nearest counted ancestor.
    const auto nearest = std::find_if(
        counted.rbegin(), counted.rend(),
        [&](const auto& other) { return Descends(copy, other.first); });
    const bool is_sure = nearest != counted.rend() &&
                         nearest->second == StatesOf(nearest->first) &&
                         absl::c_none_of(counted, [&](const auto& other) {
                           int top = copy;
                           while (lives_[top].parent != nearest->first)
                             top = lives_[top].parent;
                           return Descends(other.first, top);
                         });
    if (!is_sure && counted.size() > 1) return;
    const auto [partner, its_states] = is_sure ? *nearest : counted[0];
    const auto [place, added] =
        links_.try_emplace({partner, copy}, problem.links.size());
    if (added) {
      const int link = life.link != kAbsent ? life.link : lives_[partner].link;
      problem.links.push_back(
          {{posed_.EndOf(network_.copies[partner].end, type),
            posed_.EndOf(end, type)},
           problem.links[link].table});
    }
    problem.links[place->second].tolls.push_back(
        {term, {its_states, states}, /*is_rebate=*/true, scale});
  }
  counted.emplace_back(copy, states);
  if (life.always > 0)
    scale = 1.0 * life.always / SizeOf(flow_.types[type].dtype());
  problem.variables[end.variable].charges.push_back(
      {term, states, ShardsOf(copy), scale});
}

Peaks::Families Peaks::CountAll(Moment moment, int term,
                                std::optional<double> others) {
  Families families;
  for (const bool always : {true, false}) {
    for (int copy = 0; copy < std::ssize(lives_); ++copy) {
      const Life& life = lives_[copy];
      const States states =
          (life.always > 0) == always ? HeldIn(copy, moment) : 0;
      if (states == 0) continue;
      if (others && (always || life.serves_all)) {
        families[life.family].emplace_back(copy, states);
      } else {
        Count(copy, states, term, families[life.family], others.value_or(1));
      }
    }
  }
  return families;
}

// The stage's own result, and the intermediates that wait for a later one.
void Peaks::AddWithinOp(Moment moment, int term, Families& families) {
  const Network::Event& event = network_.events[moment.event];
  const Flow::Call& call = flow_.calls[flow_.nodes[event.node].call];
  const StrategySpace& space = *call.space;
  const Declaration& declaration = space.declaration();
  const int stage = moment.part / 2;
  const States states = event.if_again ? Only(kAgain) : kAnyState;
  const int own = declaration.stages[stage].output;
  if (call.IsSettled(own)) return;
  // It may be made in a gradient's buffer, so it counts as a copy.
  const auto* copy = absl::c_find_if(event.writes, [&](int one) {
    return one != kAbsent && network_.copies[one].end.tensor == own &&
           families.contains(one);
  });
  const bool is_counted = copy != event.writes.end();
  if (is_counted && !declaration.tensors[own].consumed)
    Count(*copy, states, term, families[*copy]);
  const auto bytes = [&](int value) {
    const Strategy& strategy = catalog_.strategy(value);
    double sum = moment.part % 2 == 0
                     ? static_cast<double>(ScratchBytes(space, strategy, stage))
                     : 0;
    const Dispatch dispatch(space, strategy);
    for (int id = 0; id < std::ssize(declaration.tensors); ++id) {
      const bool is_held =
          id == own || (declaration.tensors[id].producer < 0 &&
                        2 * LastReader(call, id) >= moment.part);
      if (!dispatch.Moves(id) || !is_held || !call.IsLive(own)) continue;
      // On the way out, its source is done with. On the way back, its target is
      // not yet made.
      const TensorSpec served =
          space.SpecOf(strategy, id, space.Made(strategy, id));
      const bool has_twin =
          id == own ? is_counted && moment.part % 2 == 0 : true;
      sum += static_cast<double>(dispatch.Room(served.LargestShardBytes())) -
             (has_twin ? ShardBytes(served, space.Used(strategy, id)) : 0);
    }
    for (int s = 0; s < stage + (is_counted ? 0 : 1); ++s) {
      const int id = declaration.stages[s].output;
      if (!call.IsLive(id) || space.Running(strategy, s) == nullptr) continue;
      const TensorSpec used =
          space.SpecOf(strategy, id, space.Used(strategy, id));
      if (s == stage && !dispatch.Moves(id)) {
        const Layout made = space.Made(strategy, id);
        sum += ShardBytes(used, made);
        if (moment.part % 2 == 1)
          sum += OnTheWay(used, made, used.layout(), true, cost_);
      } else if (!absl::c_linear_search(declaration.outputs, id) &&
                 2 * LastReader(call, id) >= moment.part) {
        sum += ShardBytes(used, used.layout());
      }
    }
    return sum;
  };
  const int variable = network_.node_variables[event.node];
  posed_.problem().variables[variable].charges.push_back(
      {term, states,
       posed_.Amounts(
           variable, {kWithinKey + (is_counted ? 1 : 0), moment.part}, bytes)});
}

absl::Status Peaks::AddWithinLink(Moment moment, int term) {
  const Network::Event& event = network_.events[moment.event];
  const int family = lives_[event.reads[0]].family;
  if (network_.links[event.link].is_once ||
      absl::c_any_of(lives_, [&](const Life& life) {
        return life.always > 0 && life.family == family &&
               life.parent != kAbsent;
      })) {
    return absl::OkStatus();
  }
  const int type = network_.links[event.link].type;
  const bool frees =
      HeldIn(event.reads[0], {moment.event, 1}) != StatesOf(event.reads[0]);
  const Problem::Table*& table = ways_[{type, frees}];
  if (table == nullptr) {
    SW_ASSIGN_OR_RETURN(
        table, posed_.AddTable(type, tables_[frees ? 1 : 0],
                               [&](const TensorSpec& spec, const Layout& from,
                                   const Layout& to) {
                                 return OnTheWay(spec, from, to, frees, cost_);
                               }));
  }
  std::vector<Problem::Link>& links = posed_.problem().links;
  links.push_back(
      {.ends = links[event.link].ends,
       .table = table,
       .tolls = {
           {term, {kAnyState, event.if_again ? Only(kAgain) : kAnyState}}}});
  return absl::OkStatus();
}

absl::Status Peaks::Add(Moment moment) {
  if (!known_.insert(moment).second) return absl::OkStatus();
  const int term = posed_.problem().num_terms++;
  Families families = CountAll(moment, term);
  const double others = InFlight(flow_.pipeline, flow_.stage) - 1;
  if (others > 0 && network_.turn < std::ssize(network_.events))
    CountAll({network_.turn, -1}, term, others);
  for (int copy = 0; copy < std::ssize(lives_); ++copy) {
    if (!network_.copies[copy].is_sum) continue;
    const DType dtype = flow_.TypeOf(network_.copies[copy].tensor).dtype();
    posed_.problem().variables[VariableOf(copy)].charges.push_back(
        {term, kAnyState, ShardsOf(copy),
         1.0 * SumBytes(dtype) / SizeOf(dtype)});
  }
  if (moment.event == std::ssize(network_.events)) return absl::OkStatus();
  if (network_.events[moment.event].node == kAbsent)
    return AddWithinLink(moment, term);
  AddWithinOp(moment, term, families);
  return absl::OkStatus();
}

std::vector<Moment> Peaks::All() const {
  std::vector<Moment> all;
  for (int e = 0; e < std::ssize(network_.events); ++e) {
    const int node = network_.events[e].node;
    const size_t parts = node == kAbsent
                             ? 1
                             : 2 * flow_.calls[flow_.nodes[node].call]
                                       .space->declaration()
                                       .stages.size();
    for (size_t part = 0; part < parts; ++part)
      all.push_back({e, static_cast<int>(part)});
  }
  return all;
}

}  // namespace shardwise
