#include "plugin/provider.h"

#include <limits>

#include "plugin/fused_node.h"
#include "plugin/graph_reader.h"

namespace qnn_ep {
namespace {

Provider& provider(OrtEp* ep) { return *static_cast<Provider*>(ep); }

py::dict read_config(const OrtSessionOptions* options) {
  const Owned<OrtKeyValuePairs> pairs(get(ort.GetSessionOptionsConfigEntries, options),
                                      ort.ReleaseKeyValuePairs);
  const char* const* keys = nullptr;
  const char* const* values = nullptr;
  size_t count = 0;
  ort.GetKeyValuePairs(pairs.get(), &keys, &values, &count);
  py::dict config;
  for (size_t i = 0; i < count; ++i) config[decode(keys[i])] = decode(values[i]);
  return config;
}

// `value` is an int or bytes.
OrtOpAttr* create_attribute(const std::string& name, py::handle value) {
  OrtOpAttr* attribute = nullptr;
  if (py::isinstance<py::int_>(value)) {
    const auto number = value.cast<int64_t>();
    check(ort.CreateOpAttr(name.c_str(), &number, 1, ORT_OP_ATTR_INT, &attribute));
  } else {
    const auto bytes = value.cast<std::string_view>();
    if (bytes.size() > static_cast<size_t>(std::numeric_limits<int>::max())) {
      throw std::length_error("an ONNX attribute cannot hold 2 GiB");
    }
    check(ort.CreateOpAttr(name.c_str(), bytes.data(), static_cast<int>(bytes.size()),
                           ORT_OP_ATTR_STRING, &attribute));
  }
  return attribute;
}

std::vector<const char*> c_strings(const py::list& names) {
  std::vector<const char*> pointers;
  for (const py::handle name : names) pointers.push_back(name.cast<std::string_view>().data());
  return pointers;
}

// `record` is (name, inputs, outputs, attributes).
OrtNode* create_context_node(const py::tuple& record) {
  const py::dict values = record[3];
  // CreateNode nulls the attributes that it takes over.
  struct Attributes : std::vector<OrtOpAttr*> {
    ~Attributes() {
      for (OrtOpAttr* attribute : *this) ort.ReleaseOpAttr(attribute);
    }
  } attributes;
  attributes.reserve(values.size());
  for (const auto& [name, value] : values) {
    attributes.push_back(create_attribute(name.cast<std::string>(), value));
  }
  const auto name = record[0].cast<std::string>();
  const auto inputs = c_strings(record[1]), outputs = c_strings(record[2]);
  OrtNode* node = nullptr;
  check(ort.CreateNode("EPContext", "com.microsoft", name.c_str(), inputs.data(), inputs.size(),
                       outputs.data(), outputs.size(), attributes.data(), attributes.size(),
                       &node));
  return node;
}

}  // namespace

std::unique_ptr<Provider> Provider::open(const OrtSessionOptions* options) {
  return with_python([&] {
    const auto open = py::module_::import("qnn_ep.provider.watch").attr("open_session");
    return std::make_unique<Provider>(open(read_config(options)), options);
  });
}

Provider::Provider(const py::object& session, const OrtSessionOptions* options)
    : added_(options),
      monitor_(session.attr("monitor").cast<std::shared_ptr<Monitor>>()),
      compatibility_(session.attr("compatibility").cast<std::string>()),
      session_(session) {
  GetCompiledModelCompatibilityInfo = [](OrtEp* ep, const OrtGraph*) {
    return provider(ep).compatibility_.c_str();
  };
  GetName = [](const OrtEp*) { return kProviderName; };
  GetCapability = [](OrtEp* ep, const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
    return guarded([&] { provider(ep).claim_or_fail_later(graph, support); });
  };
  Compile = [](OrtEp* ep, const OrtGraph**, const OrtNode** fused, size_t count,
               OrtNodeComputeInfo** kernels, OrtNode** context_nodes) {
    return guarded(
        [&] { with_python([&] { provider(ep).compile(fused, count, kernels, context_nodes); }); });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** kernels, size_t count) {
    for (size_t i = 0; i < count; ++i) delete static_cast<FusedNode*>(kernels[i]);
  };
  SetDynamicOptions = [](OrtEp* ep, const char* const* keys, const char* const* values, size_t n) {
    return guarded([&] {
      for (size_t i = 0; i < n; ++i) provider(ep).apply_option(keys[i], values[i]);
    });
  };
  OnRunStart = [](OrtEp* ep, const OrtRunOptions* options) {
    return guarded([&] {
      provider(ep).apply_run_option(options, "qnn.htp_perf_mode");
      provider(ep).apply_run_option(options, "qnn.rpc_control_latency");
      provider(ep).monitor_->begin_run();
      provider(ep).notify("run_started");
    });
  };
  OnRunEnd = [](OrtEp* ep, const OrtRunOptions* options, bool) {
    return guarded([&] {
      provider(ep).monitor_->end_run();
      provider(ep).apply_run_option(options, "qnn.htp_perf_mode_post_run");
      provider(ep).notify("run_ended");
    });
  };
}

Provider::~Provider() {
  if (!python_is_usable()) return;
  const py::gil_scoped_acquire gil;
  // A session is often dropped while an exception is on its way up.
  const py::error_scope pending;
  try {
    session_.call("close");
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("closing a qnn_ep session");
  }
}

// ONNX Runtime only logs an error from GetCapability and goes on with the CPU. It does raise one
// from Compile, so after a failure one node is claimed, in order to be asked to compile.
void Provider::claim_or_fail_later(const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
  try {
    if (failure_.empty()) return with_python([&] { claim(graph, support); });
  } catch (const std::exception& error) {
    failure_ = error.what();
  }
  for (const OrtNode* node : get_all(ort.Graph_GetNumNodes, ort.Graph_GetNodes, graph)) {
    const char* owner = get(ort.Node_GetEpName, node);
    if (owner && *owner) continue;
    const OrtNodeFusionOptions options;
    return check(ort.EpGraphSupportInfo_AddNodesToFuse(support, &node, 1, &options));
  }
}

void Provider::claim(const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
  const auto nodes = get_all(ort.Graph_GetNumNodes, ort.Graph_GetNodes, graph);
  const py::cpp_function find_replaced([this](const py::list& given) {
    std::vector<std::string> names;
    for (const py::handle name : given) names.push_back(name.cast<std::string>());
    py::list found;
    for (const std::string& name : added_.among(names)) found.append(decode(name));
    return found;
  });
  for (const py::handle claim : session_.call("claim", read_graph(graph), find_replaced)) {
    const auto [indices, keeps_constants] = claim.cast<std::pair<py::list, bool>>();
    std::vector<const OrtNode*> group;
    for (const py::handle index : indices) group.push_back(nodes.at(index.cast<size_t>()));
    OrtNodeFusionOptions options;
    options.drop_constant_initializers = !keeps_constants;
    check(ort.EpGraphSupportInfo_AddNodesToFuse(support, group.data(), group.size(), &options));
  }
}

void Provider::compile(const OrtNode** fused, size_t count, OrtNodeComputeInfo** kernels,
                       OrtNode** context_nodes) {
  if (!failure_.empty()) throw std::runtime_error(failure_);
  py::list signatures;
  for (size_t i = 0; i < count; ++i) signatures.append(read_signature(fused[i]));
  const py::list compiled = session_.call("compile", signatures);

  std::vector<std::unique_ptr<FusedNode>> nodes;
  for (size_t i = 0; i < count; ++i) {
    const auto [partition, stored] = compiled[i].cast<std::pair<py::object, py::object>>();
    nodes.push_back(std::make_unique<FusedNode>(partition));
    if (context_nodes && !stored.is_none()) context_nodes[i] = create_context_node(stored);
  }
  for (size_t i = 0; i < count; ++i) kernels[i] = nodes[i].release();
}

void Provider::apply_run_option(const OrtRunOptions* options, const char* key) {
  if (const char* value = options ? ort.GetRunConfigEntry(options, key) : nullptr) {
    apply_option(key, value);
  }
}

void Provider::apply_option(const char* key, const char* value) {
  refuse_forked_child();
  try {
    if (monitor_->apply(key, value)) return;
    with_python([&] { session_.call("register_option", decode(key), decode(value)); });
    monitor_->apply(key, value);
  } catch (const CallError& error) {
    throw std::runtime_error(std::string("qnn_ep: ") + key + ": " + error.what() +
                             " failed with error " + std::to_string(error.status));
  }
}

void Provider::notify(const char* method) {
  if (monitor_->listening.load(std::memory_order_relaxed) && python_is_usable()) {
    with_python([&] { session_.call(method); });
  }
}

}  // namespace qnn_ep
