// Runs one partition for ONNX Runtime.
#pragma once

#include "plugin/ort.h"
#include "plugin/python.h"
#include "run/kernel.h"

namespace qnn_ep {

class FusedNode : public OrtNodeComputeInfo {
 public:
  // `partition` has a `kernel`, and the methods `miss`, `failed` and `is_exact`. Needs the GIL.
  explicit FusedNode(const py::object& partition);

 private:
  void compute(OrtKernelContext* context);
  // Has Python compile for these inputs. Null if it wrote the outputs in some other way.
  std::shared_ptr<Program> handle_miss(OrtKernelContext* context, size_t input_count);

  const std::shared_ptr<Kernel> kernel_;
  const PythonObject partition_;
};

}  // namespace qnn_ep
