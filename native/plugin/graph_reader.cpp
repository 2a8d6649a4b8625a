#include "plugin/graph_reader.h"

#include <unordered_set>

namespace qnn_ep {
namespace {

using Values = std::vector<const OrtValueInfo*>;

py::str text(const char* value) { return decode(value ? value : ""); }

Values inputs_of(const OrtNode* node) {
  return get_all(ort.Node_GetNumInputs, ort.Node_GetInputs, node);
}

Values outputs_of(const OrtNode* node) {
  return get_all(ort.Node_GetNumOutputs, ort.Node_GetOutputs, node);
}

// An absent optional input or output has an empty name.
py::tuple names_of(const Values& values) {
  py::tuple names(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    names[i] = text(values[i] ? get(ort.GetValueInfoName, values[i]) : "");
  }
  return names;
}

// A dimension is a size, or else a symbol's name, which may be empty.
py::object read_shape(const OrtTensorTypeAndShapeInfo* info) {
  if (!ort.TensorTypeAndShape_HasShape(info)) return py::none();
  const size_t rank = get(ort.GetDimensionsCount, info);
  std::vector<int64_t> sizes(rank);
  std::vector<const char*> symbols(rank);
  check(ort.GetDimensions(info, sizes.data(), rank));
  check(ort.GetSymbolicDimensions(info, symbols.data(), rank));
  py::tuple shape(rank);
  for (size_t i = 0; i < rank; ++i) {
    shape[i] = sizes[i] >= 0 ? py::object(py::int_(sizes[i])) : py::object(text(symbols[i]));
  }
  return std::move(shape);
}

py::tuple read_value(const OrtValueInfo* value, const char* name) {
  const OrtTypeInfo* type = nullptr;
  const Owned<OrtStatus> untyped(ort.GetValueInfoTypeInfo(value, &type), ort.ReleaseStatus);
  const auto* tensor = type ? get(ort.CastTypeInfoToTensorInfo, type) : nullptr;
  if (!tensor) return py::make_tuple(text(name), 0, py::none(), py::none());

  py::object data = py::none();
  if (get(ort.ValueInfo_IsConstantInitializer, value)) {
    data = view_tensor(get(ort.ValueInfo_GetInitializerValue, value));
  }
  return py::make_tuple(text(name), static_cast<int>(get(ort.GetTensorElementType, tensor)),
                        read_shape(tensor), data);
}

// Read straight into the bytes object: an embedded context binary can be large.
py::bytes read_bytes(const OrtOpAttr* attribute, OrtOpAttrType type) {
  size_t size = 0;
  const Owned<OrtStatus> too_small(ort.ReadOpAttr(attribute, type, nullptr, 0, &size),
                                   ort.ReleaseStatus);
  py::bytes data(nullptr, size);
  if (size) check(ort.ReadOpAttr(attribute, type, PyBytes_AsString(data.ptr()), size, &size));
  return data;
}

py::object read_tensor_attribute(const OrtOpAttr* attribute) {
  const Owned<OrtValue> value(get(ort.OpAttr_GetTensorAttributeAsOrtValue, attribute),
                              ort.ReleaseValue);
  const py::object view = view_tensor(value.get());
  if (view.is_none()) return view;
  const py::tuple parts = view;
  return py::make_tuple(parts[0], parts[1], parts[2].attr("tobytes")());
}

py::object read_subgraph(const OrtNode* node, std::string_view attribute) {
  const size_t count = get(ort.Node_GetNumSubgraphs, node);
  std::vector<const OrtGraph*> graphs(count);
  std::vector<const char*> names(count);
  check(ort.Node_GetSubgraphs(node, graphs.data(), count, names.data()));
  for (size_t i = 0; i < count; ++i) {
    if (attribute == names[i]) return read_graph(graphs[i]);
  }
  return py::none();
}

// Each is (name, type, payload); the payload is None for a type that ORT does not hand out.
py::list read_attributes(const OrtNode* node) {
  py::list attributes;
  for (const OrtOpAttr* attribute :
       get_all(ort.Node_GetNumAttributes, ort.Node_GetAttributes, node)) {
    const char* name = get(ort.OpAttr_GetName, attribute);
    OrtOpAttrType type{};
    const Owned<OrtStatus> unknown(ort.OpAttr_GetType(attribute, &type), ort.ReleaseStatus);
    py::object payload = py::none();
    if (type == ORT_OP_ATTR_TENSOR) {
      payload = read_tensor_attribute(attribute);
    } else if (type == ORT_OP_ATTR_GRAPH) {
      payload = read_subgraph(node, name);
    } else if (type >= ORT_OP_ATTR_INT && type <= ORT_OP_ATTR_STRINGS) {
      payload = read_bytes(attribute, type);
    }
    attributes.append(py::make_tuple(text(name), static_cast<int>(type), payload));
  }
  return attributes;
}

py::dict read_opsets(const OrtGraph* graph) {
  const size_t count = get(ort.Graph_GetNumOperatorSets, graph);
  std::vector<const char*> domains(count);
  std::vector<int64_t> versions(count);
  check(ort.Graph_GetOperatorSets(graph, domains.data(), versions.data(), count));
  py::dict opsets;
  for (size_t i = 0; i < count; ++i) opsets[text(domains[i])] = versions[i];
  return opsets;
}

}  // namespace

py::object view_tensor(const OrtValue* value) {
  if (!value) return py::none();
  ONNXTensorElementDataType type{};
  const int64_t* dimensions = nullptr;
  size_t rank = 0;
  check(ort.GetTensorElementTypeAndShapeDataReference(value, &type, &dimensions, &rank));
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) return py::none();
  py::tuple shape(rank);
  for (size_t i = 0; i < rank; ++i) shape[i] = dimensions[i];
  const auto size = static_cast<py::ssize_t>(get(ort.GetTensorSizeInBytes, value));
  const void* data = size ? get(ort.GetTensorData, value) : "";
  return py::make_tuple(static_cast<int>(type), shape, py::memoryview::from_memory(data, size));
}

