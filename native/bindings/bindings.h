// The extension module `qnn_ep._native`. Its Python signatures are in qnn_ep/_native.pyi.
#pragma once

#include <pybind11/stl.h>

#include "plugin/python.h"

namespace qnn_ep {

void bind_backend(py::module_& module);
void bind_run(py::module_& module);
void bind_weights(py::module_& module);

// The bytes of a contiguous Python buffer, which stay put while this lives.
class Bytes {
 public:
  explicit Bytes(const py::object& source) {
    if (!source.is_none() && PyObject_GetBuffer(source.ptr(), &buffer_, PyBUF_SIMPLE) != 0) {
      throw py::error_already_set();
    }
  }
  ~Bytes() { PyBuffer_Release(&buffer_); }
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;

  std::string_view view() const {
    return {static_cast<const char*>(buffer_.buf), static_cast<size_t>(buffer_.len)};
  }

 private:
  Py_buffer buffer_{};
};

// Runs a destructor without the GIL: freeing a context can take long, or wait for a run.
using FreedWithoutGil = py::release_gil_before_calling_cpp_dtor;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

}  // namespace qnn_ep
