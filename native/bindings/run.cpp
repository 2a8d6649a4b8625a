#include <deque>

#include "bindings/bindings.h"
#include "run/kernel.h"
#include "run/monitor.h"

namespace qnn_ep {
namespace {

size_t byte_count(const Port& port) { return element_count(port) * element_size(port.type); }

// A run that does not come from ONNX Runtime. Both lists are in the order of the ports' indices.
py::list run_on_buffers(Program& program, const py::list& inputs) {
  std::deque<Bytes> buffers;
  std::vector<Argument> arguments(inputs.size());
  for (const Port& port : program.inputs()) {
    const std::string_view bytes = buffers.emplace_back(inputs[port.index]).view();
    if (bytes.size() != byte_count(port)) {
      throw std::logic_error(port.label + " has another size than the graph was built for");
    }
    arguments[port.index] = {static_cast<int>(port.type), port.shape.data(), port.shape.size(),
                             bytes.data()};
  }
  py::list outputs(program.outputs().size());
  std::vector<void*> results;
  for (const Port& port : program.outputs()) {
    const py::bytearray buffer(nullptr, byte_count(port));
    results.push_back(PyByteArray_AsString(buffer.ptr()));
    outputs[port.index] = buffer;
  }
  {
    const py::gil_scoped_release no_gil;
    program.run(arguments, results);
  }
  return outputs;
}

}  // namespace

void bind_run(py::module_& module) {
  py::class_<Port>(module, "Port")
      .def(py::init([](size_t index, std::string label, std::vector<int64_t> shape, int type,
                       int stored_type, std::shared_ptr<Tensor> tensor,
                       std::optional<std::string> fixed) {
        return Port{index,
                    std::move(label),
                    std::move(shape),
                    static_cast<ElementType>(type),
                    static_cast<ElementType>(stored_type),
                    std::move(tensor),
                    std::move(fixed)};
      }));

  py::class_<Checks>(module, "Checks")
      .def(py::init<bool, bool, bool, bool>(), py::arg("int32_range"), py::arg("saturation"),
           py::arg("half_range"), py::arg("quiet_log"));

  py::class_<Program, std::shared_ptr<Program>>(module, "Program", FreedWithoutGil())
      .def(py::init<std::string, std::shared_ptr<Graph>, std::vector<Port>, std::vector<Port>,
                    Checks>())
      .def("run", run_on_buffers);

  py::class_<Kernel, std::shared_ptr<Kernel>>(module, "Kernel")
      .def(py::init<>())
      .def_property("programs", &Kernel::programs, &Kernel::set_programs);

  py::class_<Monitor, std::shared_ptr<Monitor>>(module, "Monitor")
      .def(py::init<>())
      .def_property_readonly("runs", [](const Monitor& m) { return m.runs.load(); })
      .def("listen", [](Monitor& m, bool on) { m.listening = on; })
      .def("register_value", &Monitor::register_value)
      .def("forget", &Monitor::forget);
}

}  // namespace qnn_ep
