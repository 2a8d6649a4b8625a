// The extension module `qnn_ep._native`. Its Python signatures are in qnn_ep/_native.pyi.
#pragma once

#include <pybind11/stl.h>

#include "plugin/python.h"

namespace qnn_ep {

void bind_backend(py::module_& module);
void bind_run(py::module_& module);
void bind_weights(py::module_& module);

// Runs a destructor without the GIL: freeing a context can take long, or wait for a run.
using FreedWithoutGil = py::release_gil_before_calling_cpp_dtor;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

}  // namespace qnn_ep
