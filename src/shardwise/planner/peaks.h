// The memory at moments of a schedule, as terms of its problem.
//
// A term counts each copy that must be held then, less those that are one
// buffer with another because they have its layout. It leaves out what it
// cannot be sure of, so it never passes the true figure.
#ifndef SHARDWISE_PLANNER_PEAKS_H_
#define SHARDWISE_PLANNER_PEAKS_H_

#include <compare>
#include <map>
#include <set>
#include <vector>

#include "shardwise/graph/posed.h"
#include "shardwise/planner/estimate.h"

namespace shardwise {

struct Moment {
  int event;
  // In an op: twice the stage for its kernel, and one more for what then moves.
  int part = 0;

  auto operator<=>(const Moment&) const = default;
};

class Peaks {
 public:
  Peaks(const Flow& flow, const Network& network, const Catalog& catalog,
        Posed& posed, const CostModel& cost, Optimizer optimizer);

  // Unless it has a term for that moment already.
  absl::Status Add(Moment moment);
  // Every moment at which a step may run.
  std::vector<Moment> All() const;

 private:
  struct Touch {
    Moment moment;
    bool writes;
    bool if_again;           // Only if the copy's own variable is kAgain.
    bool is_certain = true;  // Or it depends on another variable.
  };

  struct Life {
    std::vector<Touch> touches;  // In order.
    int link = kAbsent;          // The one that it comes by, and its source.
    int parent = kAbsent;
    int family = kAbsent;  // Its first ancestor.
    int always = 0;        // Bytes an element, if it is held throughout.
    bool serves_all =
        false;  // The micro-batches, so they do not each have one.
    // It is not kept or made again unless something then reads it.
    bool has_a_purpose = true;
  };

  // The copies of one family that are counted, with the states in which.
  using Family = std::vector<std::pair<int, States>>;
  using Families = absl::flat_hash_map<int, Family>;

  void Note(int index);
  void NoteOp(int index);
  int VariableOf(int copy) const { return network_.copies[copy].end.variable; }
  States StatesOf(int copy) const {
    return network_.variables[VariableOf(copy)].states;
  }
  States HeldIn(int copy, Moment moment) const;
  bool Descends(int copy, int ancestor) const;
  void Count(int copy, States states, int term, Family& counted,
             double scale = 1);
  const std::vector<double>* ShardsOf(int copy);
  // With `others`, for that many further micro-batches.
  Families CountAll(Moment moment, int term, std::optional<double> others = {});
  void NoteEnds(Optimizer optimizer);
  void AddWithinOp(Moment moment, int term, Families& families);
  absl::Status AddWithinLink(Moment moment, int term);

  const Flow& flow_;
  const Network& network_;
  const Catalog& catalog_;
  Posed& posed_;
  const CostModel& cost_;
  std::vector<Life> lives_;  // By copy.
  std::set<Moment> known_;
  std::map<std::pair<int, int>, size_t> links_;  // By their copies.
  // By type, and by whether the source is freed on the way.
  std::map<std::pair<int, bool>, const Problem::Table*> ways_;
  std::array<Tables, 2> tables_;
};

}  // namespace shardwise

#endif  // SHARDWISE_PLANNER_PEAKS_H_
