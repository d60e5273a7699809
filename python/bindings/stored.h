// Pickles a value as its binary document, which every later release opens.
#ifndef PYTHON_BINDINGS_STORED_H_
#define PYTHON_BINDINGS_STORED_H_

#include "python/bindings/errors.h"
#include "shardwise/io/cluster_document.h"
#include "shardwise/io/graph_document.h"

namespace shardwise::python {

template <typename T>
void DefineStoredPickle(py::class_<T>& type) {
  type.def(py::pickle(
      [](const T& self) {
        return py::bytes(Unwrap(ToDocument(self).Serialize(Format::kBinary)));
      },
      [](const py::bytes& state) {
        return Unwrap(
            FromDocument<T>(Unwrap(ParseDocument(std::string(state)))));
      }));
}

}  // namespace shardwise::python

#endif  // PYTHON_BINDINGS_STORED_H_
