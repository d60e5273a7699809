// Documents, dumps and pictures. shardwise/_documents.py is their public face.
#include "python/bindings/convert.h"
#include "shardwise/io/cluster_document.h"
#include "shardwise/io/dump.h"
#include "shardwise/io/graph_document.h"
#include "shardwise/io/picture.h"
#include "shardwise/io/reader.h"
#include "shardwise/verify/report_document.h"

namespace shardwise::python {
namespace {

// The kinds of document that stand for a class of the package.
struct Kind {
  absl::string_view name;
  std::optional<Document> (*write)(py::handle);
  py::object (*read)(const Document&);
};

template <typename T>
Kind KindOf(absl::string_view name) {
  return {name,
          [](py::handle value) -> std::optional<Document> {
            if (!py::isinstance<T>(value)) return std::nullopt;
            return ToDocument(value.cast<const T&>());
          },
          [](const Document& document) {
            return py::cast(Unwrap(FromDocument<T>(document)));
          }};
}

const Kind kKinds[] = {
    KindOf<Mesh>("mesh"),
    KindOf<DistAttr>("dist_attr"),
    KindOf<TensorSpec>("tensor_spec"),
    KindOf<Graph>("graph"),
    KindOf<Plan>("plan"),
    KindOf<Report>("report"),
    KindOf<Cluster>("cluster"),
    KindOf<Estimate>("estimate"),
};

Document DocumentOf(py::handle value) {
  for (const Kind& kind : kKinds) {
    if (auto document = kind.write(value)) return *std::move(document);
  }
  RaiseWrongType("the value",
                 "a Mesh, DistAttr, TensorSpec, request (a dict), Graph, Plan, "
                 "Report, Dump, Cluster or Estimate",
                 value);
}

// A request or a dump stays a document: checked, and in its plain form.
py::object ValueOf(const Document& document) {
  for (const Kind& kind : kKinds) {
    if (document.kind() == kind.name) return kind.read(document);
  }
  if (document.kind() == "dump") {
    return py::cast(Unwrap(FromDocument<Dump>(document)).document);
  }
  if (document.kind() == "error") return py::cast(document);
  return py::cast(ToDocument(Unwrap(FromDocument<Request>(document))));
}

// Each item is a document, or the exception that says why it is none.
py::tuple ReadPiece(DocumentReader& reader, const py::bytes& piece, bool last) {
  const std::string_view bytes = piece;
  const Documents documents =
      Unwrap(reader.Read({bytes.data(), bytes.size()}, last));
  py::list items;
  for (const absl::StatusOr<Document>& item : documents.items) {
    try {
      items.append(Unwrap(item));
    } catch (const py::error_already_set& error) {
      items.append(error.value());
    }
  }
  return py::make_tuple(items, documents.is_array);
}

Plan PlanOf(const Document& document) {
  if (document.kind() == "plan") return Unwrap(FromDocument<Plan>(document));
  absl::StatusOr<Plan> plan;
  if (document.kind() == "graph") {
    const Graph graph = Unwrap(FromDocument<Graph>(document));
    plan = LongCall([&] { return Propagate(graph); });
  } else {
    const Request request = Unwrap(FromDocument<Request>(document));
    plan = LongCall([&] { return Infer(request); });
  }
  Check(document.Locate(plan.status()));
  return *std::move(plan);
}

py::tuple ClaimOf(const Document& document) {
  const Request request = Unwrap(FromDocument<Request>(document));
  return py::make_tuple(request.op, request.inputs, request.outputs,
                        FromAttrs(request.attrs));
}

Document DumpOf(const std::vector<Document>& documents, bool even_only,
                bool partial_inputs, bool all_axis_orders, py::handle axes,
                py::handle cost) {
  std::vector<DumpCall> calls;
  DumpOptions options{{even_only, partial_inputs, all_axis_orders}};
  for (const Document& document : documents) {
    const Plan plan = PlanOf(document);
    if (calls.empty()) {
      options.cost = ToCostModel(cost, &plan.mesh());
      if (!axes.is_none()) {
        options.filter.axes = ToAxes(axes, plan.mesh(), "an entry of axes");
      }
    }
    if (document.kind() != "request") {
      for (DumpCall& call : CallsOf(plan)) calls.push_back(std::move(call));
    } else {
      calls.push_back({Unwrap(FromDocument<Request>(document))});
    }
  }
  return Unwrap(LongCall([&] { return MakeDump(calls, options); })).document;
}

py::tuple PictureOf(py::handle subject) {
  const Picture picture =
      py::isinstance<Plan>(subject)
          ? Show(subject.cast<const Plan&>())
          : Show(ToInstance<TensorSpec>(subject, "show: the subject",
                                        "a TensorSpec, a Plan or a request"));
  return py::make_tuple(picture.text, picture.svg);
}

py::tuple SignatureOf(py::handle name) {
  const OpDef& op = *Unwrap(FindOp(ToText(name, "op")));
  py::list attrs;
  for (const AttrDef& def : op.attrs) {
    attrs.append(
        py::make_tuple(def.name, def.fallback, def.required, def.choices));
  }
  return py::make_tuple(op.inputs, op.outputs, attrs);
}

}  // namespace

void BindIo(py::module_& module) {
  py::enum_<Format>(module, "Format")
      .value("json", Format::kJson)
      .value("jsonl", Format::kJsonLines)
      .value("binary", Format::kBinary);
  py::class_<Document>(module, "Document")
      .def_static("of", &DocumentOf)
      .def_static("join", &Document::List)
      .def_static("error",
                  [](const std::string& text) { return Document::Error(text); })
      .def_property_readonly("kind", &Document::kind)
      .def_property_readonly("origin", &Document::origin)
      .def("with_origin", &Document::WithOrigin)
      .def("serialize",
           [](const Document& self, Format format) {
             return py::bytes(Unwrap(self.Serialize(format)));
           })
      .def("value", &ValueOf)
      .def("plan", &PlanOf)
      .def("claim", &ClaimOf);
  py::class_<DocumentReader>(module, "DocumentReader")
      .def(py::init([](const py::bytes& name) {
        return DocumentReader(std::string(name));
      }))
      .def("read", &ReadPiece);
  module.attr("FORMAT_VERSION") = kFormatVersion;
  module.attr("MAX_DOCUMENT_BYTES") = kMaxDocumentBytes;
  module.def("format_of",
             [](const py::bytes& path) { return FormatOf(std::string(path)); });
  module.def("make_dump", &DumpOf);
  module.def("draw", &PictureOf);
  module.def("signature", &SignatureOf);
  module.def("json_schema", &JsonSchema);
}

}  // namespace shardwise::python
