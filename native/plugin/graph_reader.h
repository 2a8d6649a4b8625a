// Turns ONNX Runtime's objects into the plain tuples that qnn_ep/ir/source/reading.py reads.
#pragma once

#include "plugin/ort.h"
#include "plugin/python.h"

namespace qnn_ep {

// (name, is subgraph, model path, opsets, inputs, outputs, values, nodes), where a value is
// (name, element type, shape, tensor) and a node is
// (name, op, domain, version, provider, inputs, outputs, implicit inputs, attributes).
// Constants are views, which are valid until the calling callback returns.
py::tuple read_graph(const OrtGraph* graph);

// (name, input names, output names)
py::tuple read_signature(const OrtNode* node);

// (element type, shape, memoryview), or None for what is not a numeric tensor.
py::object view_tensor(const OrtValue* value);

}  // namespace qnn_ep
