// A network as a problem for the solver, whose caller then says what it costs.
#ifndef SHARDWISE_GRAPH_POSED_H_
#define SHARDWISE_GRAPH_POSED_H_

#include <deque>
#include <map>
#include <vector>

#include "shardwise/graph/catalog.h"
#include "shardwise/graph/tables.h"

namespace shardwise {

// The problem's variables and links are the network's, in the same order, and
// then a variable for each fixed end.
class Posed {
 public:
  using Ids = std::vector<int>;  // In the catalog.
  using Price = Tables::Price;

  // `choices` goes by variable. Like variables share one list, which outlives
  // this, as does `priced`. A link's table has `penalty` more for each of
  // Network::Breaches. It refuses a shape and dtype with more than
  // `most_layouts`.
  static absl::StatusOr<std::unique_ptr<Posed>> Create(
      const Flow& flow, const Network& network, Catalog& catalog,
      std::vector<const Ids*> choices, Tables& priced, Price price,
      double penalty, size_t most_layouts);

  Problem& problem() { return problem_; }
  size_t num_prices() const { return num_prices_; }
  const Ids& choices(int variable) const { return *choices_[variable]; }
  // Of a network's variable, for a tensor of `type`.
  Problem::End EndOf(const Network::End& end, int type);

  // Over the layouts that the links of `type` have.
  absl::StatusOr<const Problem::Table*> AddTable(int type, Tables& tables,
                                                 Price price);
  // For each choice of `variable`. They are worked out once for each `key`
  // among the variables that share its list.
  using Key = std::array<int, 2>;
  const std::vector<double>* Amounts(int variable, Key key,
                                     absl::FunctionRef<double(int id)> amount);

  Ids IdsOf(const Assignment& values) const;
  Assignment ValuesOf(const Ids& ids) const;
  Solution SolutionOf(const Assignment& values) const;

 private:
  Posed(const Flow& flow, const Network& network, Catalog& catalog)
      : flow_(flow),
        network_(network),
        catalog_(catalog),
        layouts_(flow.types.size()) {}

  void AddVariable(const Ids* ids, States states);
  const Problem::Table* WithBreaches(const Problem::Table& table,
                                     const Network::Link& link, double penalty);

  const Flow& flow_;
  const Network& network_;
  Catalog& catalog_;
  Problem problem_;
  size_t num_prices_ = 0;  // In a table for each type.
  std::vector<const Ids*> choices_;
  std::map<std::pair<int, int>, Ids> fixed_;  // By fixed layout and type.
  std::map<const Ids*, Problem::Domain> domains_;
  std::vector<Ids> layouts_;  // By type.
  absl::flat_hash_map<std::pair<int, int>, int> places_;
  std::deque<Problem::Table> tables_;
  std::map<std::pair<const Ids*, Key>, std::vector<double>> amounts_;
};

}  // namespace shardwise

#endif  // SHARDWISE_GRAPH_POSED_H_
