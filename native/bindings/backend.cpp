#include "backend/binary_info.h"
#include "backend/objects.h"
#include "backend/power.h"
#include "backend/shared_memory.h"
#include "bindings/bindings.h"

namespace qnn_ep {
namespace {

template <class T>
using Shared = py::class_<T, std::shared_ptr<T>>;

struct Library {
  const QnnInterface_t* provider;
  std::shared_ptr<PythonObject> owner;
};

py::tuple as_tuple(const Qnn_Version_t& v) { return py::make_tuple(v.major, v.minor, v.patch); }

void raise_call_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const CallError& error) {
    py::list log;
    for (const auto& line : error.log) log.append(decode(line));
    const py::object type = py::module_::import("qnn_ep.backend.status").attr("CallError");
    py::set_error(type, type(error.what(), error.status, log));
  }
}

void bind_library(py::module_& module) {
  py::class_<Library>(module, "Library")
      .def(py::init([](const std::string& path) { return Library{&load_provider(path), nullptr}; }))
      .def_static("from_provider",
                  [](uintptr_t address, const py::object& owner) {
                    return Library{reinterpret_cast<const QnnInterface_t*>(address),
                                   std::make_shared<PythonObject>(owner)};
                  })
      .def("chip_info", [](const Library& l) { return chip_info(*l.provider); })
      .def_property_readonly("backend_id", [](const Library& l) { return l.provider->backendId; })
      .def_property_readonly("build_id",
                             [](const Library& l) { return decode(build_id(*l.provider)); })
      .def_property_readonly(
          "api_version",
          [](const Library& l) { return as_tuple(l.provider->apiVersion.coreApiVersion); })
      .def_property_readonly("backend_version", [](const Library& l) {
        return as_tuple(l.provider->apiVersion.backendApiVersion);
      });

  module.def("take_log", [] {
    py::list lines;
    for (const LogLine& line : take_log()) {
      lines.append(py::make_tuple(line.level, decode(line.text)));
    }
    return lines;
  });
}

void bind_descriptors(py::module_& module) {
  py::class_<Quantization>(module, "Quantization")
      .def(py::init<std::vector<float>, std::vector<int32_t>, std::optional<int32_t>, uint32_t,
                    std::vector<uint32_t>, std::string>());

  Shared<Tensor>(module, "Tensor")
      .def(py::init<std::string, uint32_t, uint32_t, std::vector<uint32_t>,
                    std::optional<Quantization>>())
      .def("hold", &Tensor::hold)
      .def("borrow",
           [](Tensor& tensor, uintptr_t address, uint32_t size) {
             tensor.descriptor.v1.clientBuf = {reinterpret_cast<void*>(address), size};
           })
      .def_property_readonly("name", [](const Tensor& t) { return decode(t.descriptor.v1.name); })
      .def_property_readonly("data_type", [](const Tensor& t) { return t.descriptor.v1.dataType; })
      .def_property_readonly("shape", [](const Tensor& t) {
        const Qnn_TensorV1_t& body = t.descriptor.v1;
        return std::vector<uint32_t>(body.dimensions, body.dimensions + body.rank);
      });
}

void bind_backend_and_device(py::module_& module) {
  Shared<Backend>(module, "Backend", FreedWithoutGil())
      .def(py::init([](const Library& library, uint32_t log_level) {
        return std::make_shared<Backend>(*library.provider, library.owner, log_level);
      }))
      .def_readwrite("takes_turns", &Backend::takes_turns)
      .def("validate",
           [](const Backend& backend, const std::string& name, const std::string& package,
              const std::string& type, const Params& params, const Tensors& inputs,
              const Tensors& outputs) {
             backend.validate(OpConfig(name, package, type, params, inputs, outputs));
           })
      .def("set_log_level",
           [](const Backend& backend, uint32_t level) {
             if (backend.log.value) QNN_CALL(backend.api, logSetLogLevel, backend.log.value, level);
           })
      .def("register_op_package", [](const Backend& backend, const std::string& path,
                                     const std::string& symbol, const std::string& target) {
        QNN_CALL(backend.api, backendRegisterOpPackage, backend.handle.value, path.c_str(),
                 symbol.c_str(), target.empty() ? nullptr : target.c_str());
      });

  Shared<Device>(module, "Device", FreedWithoutGil())
      .def(py::init<std::shared_ptr<Backend>, const std::vector<Config>&>())
      .def_readwrite("uses_shared_memory", &Device::uses_shared_memory);
  module.def("has_shared_memory", shared_memory::is_available);

  Shared<PowerVote>(module, "PowerVote")
      .def(py::init<std::shared_ptr<Device>, uint32_t>())
      .def_readonly("id", &PowerVote::id)
      .def("set", &PowerVote::set, WithoutGil());
}

