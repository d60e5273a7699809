#include "shardwise/solve/problem.h"

namespace shardwise {

Problem::Table::Table(std::vector<double> from_to,
                      std::vector<double> shard_bytes)
    : size(static_cast<int>(shard_bytes.size())),
      prices(std::move(from_to)),
      bytes(std::move(shard_bytes)) {
  rows.fill({prices.begin(), prices.end()});
  for (size_t i = 0; i < bytes.size(); ++i) {
    for (size_t j = 0; j < bytes.size(); ++j)
      rows[1][j * size + i] = rows[0][i * size + j];
  }
}

void Problem::Add(const Variable& variable, int value,
                  absl::Span<double> terms) {
  const int state = variable.StateOf(value);
  const int choice = variable.ChoiceOf(value);
  for (const Charge& charge : variable.charges) {
    if (HasState(charge.states, state))
      terms[charge.term] += charge.scale * (*charge.amounts)[choice];
  }
}

void Problem::Add(const Link& link, const Assignment& values,
                  absl::Span<double> terms) const {
  const auto [a, b] = link.ends;
  const int from = LayoutAt(a, values[a.variable]);
  const int to = LayoutAt(b, values[b.variable]);
  const int first = variables[a.variable].StateOf(values[a.variable]);
  const int second = variables[b.variable].StateOf(values[b.variable]);
  if (!link.Allows(first, second)) terms[0] = kNever;
  const Table& table = *link.table;
  for (const Toll& toll : link.tolls) {
    if (!HasState(toll.states[0], first) || !HasState(toll.states[1], second))
      continue;
    if (!toll.is_rebate) {
      terms[toll.term] += toll.scale * table.prices[from * table.size + to];
    } else if (from == to) {
      terms[toll.term] -= toll.scale * table.bytes[to];
    }
  }
}

Terms Problem::TermsOf(const Assignment& values) const {
  Terms terms(num_terms);
  for (size_t v = 0; v < variables.size(); ++v)
    Add(variables[v], values[v], absl::MakeSpan(terms));
  for (const Link& link : links) Add(link, values, absl::MakeSpan(terms));
  return terms;
}

}  // namespace shardwise
