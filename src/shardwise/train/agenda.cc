#include "shardwise/train/agenda.h"

#include <algorithm>
#include <map>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "shardwise/base/status.h"
#include "shardwise/infer/plan_source.h"
#include "shardwise/planner/estimate.h"
#include "shardwise/planner/traffic.h"

namespace shardwise {
namespace {

// Only the steps that the wanted outputs need. Without gradients to follow,
// nothing is kept for them.
std::vector<bool> NeededSteps(const Program& program,
                              std::vector<bool> is_read) {
  std::vector<bool> needed(program.steps.size());
  for (size_t s = needed.size(); s-- > 0;) {
    needed[s] = is_read[program.steps[s].writes];
    for (const int slot : program.steps[s].reads) {
      if (needed[s] && slot != kAbsent) is_read[slot] = true;
    }
  }
  return needed;
}

// Whether `steps`, of one site, need nothing that is made after their first
// kernel by another.
bool CanRunAsOne(const Program& program, const std::vector<int>& steps,
                 const std::vector<int>& makers, int first_kernel) {
  return absl::c_all_of(steps, [&](int s) {
    const Step& step = program.steps[s];
    return step.is_once == program.steps[steps[0]].is_once &&
           absl::c_all_of(step.reads, [&](int slot) {
             return slot == kAbsent || makers[slot] < first_kernel ||
                    absl::c_linear_search(steps, makers[slot]);
           });
  });
}

class Arranger {
 public:
  Arranger(const Plan& plan, const std::vector<bool>& wanted)
      : program_(plan.source().program()),
        holdings_(plan),
        wanted_(wanted),
        makers_(program_.slots.size(), kAbsent),
        leaves_(program_.slots.size()) {
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) leaves_[program_.outputs[i]] = true;
      is_gradient_.push_back(
          absl::EndsWith(plan.outputs().names[i], kGradSuffix));
    }
    needed_ = NeededSteps(program_, leaves_);
    for (int s = 0; s < std::ssize(needed_); ++s)
      makers_[program_.steps[s].writes] = s;
  }

  absl::StatusOr<Agenda> Run(const absl::flat_hash_set<std::string>& fused) && {
    SW_RETURN_IF_ERROR(Unite(fused));
    Connect();
    for (auto& [key, entries] : Stretches()) {
      Stagger(entries);
      const int turns = key.first % 2 == 1 ? program_.pipeline.microbatches : 1;
      for (int turn = 0; turn < turns; ++turn) {
        for (const Entry& entry : entries) Add(entry, turn);
        while (!pending_.empty()) Finish(pending_.begin()->first);
      }
    }
    Free();
    return std::move(agenda_);
  }

 private:
  // A task, for any micro-batch. Its tick counts the products before it.
  struct Entry {
    Task::Kind kind;
    int unit;
    std::vector<int> reads;
    std::vector<int> writes;
    bool is_backward;
    bool is_product = false;
    bool hides = false;
    int tick = 0;
  };

  const Step& Lead(int unit) const {
    return program_.steps[agenda_.units[unit].steps[0]];
  }

  absl::Status Unite(const absl::flat_hash_set<std::string>& fused) {
    std::vector<std::vector<int>> of_site(program_.sites.size());
    for (int s = 0; s < std::ssize(needed_); ++s) {
      if (needed_[s] && program_.steps[s].site >= 0)
        of_site[program_.steps[s].site].push_back(s);
    }
    std::vector<std::vector<int>> at(needed_.size());
    for (int s = 0; s < std::ssize(needed_); ++s) {
      if (needed_[s]) at[s] = {s};
    }
    for (size_t site = 0; site < of_site.size(); ++site) {
      const std::vector<int>& steps = of_site[site];
      const auto first_of = [&](StepKind kind) {
        return absl::c_find_if(
            steps, [&](int s) { return program_.steps[s].kind == kind; });
      };
      const auto kernel = first_of(StepKind::kKernel);
      if (kernel == steps.end()) continue;
      if (fused.contains(program_.sites[site].space->call().op->name) &&
          CanRunAsOne(program_, steps, makers_, *kernel)) {
        for (const int s : steps) at[s].clear();
        at[*kernel] = steps;
      } else if (first_of(StepKind::kDispatch) != steps.end()) {
        return Invalid(
            "the dispatches of ", Quoted(program_.sites[site].name),
            " cannot run together with its kernels; give it another strategy");
      }
    }
    for (std::vector<int>& steps : at) {
      if (!steps.empty()) agenda_.units.push_back({std::move(steps)});
    }
    return absl::OkStatus();
  }