py::bytes context_binary(const Context& context) {
  uint64_t size = 0, written = 0;
  {
    const py::gil_scoped_release no_gil;
    size = context.binary_size();
  }
  py::bytes binary(nullptr, size);
  char* buffer = PyBytes_AsString(binary.ptr());
  {
    const py::gil_scoped_release no_gil;
    written = context.write_binary(buffer, size);
  }
  return written < size ? py::bytes(buffer, written) : binary;
}

void reload_on_restart(Context& context, const py::object& get_configs,
                       const py::object& read_binary) {
  context.on_restart = [get = std::make_shared<PythonObject>(get_configs),
                        read = std::make_shared<PythonObject>(read_binary)](Context& lost) {
    with_python([&] {
      const auto configs = get->call("__call__").cast<std::vector<Config>>();
      const Bytes binary(read->call("__call__"));
      const py::gil_scoped_release no_gil;
      lost.reload(configs, binary.view());
    });
  };
}

py::tuple describe_binary(const std::string& system_library, const py::object& binary) {
  const BinaryInfo info = read_binary_info(system_library, Bytes(binary).view());
  py::list graphs;
  for (const StoredGraph& graph : info.graphs) {
    graphs.append(py::make_tuple(decode(graph.name), graph.inputs, graph.outputs));
  }
  return py::make_tuple(info.backend_id, decode(info.build_id), graphs, info.spill_fill_bytes);
}

void bind_context_and_graph(py::module_& module) {
  Shared<Context>(module, "Context", FreedWithoutGil())
      .def(py::init([](std::shared_ptr<Device> device, const std::vector<Config>& configs,
                       const py::object& binary) {
        const Bytes bytes(binary);
        const py::gil_scoped_release no_gil;
        return std::make_shared<Context>(std::move(device), configs, bytes.view());
      }))
      .def("set_config",
           [](const Context& context, const std::vector<Config>& configs) {
             QNN_CALL(context.api, contextSetConfig, context.handle, ConfigList(configs).get());
           })
      .def_property_readonly("address",
                             [](const Context& c) { return reinterpret_cast<uintptr_t>(c.handle); })
      .def("reload_on_restart", reload_on_restart)
      .def("binary", context_binary);
  module.def("describe_binary", describe_binary);

  Shared<Graph>(module, "Graph", FreedWithoutGil())
      .def(py::init<std::shared_ptr<Context>, const std::string&, const std::vector<Config>&,
                    uint32_t, bool>())
      .def("add_tensor",
           [](Graph& graph, Tensor& tensor, const py::object& data) {
             graph.add_tensor(tensor, Bytes(data).view());
           })
      .def("add_node",
           [](Graph& graph, const std::string& name, const std::string& package,
              const std::string& type, const Params& params, const Tensors& inputs,
              const Tensors& outputs) {
             graph.add_node(OpConfig(name, package, type, params, inputs, outputs));
           })
      .def("finalize", &Graph::finalize, WithoutGil())
      .def("take_events", [](Graph& graph) {
        std::vector<ProfileEvent> taken;
        {
          const py::gil_scoped_release no_gil;
          taken = graph.take_events();
        }
        py::list events;
        for (const ProfileEvent& e : taken) {
          events.append(py::make_tuple(e.depth, e.type, e.unit, e.value, decode(e.identifier)));
        }
        return events;
      });
}

}  // namespace

void bind_backend(py::module_& module) {
  py::register_local_exception_translator(raise_call_error);
  bind_library(module);
  bind_descriptors(module);
  bind_backend_and_device(module);
  bind_context_and_graph(module);
}

}  // namespace qnn_ep
