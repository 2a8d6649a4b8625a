// Runs one partition for ONNX Runtime.
#pragma once

#include "plugin/ort.h"
#include "plugin/python.h"
#include "run/runner.h"

namespace qnn_ep {

class FusedNode : public OrtNodeComputeInfo {
 public:
  // `node` has a `table` and a `label`, and the methods `miss` and `failed`. Needs the GIL.
  explicit FusedNode(const py::object& node);

 private:
  void compute(OrtKernelContext* context);
  void run(Frame& frame, OrtKernelContext* context);

  const std::shared_ptr<RunnerTable> table_;
  const std::string label_;
  const PythonObject node_;
};

}  // namespace qnn_ep