  void Connect() {
    std::vector<bool> is_needed = leaves_;
    for (Unit& unit : agenda_.units) {
      for (const int s : unit.steps) {
        for (const int slot : program_.steps[s].reads) {
          if (slot == kAbsent ||
              absl::c_linear_search(unit.steps, makers_[slot]) ||
              absl::c_linear_search(unit.reads, slot))
            continue;
          unit.reads.push_back(slot);
          is_needed[slot] = true;
        }
      }
    }
    for (Unit& unit : agenda_.units) {
      for (const int s : unit.steps) {
        if (is_needed[program_.steps[s].writes])
          unit.writes.push_back(program_.steps[s].writes);
      }
    }
  }

  // By round, as in Program::Rounds, and with one micro-batch by pass.
  std::map<std::pair<int, bool>, std::vector<Entry>> Stretches() const {
    Program whole{.mesh = program_.mesh, .slots = program_.slots};
    for (int u = 0; u < std::ssize(agenda_.units); ++u) {
      // A unit's first result stands for it, and the others follow from that.
      const Unit& unit = agenda_.units[u];
      for (const int slot : unit.writes) {
        Step& step = whole.steps.emplace_back(Lead(u));
        step.writes = slot;
        step.reads = slot == unit.writes[0]
                         ? TensorIds(unit.reads.begin(), unit.reads.end())
                         : TensorIds{unit.writes[0]};
      }
    }
    const std::vector<int> rounds = whole.Rounds();
    const bool has_turns = program_.pipeline.microbatches > 1;
    std::map<std::pair<int, bool>, std::vector<Entry>> all;
    std::vector<std::vector<Entry>> after = Sequels();
    for (const int slot : program_.inputs) {
      if (slot == kAbsent) continue;
      for (Entry& entry : after[slot])
        all[{program_.slots[slot].across.varies() ? 1 : 0, entry.is_backward}]
            .push_back(std::move(entry));
    }
    for (int u = 0, place = 0; u < std::ssize(agenda_.units); ++u) {
      const Unit& unit = agenda_.units[u];
      const bool is_backward = Lead(u).is_backward;
      std::vector<Entry>& entries =
          all[has_turns ? std::pair(rounds[place], false)
                        : std::pair(0, is_backward)];
      place += static_cast<int>(unit.writes.size());
      entries.push_back(EntryFor(u));
      for (const int slot : unit.writes) {
        for (Entry& entry : after[slot]) {
          entry.is_backward |= is_backward;
          (entry.is_backward && !is_backward && !has_turns ? all[{0, true}]
                                                           : entries)
              .push_back(std::move(entry));
        }
      }
    }
    return all;
  }

  Entry EntryFor(int u) const {
    const Unit& unit = agenda_.units[u];
    const Step& lead = Lead(u);
    Entry entry{Task::kRun, u, unit.reads, unit.writes, lead.is_backward};
    if (lead.kind == StepKind::kAccumulate) entry.reads = unit.writes;
    entry.hides = Communicates(lead.kind) && holdings_.hides[unit.steps[0]];
    entry.is_product = absl::c_any_of(unit.steps, [&](int s) {
      const Step& step = program_.steps[s];
      return step.kind == StepKind::kKernel &&
             IsProduct(program_.sites[step.site].space->declaration(),
                       step.stage);
    });
    return entry;
  }

  // By slot: what is done with it as soon as it is there. A gradient leaves in
  // the backward pass, even if it is a constant.
  std::vector<std::vector<Entry>> Sequels() const {
    std::vector<std::vector<Entry>> after(program_.slots.size());
    for (int u = 0; u < std::ssize(agenda_.units); ++u) {
      const Unit& unit = agenda_.units[u];
      if (Lead(u).kind == StepKind::kAccumulate)
        after[unit.reads[0]].push_back(
            {Task::kAdd, u, unit.reads, unit.writes, false});
    }
    for (int i = 0; i < std::ssize(wanted_); ++i) {
      const int slot = program_.outputs[i];
      if (wanted_[i])
        after[slot].push_back({Task::kEmit, i, {slot}, {}, is_gradient_[i]});
    }
    return after;
  }

