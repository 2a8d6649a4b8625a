// The steps that hold Python objects.
#pragma once

#include <pybind11/numpy.h>

#include <cstring>

#include "plugin/python.h"
#include "run/runner.h"

namespace qnn_ep {

// As `read_value` in qnn_ep/ir/source/reading.py takes a tensor. It is valid during the run.
inline py::tuple to_python(const View& tensor) {
  py::tuple shape(tensor.rank);
  for (size_t i = 0; i < tensor.rank; ++i) shape[i] = tensor.dimensions[i];
  const auto size = static_cast<py::ssize_t>(tensor.bytes());
  const py::object data =
      size ? py::object(py::memoryview::from_memory(tensor.data, size)) : py::object(py::bytes());
  return py::make_tuple(tensor.element_type, shape, data);
}

// A contiguous array with ONNX's number for its type.
class TypedArray {
 public:
  explicit TypedArray(py::handle pair)
      : type_(pair[py::int_(0)].cast<int>()),
        array_(py::array::ensure(pair[py::int_(1)], py::array::c_style)),
        shape_(array_.shape(), array_.shape() + array_.ndim()) {
    if (view().bytes() != static_cast<size_t>(array_.nbytes())) {
      throw std::logic_error("an array has another type than was said");
    }
  }
  View view() const { return {type_, shape_.data(), shape_.size(), array_.data()}; }
  const py::array& array() const { return array_; }

 private:
  int type_;
  py::array array_;
  std::vector<int64_t> shape_;
};

// Puts an array into a slot. Only making and freeing the step take the GIL.
class ConstantStep : public Step {
 public:
  ConstantStep(const TypedArray& given, Slot slot)
      : owner_(given.array()),
        view_(given.view()),
        shape_(view_.dimensions, view_.dimensions + view_.rank),
        slot_(slot) {
    view_.dimensions = shape_.data();
  }

  bool run(Frame& frame) const override {
    frame.slots[slot_] = view_;
    return true;
  }

 private:
  const PythonObject owner_;
  View view_;
  const std::vector<int64_t> shape_;
  const Slot slot_;
};

// Calls `function` with a list of tensors, for a list of (type, array). With None it turns the
// run down, once it has put another runner into the table.
class PythonStep : public Step {
 public:
  PythonStep(py::object function, std::vector<Slot> inputs, std::vector<Slot> outputs)
      : function_(std::move(function)), inputs_(std::move(inputs)), outputs_(std::move(outputs)) {}

  bool run(Frame& frame) const override {
    return with_python([&] {
      py::list tensors;
      for (const Slot slot : inputs_) tensors.append(to_python(frame.slots[slot]));
      const py::object answer = function_.call("__call__", tensors);
      if (answer.is_none()) return false;
      const py::list results = answer;
      for (size_t i = 0; i < outputs_.size(); ++i) {
        const TypedArray result(results[i]);
        const View view = result.view();
        void* data = frame.allocate(outputs_[i], view);
        if (view.bytes()) std::memcpy(data, view.data, view.bytes());
      }
      return true;
    });
  }

 private:
  const PythonObject function_;
  const std::vector<Slot> inputs_, outputs_;
};

}  // namespace qnn_ep
