#include "plugin/ort.h"

#include <cstring>
#include <stdexcept>

namespace qnn_ep {
namespace {

template <class Function>
void load_slot(const void* table, size_t slot, Function*& function) {
  std::memcpy(&function, static_cast<const char*>(table) + slot * sizeof function, sizeof function);
}

const OrtApi* core_api = nullptr;

const void* table_OrtApi() { return core_api; }
const void* table_OrtEpApi() { return ort.GetEpApi(); }
const void* table_OrtModelEditorApi() { return ort.GetModelEditorApi(); }

}  // namespace

OrtFunctions ort;

OrtStatus* load_ort_functions(const OrtApiBase& base) noexcept {
  core_api = base.GetApi(kOrtApiVersion);
  if (!core_api) {
    load_slot(base.GetApi(1), 0, ort.CreateStatus);
    return ort.CreateStatus(ORT_FAIL, "qnn_ep needs ONNX Runtime 1.25.1 or later");
  }
#define ORT_FUNCTION(table, slot, result, name, args) load_slot(table_##table(), slot, ort.name);
#include "abi/ort_functions.def"
#undef ORT_FUNCTION
  return nullptr;
}

void check(OrtStatus* status) {
  if (!status) return;
  const Owned<OrtStatus> owned(status, ort.ReleaseStatus);
  throw std::runtime_error(ort.GetErrorMessage(status));
}

}  // namespace qnn_ep
