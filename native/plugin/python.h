// Entering Python from ONNX Runtime, whose callbacks come with or without the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace qnn_ep {

namespace py = pybind11;

inline bool python_is_usable() noexcept {
#if PY_VERSION_HEX >= 0x030D0000
  return Py_IsInitialized() && !Py_IsFinalizing();
#else
  return Py_IsInitialized() && !_Py_IsFinalizing();
#endif
}

// Names and log lines need not be valid UTF-8.
inline py::str decode(std::string_view text) {
  PyObject* result =
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace");
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::str>(result);
}

struct PythonError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Runs `body` with the GIL. A Python exception leaves as a C++ one that holds no Python object.
template <class Body>
auto with_python(Body&& body) {
  if (!python_is_usable()) {
    throw std::runtime_error("qnn_ep needs a running Python interpreter in this process");
  }
  const py::gil_scoped_acquire gil;
  try {
    return body();
  } catch (const py::error_already_set& error) {
    if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
    py::module_::import("qnn_ep.provider.watch").attr("report")(error.value());
    const auto type = error.type().attr("__name__").cast<std::string>();
    throw PythonError(
        "qnn_ep: " + type + ": " +
        py::str(error.value()).attr("encode")("utf-8", "backslashreplace").cast<std::string>());
  }
}

// A reference that can be dropped on any thread, and at interpreter shutdown, when it is leaked.
class PythonObject {
 public:
  explicit PythonObject(py::object object) : object_(object.release()) {}
  PythonObject(const PythonObject&) = delete;
  PythonObject& operator=(const PythonObject&) = delete;
  ~PythonObject() {
    if (!python_is_usable()) return;
    const py::gil_scoped_acquire gil;
    object_.dec_ref();
  }

  // Needs the GIL.
  template <class... Args>
  py::object call(const char* method, Args&&... args) const {
    return object_.attr(method)(std::forward<Args>(args)...);
  }

 private:
  py::handle object_;
};

}  // namespace qnn_ep
