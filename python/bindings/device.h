// Devices as Python sees them, and devices written in Python.
#ifndef PYTHON_BINDINGS_DEVICE_H_
#define PYTHON_BINDINGS_DEVICE_H_

#include "python/bindings/bindings.h"
#include "shardwise/exec/communicator.h"

namespace shardwise::python {

// From a device's name or a shardwise.Device.
Backend ToBackend(py::handle device);

// The _frameworks.device.Shard that holds the buffer's tensor, or None for a
// buffer of any other device. The caller holds the GIL.
py::object ShardOf(const BufferPtr& buffer);
BufferPtr BufferOf(py::handle shard);

// As pairs of a start and an end.
py::list FromIndices(const Indices& indices);

}  // namespace shardwise::python

#endif  // PYTHON_BINDINGS_DEVICE_H_
