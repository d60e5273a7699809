#include "shardwise/io/document.h"

#include <cmath>

#include "absl/strings/match.h"
#include "google/protobuf/descriptor.h"
#include "shardwise.pb.h"
#include "shardwise/io/mapping.h"
#include "shardwise/io/reader.h"

namespace shardwise {
namespace {

// The tag of format_version, with which every binary document starts.
constexpr char kBinaryStart = '\x08';

const google::protobuf::OneofDescriptor& Content() {
  return *proto::Document::descriptor()->oneof_decl(0);
}

const FieldDescriptor* KindOf(const proto::Document& message) {
  return proto::Document::GetReflection()->GetOneofFieldDescriptor(message,
                                                                   &Content());
}

std::string Within(absl::string_view name, absl::string_view place) {
  return absl::StrCat(name, name.empty() ? "" : ": ", place);
}

absl::Status Named(const absl::Status& status, absl::string_view name) {
  return name.empty() ? status : WithContext(status, name);
}

absl::Status CheckVersion(int64_t version) {
  if (version > kFormatVersion) {
    return Invalid("format_version ", version,
                   " is newer than this release, which reads up to "
                   "format_version ",
                   kFormatVersion, "; upgrade Shardwise");
  }
  if (version >= 1) return absl::OkStatus();
  return Invalid("format_version must be a whole number from 1 to ",
                 kFormatVersion);
}

Json DocumentJson(const proto::Document& message) {
  if (message.has_list()) {
    Json::Array array;
    for (const proto::Document& item : message.list().list()) {
      array.push_back(DocumentJson(item));
    }
    return {std::move(array)};
  }
  const FieldDescriptor* kind = KindOf(message);
  Json json =
      ToJson(proto::Document::GetReflection()->GetMessage(message, kind));
  auto& object = std::get<Json::Object>(json.value);
  object.insert(object.begin(), {{"format_version", {int64_t{kFormatVersion}}},
                                 {"kind", {std::string(kind->name())}}});
  return json;
}

// The version is checked first, since a newer one may have keys of its own.
absl::StatusOr<const FieldDescriptor*> ReadHeader(const Json& json) {
  if (json.As<Json::Object>() == nullptr) {
    return WrongType(
        R"(a document is an object, such as {"op": ..., "inputs": ...})");
  }
  if (const Json* version = json.Find("format_version")) {
    const auto* integer = version->As<int64_t>();
    const auto* real = version->As<double>();
    // 1.0 is 1, as programs without integers write it.
    const bool whole = real != nullptr && *real == std::round(*real) &&
                       std::abs(*real) < 0x1p31;
    SW_RETURN_IF_ERROR(CheckVersion(integer != nullptr ? *integer
                                    : whole            ? std::llround(*real)
                                                       : 0));
  }
  const Json* kind = json.Find("kind");
  const auto* given = kind != nullptr ? kind->As<std::string>() : nullptr;
  const auto has = [&](const char* key) { return json.Find(key) != nullptr; };
  const char* implied = has("preset") || has("flops") || has("memory")
                            ? "cluster"
                        : has("nodes") ? "graph"
                                       : "request";
  const std::string name = kind == nullptr    ? implied
                           : given != nullptr ? *given
                                              : JsonText(*kind);
  std::vector<std::string> kinds;
  for (int i = 0; i < Content().field_count(); ++i) {
    const FieldDescriptor* field = Content().field(i);
    if (IsList(*field->message_type())) continue;
    if (field->name() == name) return field;
    kinds.emplace_back(field->name());
  }
  return UnknownName("kind", name, kinds);
}

// `item` says which of an array it is, where the line does not.
absl::StatusOr<Document> ReadJson(Json json, absl::string_view name,
                                  absl::string_view item = "") {
  const std::string source =
      item.empty() ? std::string(name) : Within(name, item);
  std::string origin = json.line == 0
                           ? source
                           : Within(source, absl::StrCat("line ", json.line));
  const absl::StatusOr<const FieldDescriptor*> kind = ReadHeader(json);
  if (!kind.ok()) return Named(kind.status(), origin);
  std::erase_if(std::get<Json::Object>(json.value), [](const auto& member) {
    return member.key == "format_version" || member.key == "kind";
  });
  proto::Document message;
  Message& content =
      *proto::Document::GetReflection()->MutableMessage(&message, *kind);
  SW_RETURN_IF_ERROR(Named(FromJson(json, content), source));
  return Document(std::move(message), std::move(origin));
}

absl::StatusOr<Document> ReadBinary(proto::Document message,
                                    std::string origin) {
  SW_RETURN_IF_ERROR(Named(CheckVersion(message.format_version()), origin));
  if (KindOf(message) == nullptr || message.has_list()) {
    return Named(Invalid("the binary document holds nothing that this release "
                         "knows; it may be cut short"),
                 origin);
  }
  SW_RETURN_IF_ERROR(Named(CheckFields(message), origin));
  return Document(std::move(message), std::move(origin));
}

absl::StatusOr<Documents> ParseBinary(absl::string_view bytes,
                                      absl::string_view name) {
  proto::Document message;
  const bool parsed =
      message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
  SW_RETURN_IF_ERROR(Named(CheckVersion(message.format_version()), name));
  if (!parsed) {
    return Named(Invalid("the binary document is damaged or cut short"), name);
  }
  if (!message.has_list()) {
    return Documents{{ReadBinary(std::move(message), std::string(name))}};
  }
  // Each item answers for itself, so that a bad one does not hide the others.
  google::protobuf::RepeatedPtrField<proto::Document> items;
  items.Swap(message.mutable_list()->mutable_list());
  SW_RETURN_IF_ERROR(Named(CheckFields(message), name));
  Documents documents{.is_array = true};
  for (proto::Document& item : items) {
    documents.items.push_back(ReadBinary(
        std::move(item),
        Within(name, absl::StrCat("item ", documents.items.size() + 1))));
  }
  return documents;
}

}  // namespace

Format FormatOf(absl::string_view path) {
  for (absl::string_view suffix : {".pb", ".binpb", ".bin"}) {
    if (absl::EndsWithIgnoreCase(path, suffix)) return Format::kBinary;
  }
  for (absl::string_view suffix : {".jsonl", ".ndjson"}) {
    if (absl::EndsWithIgnoreCase(path, suffix)) return Format::kJsonLines;
  }
  return Format::kJson;
}

Document::Document(proto::Document message, std::string origin)
    : origin_(std::move(origin)) {
  message.set_format_version(kFormatVersion);
  message_ = std::make_shared<const proto::Document>(std::move(message));
}

Document Document::List(const std::vector<Document>& documents) {
  proto::Document message;
  proto::Documents& list = *message.mutable_list();
  for (const Document& item : documents) *list.add_list() = item.message();
  return Document(std::move(message));
}

Document Document::Error(absl::string_view message) {
  proto::Document error;
  error.mutable_error()->set_error(std::string(message));
  return Document(std::move(error));
}

std::string Document::kind() const {
  return std::string(KindOf(*message_)->name());
}

absl::StatusOr<std::string> Document::Serialize(Format format) const {
  std::string bytes;
  if (format == Format::kBinary) {
    bytes = message_->SerializeAsString();
  } else if (format == Format::kJsonLines && message_->has_list()) {
    for (const proto::Document& item : message_->list().list()) {
      absl::StrAppend(&bytes, JsonText(DocumentJson(item)), "\n");
    }
  } else {
    bytes = JsonText(DocumentJson(*message_), format == Format::kJson) + "\n";
  }
  if (bytes.size() <= kMaxDocumentBytes) return bytes;
  return TooLarge("the ", kind(), " takes ", bytes.size() >> 20,
                  " MiB, past the size limit of ", kMaxDocumentBytes >> 20,
                  " MiB; use filters, or the binary format");
}

absl::Status Document::Locate(const absl::Status& status) const {
  return Named(status, origin_);
}

absl::Status Document::Expect(absl::string_view wanted) const {
  if (kind() == wanted) return absl::OkStatus();
  return Locate(Invalid("this is a document of kind '", kind(), "', where a ",
                        wanted, " is needed"));
}

absl::StatusOr<Documents> DocumentReader::ReadText(bool last) {
  const bool first = !values_.started;
  SW_RETURN_IF_ERROR(Named(
      cleaner_.Add(std::exchange(bytes_, {}), last, values_.text), name_));
  if (!std::exchange(is_text_, true) && last && name_.empty() &&
      !absl::StrContains(values_.text, '\n')) {
    values_.line = 0;
  }
  std::vector<absl::StatusOr<Json>> values = values_.Take(last);
  if (first && last && values.empty()) {
    return Named(Invalid("there is no document: the input is empty"), name_);
  }
  Documents documents;
  auto* array = first && values.size() == 1 && values[0].ok()
                    ? std::get_if<Json::Array>(&values[0]->value)
                    : nullptr;
  if (array != nullptr) {
    documents.is_array = true;
    for (size_t i = 0; i < array->size(); ++i) {
      documents.items.push_back(ReadJson(std::move((*array)[i]), name_,
                                         absl::StrCat("item ", i + 1)));
    }
    return documents;
  }
  for (absl::StatusOr<Json>& value : values) {
    documents.items.push_back(value.ok() ? ReadJson(*std::move(value), name_)
                                         : Named(value.status(), name_));
  }
  return documents;
}

absl::StatusOr<Documents> DocumentReader::Read(absl::string_view piece,
                                               bool last) {
  const size_t unfinished = cleaner_.held() + values_.text.size();
  if (unfinished + bytes_.size() + piece.size() > kMaxDocumentBytes) {
    return Named(TooLarge("the input is past the size limit of ",
                          kMaxDocumentBytes >> 20, " MiB; split it"),
                 name_);
  }
  absl::StrAppend(&bytes_, piece);
  if (!is_text_ && !bytes_.empty() && bytes_[0] == kBinaryStart) {
    return last ? ParseBinary(bytes_, name_) : Documents();
  }
  // A long document is tried again only once it has doubled.
  return last || bytes_.size() > unfinished ? ReadText(last) : Documents();
}

absl::StatusOr<Documents> ParseDocuments(absl::string_view bytes,
                                         absl::string_view name) {
  return DocumentReader(name).Read(bytes, /*last=*/true);
}

absl::StatusOr<Document> ParseDocument(absl::string_view bytes,
                                       absl::string_view name) {
  SW_ASSIGN_OR_RETURN(Documents documents, ParseDocuments(bytes, name));
  for (const auto& item : documents.items) SW_RETURN_IF_ERROR(item.status());
  if (documents.items.size() == 1) return std::move(documents.items[0]);
  return Named(Invalid("there are ", documents.items.size(),
                       " documents, where one is needed"),
               Printable(name));
}

}  // namespace shardwise
