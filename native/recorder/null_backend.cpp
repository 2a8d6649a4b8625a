#include <atomic>
#include <cstring>

#include "recorder/channel.h"

namespace qnn_ep::recorder {
namespace {

std::atomic<uint32_t> last_number{0};

// What an argument receives, by its type. In the functions that use these, `void**` is a new
// handle.
template <class Argument>
void fill(Argument) {}
void fill(void** handle) {
  if (handle) *handle = reinterpret_cast<void*>(uintptr_t{++last_number});
}
void fill(Qnn_Tensor_t* tensor) {
  if (tensor) tensor->v1.id = ++last_number;
}
void fill(uint32_t* count) {
  if (count) *count = 0;
}
void fill(uint64_t* size) {
  if (size) *size = 0;
}
void fill(const char** text) {
  if (text) *text = "";
}

template <class... Arguments>
Status succeed(Arguments... arguments) {
  (fill(arguments), ...);
  return QNN_SUCCESS;
}

template <class... Arguments>
Status unsupported(Arguments...) {
  return QNN_COMMON_ERROR_NOT_SUPPORTED;
}

Status execute(void*, const Qnn_Tensor_t*, uint32_t, Qnn_Tensor_t* outputs, uint32_t count, void*,
               void*) {
  for (uint32_t i = 0; outputs && i < count; ++i) {
    if (const Qnn_ClientBuffer_t* buffer = client_buffer(outputs[i]))
      std::memset(buffer->data, 0, buffer->dataSize);
  }
  return QNN_SUCCESS;
}

QnnEp_Functions_t make_functions() {
  QnnEp_Functions_t functions;
#define QNN_EP_SUCCEED(name, parameters) functions.name = succeed;
  QNN_EP_FUNCTIONS(QNN_EP_SUCCEED)
#undef QNN_EP_SUCCEED
  functions.graphExecute = execute;
  // These would have to invent a structure or a callback, which the client would then trust.
  functions.backendGetApiVersion = unsupported;
  functions.backendGetProperty = unsupported;
  functions.contextCreateFromBinaryListAsync = unsupported;
  functions.contextGetProperty = unsupported;
  functions.deviceGetInfo = unsupported;
  functions.deviceGetInfrastructure = unsupported;
  functions.deviceGetPlatformInfo = unsupported;
  functions.graphExecuteAsync = unsupported;
  functions.graphGetProperty = unsupported;
  functions.graphPrepareExecutionEnvironment = unsupported;
  return functions;
}

}  // namespace

const QnnEp_Functions_t& null_backend() {
  static const QnnEp_Functions_t functions = make_functions();
  return functions;
}

}  // namespace qnn_ep::recorder
