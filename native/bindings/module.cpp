#include "backend/objects.h"
#include "bindings/bindings.h"
#include "plugin/provider.h"

PYBIND11_MODULE(_native, module) {
  module.attr("PROVIDER_NAME") = qnn_ep::kProviderName;
  module.attr("VERSION") = QNN_EP_VERSION;
  module.def("release_free_memory", qnn_ep::platform::release_free_memory, qnn_ep::WithoutGil());
  module.def("has_npu_file", qnn_ep::platform::has_npu_file);
  module.def("is_forked_child", qnn_ep::platform::is_forked_child);
  module.def("refuse_forked_child", qnn_ep::refuse_forked_child);
  if (qnn_ep::platform::kMustFreeHandlesAtExit) Py_AtExit(qnn_ep::free_open_handles);
  qnn_ep::bind_backend(module);
  qnn_ep::bind_run(module);
  qnn_ep::bind_weights(module);
}
