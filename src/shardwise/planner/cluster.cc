#include "shardwise/planner/cluster.h"

#include <cmath>
#include <numeric>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "shardwise/base/status.h"

namespace shardwise {
namespace {

struct Preset {
  absl::string_view name;
  std::array<double, 5> figures;  // The first of Cluster::kFigures.
  absl::string_view note;
};

constexpr std::array<Preset, 4> kPresets = {{
    {"a100", {312e12, 80e9, 2.0e12, 300e9, 25e9}},
    {"h100", {989e12, 80e9, 3.35e12, 450e9, 50e9}},
    {"h200", {989e12, 141e9, 4.8e12, 450e9, 50e9}},
    {"p800",
     {345e12, 96e9, 1.6e12, 100e9, 25e9},
     "The P800 has no public data sheet, so only its preset's memory is "
     "confirmed. Measure yours with shardwise calibrate."},
}};

// So that no sum of times or of bytes overflows a float.
constexpr double kLeastFigure = 1e-12;
constexpr double kMostFigure = 1e30;

template <typename List>
auto Lookup(const List& list, absl::string_view what, absl::string_view name)
    -> absl::StatusOr<typename List::value_type> {
  std::vector<std::string> names;
  for (const auto& item : list) {
    if (item.name == name) return item;
    names.emplace_back(item.name);
  }
  return UnknownName(what, name, names);
}

absl::Status CheckFigure(absl::string_view name, double value) {
  const bool is_part = absl::EndsWith(name, "efficiency");
  const double most = is_part                           ? 1
                      : absl::EndsWith(name, "latency") ? 1e3
                                                        : kMostFigure;
  if (value >= kLeastFigure && value <= most) return absl::OkStatus();
  return Invalid("the cluster's ", name, " is ", value,
                 "; give a positive number, from ", kLeastFigure, " to ", most);
}

}  // namespace

const std::array<Cluster::Figure, 12> Cluster::kFigures = {{
    {"flops", &Cluster::flops},
    {"memory", &Cluster::memory},
    {"memory_bandwidth", &Cluster::memory_bandwidth},
    {"link_bandwidth", &Cluster::link_bandwidth},
    {"network_bandwidth", &Cluster::network_bandwidth},
    {"link_latency", &Cluster::link_latency},
    {"network_latency", &Cluster::network_latency},
    {"float32_share", &Cluster::float32_share},
    {"flops_efficiency", &Cluster::flops_efficiency},
    {"memory_efficiency", &Cluster::memory_efficiency},
    {"link_efficiency", &Cluster::link_efficiency},
    {"network_efficiency", &Cluster::network_efficiency},
}};

absl::StatusOr<Cluster> Cluster::Create(
    absl::string_view preset, int64_t nodes, int64_t cards,
    const std::map<std::string, double>& figures) {
  Cluster cluster{absl::AsciiStrToLower(preset), nodes, cards};
  if (!preset.empty()) {
    SW_ASSIGN_OR_RETURN(const Preset found,
                        Lookup(kPresets, "cluster preset", cluster.preset));
    cluster.note = std::string(found.note);
    for (size_t i = 0; i < found.figures.size(); ++i)
      cluster.*kFigures[i].member = found.figures[i];
  }
  for (const auto& [name, value] : figures) {
    SW_ASSIGN_OR_RETURN(const Figure figure,
                        Lookup(kFigures, "figure of a cluster", name));
    SW_RETURN_IF_ERROR(CheckFigure(name, value));
    cluster.*figure.member = value;
  }
  SW_RETURN_IF_ERROR(cluster.Check());
  return cluster;
}

absl::Status Cluster::Check() const {
  for (const auto& [name, count] :
       {std::pair("nodes", nodes), {"cards", cards}}) {
    if (count < 1)
      return Invalid("the cluster's ", name, " is ", count, "; give 1 or more");
  }
  if (nodes > kMaxDevices / cards) {
    return TooLarge("the cluster's nodes times cards is past the limit of ",
                    kMaxDevices);
  }
  for (const auto& [name, member] : kFigures) {
    if (this->*member != 0) {
      SW_RETURN_IF_ERROR(CheckFigure(name, this->*member));
    } else if ((member != &Cluster::link_bandwidth || cards > 1) &&
               (member != &Cluster::network_bandwidth || nodes > 1)) {
      return Invalid("the cluster has no ", name,
                     "; give that, or a preset such as 'h100'");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Fabric>> Cluster::FabricsOf(
    const std::vector<Mesh>& stages) const {
  SW_RETURN_IF_ERROR(Check());
  std::vector<std::pair<int64_t, size_t>> owners;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    for (int rank = 0; rank < stages[stage].num_devices(); ++rank)
      owners.emplace_back(stages[stage].process_id(rank), stage);
  }
  if (std::ssize(owners) != size()) {
    return Invalid(stages.size() == 1
                       ? absl::StrCat("mesh ", stages[0].ToString(), " has ")
                       : absl::StrCat("the ", stages.size(), " stages have "),
                   owners.size(), " devices, but the cluster has ", size(),
                   ": nodes=", nodes, " times cards=", cards);
  }
  absl::c_sort(owners);
  // By stage, then by node.
  std::vector<std::map<int, int>> counts(stages.size());
  for (int64_t card = 0; card < size(); ++card)
    ++counts[owners[card].second][static_cast<int>(card / cards)];
  std::vector<Fabric> fabrics(stages.size());
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    Fabric& fabric = fabrics[stage];
    if (cards > 1) fabric.link_bandwidth = link_bandwidth * link_efficiency;
    if (nodes > 1)
      fabric.network_bandwidth = network_bandwidth * network_efficiency;
    if (counts[stage].size() == 1) fabric.node = counts[stage].begin()->first;
    int room = 0;
    for (const auto& [node, count] : counts[stage])
      room = std::gcd(room, count);
    for (int axis = stages[stage].num_axes(); axis-- > 0;) {
      const int count = fabric.sizes[axis] = stages[stage].size(axis);
      const int near = fabric.in_node[axis] = std::gcd(count, room);
      room = near == count ? room / count : 1;
      fabric.latencies[axis] = link_latency * std::log2(near) +
                               network_latency * std::log2(1.0 * count / near);
    }
  }
  return fabrics;
}

double Cluster::TransferSeconds(const Fabric& from, const Fabric& to,
                                double bytes) const {
  if (bytes <= 0) return 0;
  return from.node >= 0 && from.node == to.node
             ? link_latency + bytes / to.link_bandwidth
             : network_latency + bytes / to.network_bandwidth;
}

std::string Cluster::ToString() const {
  return absl::StrCat(nodes, nodes == 1 ? " node of " : " nodes of ", cards,
                      " ",
                      !preset.empty() ? Printable(preset)
                      : cards == 1    ? "card"
                                      : "cards");
}

}  // namespace shardwise
