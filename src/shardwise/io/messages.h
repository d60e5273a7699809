// The parts that documents share, to and from the messages of proto/. This
// header is private: it needs the generated code.
#ifndef SHARDWISE_IO_MESSAGES_H_
#define SHARDWISE_IO_MESSAGES_H_

#include <optional>
#include <string>
#include <vector>

#include "shardwise.pb.h"  // IWYU pragma: export
#include "shardwise/infer/plan_source.h"
#include "shardwise/infer/strategy_filter.h"
#include "shardwise/io/document.h"

namespace shardwise {

template <typename T>
using Repeated = google::protobuf::RepeatedPtrField<T>;

// `result`, with any error led by the path of the part that was read.
template <typename T>
absl::StatusOr<T> At(absl::string_view path, absl::StatusOr<T> result) {
  if (!result.ok()) return WithContext(result.status(), path);
  return result;
}

template <typename Range, typename Field>
void Fill(const Range& range, Field* field) {
  field->Add(range.begin(), range.end());
}

template <typename Field>
auto ToVector(const Field& field) {
  return std::vector<typename Field::value_type>(field.begin(), field.end());
}

void Write(const Mesh& mesh, proto::Mesh* message);
void Write(const std::vector<int>& axes, proto::Axes* message);
// With its mesh only if that is not `home`, the document's.
void Write(const TensorSpec& spec, const Mesh& home, proto::Tensor* message);
void Write(const Specs& specs, const Mesh& home,
           Repeated<proto::Operand>* message);
void Write(const Attrs& attrs, Repeated<proto::Attr>* message);
void Write(const CostModel& cost, proto::CostModel* message);
// Without its place, which plans and dumps give in their own ways.
void Write(const GraphFact& fact, proto::GraphTensor* message);
void Write(const StrategyFilter& filter, proto::Filter* message);
void Write(const Planning& planning, proto::Plan* message);

// For any message with a dims_mapping, a partial and a reduce.
template <typename Message>
void WriteMapping(const Layout& layout, Message* message) {
  proto::DimsMapping* mapping = message->mutable_dims_mapping();
  for (int d = 0; d < layout.num_dims; ++d) {
    Write(layout.dims[d].ToVector(), mapping->add_list());
  }
  Write(layout.partial.ToVector(), message->mutable_partial());
  if (!layout.partial.empty()) {
    message->set_reduce(std::string(Name(layout.reduce)));
  }
}

// The same, or placements for what those cannot say.
template <typename Message>
void WriteLayout(const DistAttr& attr, Message* message) {
  if (attr.layout().IsPlain()) return WriteMapping(attr.layout(), message);
  Fill(attr.placements(), message->mutable_placements()->mutable_one_or_list());
}

absl::StatusOr<Mesh> Read(const proto::Mesh& message);
absl::StatusOr<Mesh> Read(const proto::MeshForm& message);
absl::StatusOr<std::vector<int>> Read(const proto::Axes& message,
                                      const Mesh& mesh);
// A shape or a dtype that is left out is that of `model`, if there is one.
absl::StatusOr<TensorSpec> Read(const proto::Tensor& message, const Mesh& home,
                                const TensorSpec* model = nullptr);
// `path` names the list in errors.
absl::StatusOr<Specs> Read(const Repeated<proto::Operand>& message,
                           const Mesh& mesh, absl::string_view path);
Attrs Read(const Repeated<proto::Attr>& message);
absl::StatusOr<CostModel> Read(const proto::CostModel& message,
                               const Mesh& mesh);
absl::StatusOr<StrategyFilter> Read(const proto::Filter& message,
                                    const Mesh& mesh);

// Null if Autoshard did not make it.
absl::StatusOr<std::shared_ptr<const Planning>> ReadPlanning(
    const proto::Plan& message);

// The field `cost` of any message that has one.
template <typename Message>
absl::StatusOr<std::optional<CostModel>> ReadCost(const Message& message,
                                                  const Mesh& mesh) {
  if (!message.has_cost()) return std::nullopt;
  return At("cost", Read(message.cost(), mesh));
}

// For FromDocument: checks the kind, runs `read`, and locates any error.
template <typename Reader>
auto ReadAs(const Document& document, absl::string_view kind, Reader read)
    -> decltype(read(document.message())) {
  SW_RETURN_IF_ERROR(document.Expect(kind));
  auto result = read(document.message());
  if (!result.ok()) return document.Locate(result.status());
  return result;
}

}  // namespace shardwise

#endif  // SHARDWISE_IO_MESSAGES_H_