py::tuple read_signature(const OrtNode* node) {
  return py::make_tuple(text(get(ort.Node_GetName, node)), names_of(inputs_of(node)),
                        names_of(outputs_of(node)));
}

py::tuple read_graph(const OrtGraph* graph) {
  py::list values, nodes;
  std::unordered_set<std::string_view> seen;
  const auto collect = [&](const Values& listed) {
    for (const OrtValueInfo* value : listed) {
      const char* name = value ? get(ort.GetValueInfoName, value) : "";
      if (*name && seen.insert(name).second) values.append(read_value(value, name));
    }
    return names_of(listed);
  };

  const py::tuple inputs = collect(get_all(ort.Graph_GetNumInputs, ort.Graph_GetInputs, graph));
  for (const OrtNode* node : get_all(ort.Graph_GetNumNodes, ort.Graph_GetNodes, graph)) {
    nodes.append(py::make_tuple(
        text(get(ort.Node_GetName, node)), text(get(ort.Node_GetOperatorType, node)),
        text(get(ort.Node_GetDomain, node)), get(ort.Node_GetSinceVersion, node),
        text(get(ort.Node_GetEpName, node)), collect(inputs_of(node)), collect(outputs_of(node)),
        collect(get_all(ort.Node_GetNumImplicitInputs, ort.Node_GetImplicitInputs, node)),
        read_attributes(node)));
  }
  const py::tuple outputs = collect(get_all(ort.Graph_GetNumOutputs, ort.Graph_GetOutputs, graph));
  const OrtPathChar* path = get(ort.Graph_GetModelPath, graph);
  return py::make_tuple(text(get(ort.Graph_GetName, graph)),
                        get(ort.Graph_GetParentNode, graph) != nullptr,
                        py::bytes(path ? platform::to_utf8(path) : ""), read_opsets(graph), inputs,
                        outputs, values, nodes);
}

}  // namespace qnn_ep
