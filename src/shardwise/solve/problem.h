// A choice among layouts, with nothing left in it but numbers.
//
// A variable takes a choice and a state. The choice gives a layout at each of
// its ports, and a link prices the way between two ports. The result is a few
// terms, such as seconds of work, or the bytes held at some moment.
#ifndef SHARDWISE_SOLVE_PROBLEM_H_
#define SHARDWISE_SOLVE_PROBLEM_H_

#include <array>
#include <cstdint>
#include <limits>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"

namespace shardwise {

// The cost of what is ruled out.
inline constexpr double kNever = std::numeric_limits<double>::infinity();

inline constexpr int kNumStates = 3;
using States = uint8_t;  // Bit s stands for state s.
inline constexpr States kAnyState = (1 << kNumStates) - 1;

constexpr bool HasState(States set, int state) {
  return (set >> state & 1) != 0;
}

// For each variable: its state's place in its list, times the number of its
// choices, plus its choice.
using Assignment = std::vector<int>;
using Terms = std::vector<double>;

// It refers to its tables, domains and amounts, which repeated layers share.
struct Problem {
  // For one shape and dtype. No price is negative, and staying is free.
  struct Table {
    Table(std::vector<double> from_to, std::vector<double> shard_bytes);

    int size;
    std::vector<double> prices;  // A row for each source.
    std::vector<double> bytes;
    // The prices, with a row for each source, and with one for each target.
    std::array<std::vector<float>, 2> rows;
  };

  struct Domain {
    int size = 0;
    std::vector<std::vector<int>> ports;  // Each choice's place in a table.
  };

  // In those states, a term gets `scale` times the amount of the choice.
  struct Charge {
    int term;
    States states;
    const std::vector<double>* amounts;
    double scale = 1;
  };

  struct Variable {
    const Domain* domain = nullptr;
    absl::InlinedVector<uint8_t, kNumStates> states = {0};
    std::vector<Charge> charges;
    // Where it belongs along the model, whichever pass it is in. Few links
    // should cross any one depth.
    int depth = 0;

    int size() const { return domain->size * static_cast<int>(states.size()); }
    int ChoiceOf(int value) const { return value % domain->size; }
    int StateOf(int value) const { return states[value / domain->size]; }
  };

  struct End {
    int variable;
    int port;
  };

  // In those states of the two ends, a term gets `scale` times the price. As a
  // rebate, it loses as many shards if both ends have one layout.
  struct Toll {
    int term;
    std::array<States, 2> states = {kAnyState, kAnyState};
    bool is_rebate = false;
    double scale = 1;
  };

  struct Link {
    std::array<End, 2> ends;
    const Table* table;
    // With its target in a state of `when`, its source is in one of `needs`.
    States when = 0;
    States needs = kAnyState;
    absl::InlinedVector<Toll, 2> tolls;

    bool Allows(int from, int to) const {
      return !HasState(when, to) || HasState(needs, from);
    }
  };

  const std::vector<int>& LayoutsAt(End end) const {
    return variables[end.variable].domain->ports[end.port];
  }
  int LayoutAt(End end, int value) const {
    return LayoutsAt(end)[variables[end.variable].ChoiceOf(value)];
  }

  // What is ruled out makes some term kNever.
  Terms TermsOf(const Assignment& values) const;
  static void Add(const Variable& variable, int value,
                  absl::Span<double> terms);
  void Add(const Link& link, const Assignment& values,
           absl::Span<double> terms) const;

  int num_terms = 1;
  std::vector<Variable> variables;  // Neighbours should be near in this order.
  std::vector<Link> links;
};

}  // namespace shardwise

#endif  // SHARDWISE_SOLVE_PROBLEM_H_
