#include "shardwise/io/cluster_document.h"

#include <cmath>

#include "absl/algorithm/container.h"
#include "shardwise/io/messages.h"
#include "shardwise/planner/autoshard.h"

namespace shardwise {
namespace {

const google::protobuf::FieldDescriptor* FieldOf(
    const Cluster::Figure& figure) {
  return proto::Cluster::descriptor()->FindFieldByName(
      std::string(figure.name));
}

void WriteCluster(const Cluster& cluster, proto::Cluster* message) {
  if (!cluster.preset.empty()) message->set_preset(cluster.preset);
  message->set_nodes(cluster.nodes);
  message->set_cards(cluster.cards);
  for (const Cluster::Figure& figure : Cluster::kFigures) {
    if (const double value = cluster.*figure.member; value != 0)
      proto::Cluster::GetReflection()->SetDouble(message, FieldOf(figure),
                                                 value);
  }
  if (!cluster.note.empty()) message->set_note(cluster.note);
}

absl::StatusOr<Cluster> ReadCluster(const proto::Cluster& message) {
  const auto& reflection = *proto::Cluster::GetReflection();
  std::map<std::string, double> figures;
  for (const Cluster::Figure& figure : Cluster::kFigures) {
    if (reflection.HasField(message, FieldOf(figure)))
      figures.emplace(figure.name,
                      reflection.GetDouble(message, FieldOf(figure)));
  }
  SW_ASSIGN_OR_RETURN(
      Cluster cluster,
      Cluster::Create(message.preset(),
                      message.has_nodes() ? message.nodes() : Cluster().nodes,
                      message.has_cards() ? message.cards() : Cluster().cards,
                      figures));
  if (message.has_note()) cluster.note = message.note();
  return cluster;
}

template <typename Names, typename Amounts, typename Entries>
void WriteKinds(const Names& names, const Amounts& amounts, Entries* entries) {
  for (size_t kind = 0; kind < names.size(); ++kind) {
    auto* entry = entries->Add();
    entry->set_key(std::string(names[kind]));
    entry->set_value(amounts[kind]);
  }
}

template <typename Names, typename Amounts, typename Entries>
absl::Status ReadKinds(const Entries& entries, const Names& names,
                       Amounts& amounts) {
  for (const auto& entry : entries) {
    const size_t kind = absl::c_find(names, entry.key()) - names.begin();
    if (kind == names.size())
      return UnknownName("kind", entry.key(), {names.begin(), names.end()});
    if (!std::isfinite(entry.value()) || entry.value() < 0)
      return Invalid(entry.key(), " is ", entry.value(),
                     ", which is no amount");
    amounts[kind] = entry.value();
  }
  return absl::OkStatus();
}

void WriteEstimate(const Estimate& estimate, proto::Estimate* message) {
  message->set_seconds(estimate.seconds());
  message->set_compute_seconds(estimate.compute_seconds());
  message->set_comm_seconds(estimate.comm_seconds());
  message->set_memory_bytes(estimate.memory.total());
  WriteKinds(Timing::kNames, estimate.time.seconds, message->mutable_time());
  WriteKinds(Footprint::kNames, estimate.memory.bytes,
             message->mutable_memory());
  message->set_fits(estimate.fits);
  message->set_hidden_seconds(estimate.time.hidden);
}

absl::StatusOr<Estimate> ReadEstimate(const proto::Estimate& message) {
  Estimate estimate{.fits = message.fits()};
  SW_RETURN_IF_ERROR(WithContext(
      ReadKinds(message.time(), Timing::kNames, estimate.time.seconds),
      "time"));
  SW_RETURN_IF_ERROR(WithContext(
      ReadKinds(message.memory(), Footprint::kNames, estimate.memory.bytes),
      "memory"));
  const double hidden = estimate.time.hidden = message.hidden_seconds();
  if (!(hidden >= 0 && hidden <= estimate.time.seconds[Timing::kWeightTraffic]))
    return Invalid("hidden_seconds is no part of the weights' traffic");
  return estimate;
}

}  // namespace

void Write(const Planning& planning, proto::Plan* message) {
  WriteCluster(planning.cluster, message->mutable_cluster());
  message->set_optimizer(std::string(Name(planning.optimizer)));
  WriteEstimate(planning.estimate, message->mutable_estimate());
  message->set_lower_bound(planning.lower_bound);
  message->set_model_flops(planning.model_flops);
  for (const Alternative& alternative : planning.alternatives) {
    proto::Alternative* entry = message->add_alternatives();
    entry->set_name(alternative.name);
    Write(alternative.mesh, entry->mutable_mesh());
    WriteEstimate(alternative.estimate, entry->mutable_estimate());
  }
}

absl::StatusOr<std::shared_ptr<const Planning>> ReadPlanning(
    const proto::Plan& message) {
  if (!message.has_cluster()) return nullptr;
  Planning planning{.lower_bound = message.lower_bound(),
                    .model_flops = message.model_flops()};
  SW_ASSIGN_OR_RETURN(planning.cluster,
                      At("cluster", ReadCluster(message.cluster())));
  SW_ASSIGN_OR_RETURN(planning.optimizer, ParseOptimizer(message.optimizer()));
  SW_ASSIGN_OR_RETURN(planning.estimate,
                      At("estimate", ReadEstimate(message.estimate())));
  for (const proto::Alternative& entry : message.alternatives()) {
    Alternative& alternative =
        planning.alternatives.emplace_back(Alternative{entry.name()});
    SW_ASSIGN_OR_RETURN(alternative.mesh,
                        At("alternatives", Read(entry.mesh())));
    SW_ASSIGN_OR_RETURN(alternative.estimate,
                        At("alternatives", ReadEstimate(entry.estimate())));
  }
  return std::make_shared<const Planning>(std::move(planning));
}

Document ToDocument(const Cluster& cluster) {
  proto::Document document;
  WriteCluster(cluster, document.mutable_cluster());
  return Document(std::move(document));
}

Document ToDocument(const Estimate& estimate) {
  proto::Document document;
  WriteEstimate(estimate, document.mutable_estimate());
  return Document(std::move(document));
}

template <>
absl::StatusOr<Cluster> FromDocument(const Document& document) {
  return ReadAs(document, "cluster", [](const proto::Document& message) {
    return ReadCluster(message.cluster());
  });
}

template <>
absl::StatusOr<Estimate> FromDocument(const Document& document) {
  return ReadAs(document, "estimate", [](const proto::Document& message) {
    return ReadEstimate(message.estimate());
  });
}

}  // namespace shardwise
