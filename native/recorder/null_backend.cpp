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

// A quantized zero is the zero point, so that dequantizing it gives zero too.
void write_zeros(const Qnn_TensorV1_t& tensor, const Qnn_ClientBuffer_t& buffer) {
  std::memset(buffer.data, 0, buffer.dataSize);
  const Qnn_QuantizeParams_t& q = tensor.quantizeParams;
  const uint32_t family = tensor.dataType >> 8, width = tensor.dataType & 0xFF;
  if ((family != 3 && family != 4) || q.encodingDefinition != QNN_DEFINITION_DEFINED ||
      q.quantizationEncoding != QNN_QUANTIZATION_ENCODING_SCALE_OFFSET)
    return;
  const int64_t zero_point = -int64_t{q.scaleOffsetEncoding.offset};
  const size_t size = width == 0x32 ? 4 : width == 0x16 ? 2 : 1;
  for (size_t at = 0; at + size <= buffer.dataSize; at += size) {
    std::memcpy(static_cast<char*>(buffer.data) + at, &zero_point, size);
  }
}

Status execute(void*, const Qnn_Tensor_t*, uint32_t, Qnn_Tensor_t* outputs, uint32_t count, void*,
               void*) {
  for (uint32_t i = 0; outputs && i < count; ++i) {
    if (const Qnn_ClientBuffer_t* buffer = client_buffer(outputs[i]))
      write_zeros(outputs[i].v1, *buffer);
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
