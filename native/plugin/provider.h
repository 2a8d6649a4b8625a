// The provider of one session. Its decisions are made by qnn_ep/provider/session.py.
#pragma once

#include "plugin/added_initializers.h"
#include "plugin/ort.h"
#include "plugin/python.h"
#include "run/monitor.h"

namespace qnn_ep {

constexpr const char* kProviderName = "PyQnnExecutionProvider";

class Provider : public OrtEp {
 public:
  static std::unique_ptr<Provider> open(const OrtSessionOptions* options);
  Provider(const py::object& session, const OrtSessionOptions* options);
  ~Provider();

 private:
  void claim_or_fail_later(const OrtGraph* graph, OrtEpGraphSupportInfo* support);
  void claim(const OrtGraph* graph, OrtEpGraphSupportInfo* support);
  void compile(const OrtNode** fused, size_t count, OrtNodeComputeInfo** kernels,
               OrtNode** context_nodes);
  void apply_run_option(const OrtRunOptions* options, const char* key);
  void apply_option(const char* key, const char* value);
  void notify(const char* method);

  const AddedInitializers added_;
  const std::shared_ptr<Monitor> monitor_;
  const std::string compatibility_;
  const PythonObject session_;
  std::string failure_;
};

}  // namespace qnn_ep