  // A collective of weights starts one product early, and one of their
  // gradients has one product's time to end.
  void Stagger(std::vector<Entry>& entries) const {
    const auto is_ahead = [&](const Entry& entry) {
      return entry.hides && holdings_.is_of_weights[entry.writes[0]];
    };
    absl::flat_hash_map<int, int> ticks;  // By slot: when it is ready.
    int products = 0;
    for (Entry& entry : entries) {
      entry.tick = products;
      for (const int slot : entry.reads)
        entry.tick = std::max(entry.tick, ticks[slot]);
      products += entry.is_product ? 1 : 0;
      for (const int slot : entry.writes)
        ticks[slot] =
            entry.tick +
            (entry.is_product || (entry.hides && !is_ahead(entry)) ? 1 : 0);
    }
    ticks.clear();  // Now when it is due.
    for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
      for (const int slot : entry->writes) {
        if (const auto due = ticks.find(slot); due != ticks.end())
          entry->tick =
              std::min(entry->tick, due->second - (entry->is_product ? 1 : 0));
      }
      entry->tick -= is_ahead(*entry) ? 1 : 0;
      for (const int slot : entry->reads) {
        int& due = ticks.try_emplace(slot, entry->tick).first->second;
        due = std::min(due, entry->tick);
      }
    }
    std::ranges::stable_sort(entries, {}, [](const Entry& entry) {
      return std::pair(entry.tick, entry.is_product);
    });
  }

  void Finish(int64_t value) {
    Task task = std::move(pending_.extract(value).mapped());
    task.kind = Task::kFinish;
    task.reads = task.writes;
    agenda_.tasks.push_back(std::move(task));
  }

  void Add(const Entry& entry, int turn) {
    Task task{entry.kind, entry.unit, turn, entry.is_backward};
    for (const int slot : entry.reads) {
      task.reads.push_back(ValueOf(program_, slot, turn));
      if (pending_.contains(task.reads.back())) Finish(task.reads.back());
    }
    for (const int slot : entry.writes)
      task.writes.push_back(ValueOf(program_, slot, turn));
    if (entry.kind == Task::kAdd && turn > 0)
      task.reads.push_back(task.writes[0]);
    if (entry.kind == Task::kRun && Lead(entry.unit).site < 0 &&
        Communicates(Lead(entry.unit).kind))
      pending_.emplace(task.writes[0], task);
    agenda_.tasks.push_back(std::move(task));
  }

  void Free() {
    absl::flat_hash_set<int64_t> live;
    for (auto task = agenda_.tasks.rbegin(); task != agenda_.tasks.rend();
         ++task) {
      for (const int64_t value : task->writes) {
        if (live.erase(value) == 0) task->frees.push_back(value);
      }
      for (const int64_t value : task->reads) {
        if (live.insert(value).second &&
            !absl::c_linear_search(task->writes, value))
          task->frees.push_back(value);
      }
    }
  }

  const Program& program_;
  const Holdings holdings_;
  const std::vector<bool>& wanted_;
  std::vector<bool> is_gradient_;  // By output.
  std::vector<int> makers_;        // By slot, a step.
  std::vector<bool> leaves_;       // By slot.
  std::vector<bool> needed_;       // By step.
  std::map<int64_t, Task> pending_;
  Agenda agenda_;
};

}  // namespace

absl::StatusOr<Agenda> Agenda::Create(
    const Plan& plan, const std::vector<bool>& wanted,
    const absl::flat_hash_set<std::string>& fused) {
  return Arranger(plan, wanted).Run(fused);
}

int64_t ValueOf(const Program& program, int slot, int turn) {
  return int64_t{slot} * program.pipeline.microbatches +
         (program.slots[slot].across.varies() ? turn : 0);
}

Plan WithOutputsIn(const Plan& plan, const Specs& targets) {
  ProgramBuilder builder(plan.mesh(), nullptr);
  Program& program = builder.program() = plan.source().program();
  PlanSource::Summary summary = plan.source().summary();
  for (size_t i = 0; i < targets.size(); ++i) {
    int& slot = program.outputs[i];
    if (!targets[i] ||
        targets[i]->layout() == program.slots[slot].spec.layout())
      continue;
    const size_t first = program.steps.size();
    slot = builder.Reshard(slot, targets[i]->layout(),
                           "the framework takes it so");
    for (Step& step : absl::MakeSpan(program.steps).subspan(first)) {
      step.is_backward = absl::EndsWith(summary.outputs.names[i], kGradSuffix);
      step.is_once = program.pipeline.microbatches > 1 &&
                     !program.slots[slot].across.varies();
    }
    summary.outputs.specs[i] = program.BatchSpec(slot);
  }
  return MakePlan(std::move(summary), std::move(program));
}

}  // namespace shardwise
