#include <deque>

#include "bindings/bindings.h"
#include "plugin/cpu_step.h"
#include "plugin/python_steps.h"
#include "run/graph_steps.h"
#include "run/monitor.h"
#include "run/moves.h"

namespace qnn_ep {
namespace {

// A run that does not come from ONNX Runtime. Both lists are in the order of the ports' indices.
py::list run_on_buffers(Program& program, const py::list& inputs) {
  std::deque<Bytes> buffers;
  std::vector<const void*> arguments(inputs.size());
  for (const Port& port : program.inputs()) {
    const std::string_view bytes = buffers.emplace_back(inputs[port.index]).view();
    if (bytes.size() != port.view().bytes()) {
      throw std::logic_error(port.label + " has another size than the graph was built for");
    }
    arguments[port.index] = bytes.data();
  }
  py::list outputs(program.outputs().size());
  std::vector<void*> results(program.outputs().size());
  for (const Port& port : program.outputs()) {
    const py::bytearray buffer(nullptr, port.view().bytes());
    results.at(port.index) = PyByteArray_AsString(buffer.ptr());
    outputs[port.index] = buffer;
  }
  {
    const py::gil_scoped_release no_gil;
    program.run(arguments.data(), results.data());
  }
  return outputs;
}

void bind_steps(py::module_& module) {
  using Slots = std::vector<Slot>;
  using AnyStep = std::shared_ptr<Step>;
  py::class_<Step, AnyStep>(module, "Step", FreedWithoutGil())
      .def_static("gather", gather_step)
      .def_static("concat", concat_step)
      .def_static("scatter", scatter_step)
      .def_static("unbound", unbound_step)
      .def_static("cpu", cpu_step, WithoutGil())
      .def_static("sizes", sizes_step, WithoutGil())
      .def_static("graph",
                  [](std::shared_ptr<Program> program, Slots inputs, Slots outputs,
                     bool may_overwrite_inputs) -> AnyStep {
                    return std::make_shared<GraphStep>(program, inputs, outputs,
                                                       may_overwrite_inputs);
                  })
      .def_static("guarded",
                  [](Steps steps, std::shared_ptr<Guard> guard, AnyStep in_doubt) -> AnyStep {
                    return std::make_shared<GuardedStep>(steps, guard, in_doubt);
                  })
      .def_static("constant",
                  [](const py::tuple& array, Slot slot) -> AnyStep {
                    return std::make_shared<ConstantStep>(TypedArray(array), slot);
                  })
      .def_static("python", [](py::object function, Slots inputs, Slots outputs) -> AnyStep {
        return std::make_shared<PythonStep>(function, inputs, outputs);
      });

  py::class_<Guard, std::shared_ptr<Guard>>(module, "Guard")
      .def(py::init<std::vector<Guard::Probe>, std::vector<std::vector<Guard::Range>>,
                    std::vector<Guard::Limit>, std::vector<Guard::Limit>, Guard::SpotCheck>());

  module.def("take_reading", [](const py::tuple& array, const std::string& rows) {
    const Reading found = take_reading(TypedArray(array).view(), rows);
    return std::tuple(found.flags, found.least, found.most, found.fingerprint);
  });

  py::class_<Accepted>(module, "Accepted")
      .def(py::init<Slot, int, std::vector<int64_t>, std::vector<int64_t>,
                    std::optional<std::string>>());

  py::class_<Runner, std::shared_ptr<Runner>>(module, "Runner", FreedWithoutGil())
      .def(py::init<size_t, std::vector<Accepted>, Steps, size_t, Slots>());

  py::class_<RunnerTable, std::shared_ptr<RunnerTable>>(module, "RunnerTable")
      .def(py::init<>())
      .def("put", &RunnerTable::put, WithoutGil())
      .def("remove", &RunnerTable::remove, WithoutGil())
      .def_property_readonly("keys", &RunnerTable::keys)
      .def_property_readonly("version", &RunnerTable::version);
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
      .def(py::init<std::shared_ptr<Graph>, std::vector<Port>, std::vector<Port>, Checks>())
      .def("run", run_on_buffers);

  bind_steps(module);

  py::class_<Monitor, std::shared_ptr<Monitor>>(module, "Monitor")
      .def(py::init<>())
      .def_property_readonly("runs", [](const Monitor& m) { return m.runs.load(); })
      .def("listen", [](Monitor& m, bool on) { m.listening = on; })
      .def("register_value", &Monitor::register_value)
      .def("release_when_idle", &Monitor::release_when_idle)
      .def("forget", &Monitor::forget);
}

}  // namespace qnn_ep
