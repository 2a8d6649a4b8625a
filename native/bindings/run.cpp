#include "bindings/bindings.h"
#include "run/kernel.h"
#include "run/monitor.h"

namespace qnn_ep {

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
                    Checks>());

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
