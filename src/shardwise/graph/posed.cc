#include "shardwise/graph/posed.h"

#include "absl/algorithm/container.h"
#include "shardwise/base/status.h"

namespace shardwise {

absl::StatusOr<std::unique_ptr<Posed>> Posed::Create(
    const Flow& flow, const Network& network, Catalog& catalog,
    std::vector<const Ids*> choices, Tables& priced, Price price,
    double penalty, size_t most_layouts) {
  std::unique_ptr<Posed> posed(new Posed(flow, network, catalog));
  for (size_t v = 0; v < choices.size(); ++v)
    posed->AddVariable(choices[v], network.variables[v].states);
  std::vector<Problem::Link>& links = posed->problem_.links;
  for (const Network::Link& link : network.links) {
    links.push_back(
        {{posed->EndOf(link.from, link.type), posed->EndOf(link.to, link.type)},
         nullptr,
         link.when,
         link.needs});
  }
  for (size_t type = 0; type < flow.types.size(); ++type) {
    const size_t count = posed->layouts_[type].size();
    posed->num_prices_ += count * count;
    if (count <= most_layouts) continue;
    return TooLarge("a tensor of shape ", ShapeText(flow.types[type].shape()),
                    " has ", count, " layouts on mesh ", flow.mesh.ToString(),
                    ", past the limit of ", most_layouts,
                    "; give a mesh with fewer axes");
  }
  absl::flat_hash_map<std::pair<int, int>, const Problem::Table*> tables;
  for (size_t l = 0; l < links.size(); ++l) {
    const Network::Link& link = network.links[l];
    if (!tables.contains({link.type, 0})) {
      SW_ASSIGN_OR_RETURN((tables[{link.type, 0}]),
                          posed->AddTable(link.type, priced, price));
    }
    const Problem::Table* plain = tables[{link.type, 0}];
    const Problem::Table*& table = tables[{link.type, network.RulesOf(link)}];
    if (table == nullptr) table = posed->WithBreaches(*plain, link, penalty);
    links[l].table = table;
  }
  return posed;
}

void Posed::AddVariable(const Ids* ids, States states) {
  Problem::Domain& domain = domains_[ids];
  domain.size = static_cast<int>(ids->size());
  Problem::Variable& variable = problem_.variables.emplace_back();
  variable.domain = &domain;
  variable.states.clear();
  for (int state = 0; state < kNumStates; ++state) {
    if (HasState(states, state)) variable.states.push_back(state);
  }
  choices_.push_back(ids);
}

Problem::End Posed::EndOf(const Network::End& end, int type) {
  Problem::End found{end.variable, std::max(end.tensor, 0)};
  if (end.fixed != kAbsent) {
    Ids& ids = fixed_[{end.fixed, type}];
    if (ids.empty()) ids = {catalog_.Number(network_.fixed_layouts[end.fixed])};
    found.variable = static_cast<int>(choices_.size());
    AddVariable(&ids, Only(kOnce));
  }
  auto& ports = domains_[choices_[found.variable]].ports;
  if (found.port >= std::ssize(ports)) ports.resize(found.port + 1);
  if (!ports[found.port].empty()) return found;
  for (const int id : choices(found.variable)) {
    const int layout =
        end.tensor == kAbsent ? id : catalog_.LayoutOf(id, end.tensor);
    const auto [place, added] =
        places_.try_emplace({type, layout}, layouts_[type].size());
    if (added) layouts_[type].push_back(layout);
    ports[found.port].push_back(place->second);
  }
  return found;
}

absl::StatusOr<const Problem::Table*> Posed::AddTable(int type, Tables& tables,
                                                      Price price) {
  std::vector<Layout> layouts;
  for (const int id : layouts_[type]) layouts.push_back(catalog_.layout(id));
  return tables.Get(flow_.types[type], std::move(layouts), price);
}

const Problem::Table* Posed::WithBreaches(const Problem::Table& table,
                                          const Network::Link& link,
                                          double penalty) {
  std::vector<double> prices = table.prices;
  auto price = prices.begin();
  for (const int from : layouts_[link.type]) {
    for (const int to : layouts_[link.type]) {
      const int count = network_.Breaches(flow_, link, catalog_.layout(from),
                                          catalog_.layout(to));
      *price++ += count > 0 ? count * penalty : 0;
    }
  }
  return &tables_.emplace_back(std::move(prices), table.bytes);
}

const std::vector<double>* Posed::Amounts(
    int variable, Key key, absl::FunctionRef<double(int id)> amount) {
  std::vector<double>& amounts = amounts_[{choices_[variable], key}];
  if (amounts.empty()) {
    for (const int id : choices(variable)) amounts.push_back(amount(id));
  }
  return &amounts;
}

Posed::Ids Posed::IdsOf(const Assignment& values) const {
  Ids ids;
  for (int v = 0; v < std::ssize(network_.variables); ++v)
    ids.push_back(choices(v)[problem_.variables[v].ChoiceOf(values[v])]);
  return ids;
}

Assignment Posed::ValuesOf(const Ids& ids) const {
  Assignment values(problem_.variables.size());
  for (int v = 0; v < std::ssize(ids); ++v) {
    values[v] =
        static_cast<int>(absl::c_find(choices(v), ids[v]) - choices(v).begin());
  }
  return values;
}

Solution Posed::SolutionOf(const Assignment& values) const {
  Solution solution = catalog_.SolutionOf(IdsOf(values));
  for (size_t v = 0; v < solution.values.size(); ++v)
    solution.states.push_back(problem_.variables[v].StateOf(values[v]));
  return solution;
}

}  // namespace shardwise
