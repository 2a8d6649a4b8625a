/* Forwards every call to the library REAL, but finalizes and executes nothing. */
#include <dlfcn.h>
#include <string.h>

#include "abi/qnn_abi.h"

enum { INT32_TYPE = 0x32 };

int32_t last_token; /* For an output of one int32, which tells the host where a cache ends. */

static QnnInterface_t ours;

static Qnn_ErrorHandle_t finalize(Qnn_GraphHandle_t graph, Qnn_ProfileHandle_t profile,
                                  Qnn_SignalHandle_t signal) {
  return 0;
}

static Qnn_ErrorHandle_t execute(Qnn_GraphHandle_t graph, const Qnn_Tensor_t* inputs,
                                 uint32_t input_count, Qnn_Tensor_t* outputs, uint32_t output_count,
                                 Qnn_ProfileHandle_t profile, Qnn_SignalHandle_t signal) {
  for (uint32_t i = 0; i < output_count; ++i) {
    const Qnn_ClientBuffer_t buffer = outputs[i].v1.clientBuf;
    if (outputs[i].v1.dataType == INT32_TYPE && buffer.dataSize == sizeof last_token) {
      memcpy(buffer.data, &last_token, sizeof last_token);
    }
  }
  return 0;
}

Qnn_ErrorHandle_t QnnInterface_getProviders(const QnnInterface_t*** providers, uint32_t* count) {
  static const QnnInterface_t* list[] = {&ours};
  Qnn_ErrorHandle_t (*get)(const QnnInterface_t***, uint32_t*);
  *(void**)&get = dlsym(dlopen(REAL, RTLD_NOW), "QnnInterface_getProviders");
  const Qnn_ErrorHandle_t status = get(providers, count);
  ours = *(*providers)[0];
  ours.functions.graphFinalize = finalize;
  ours.functions.graphExecute = execute;
  *providers = list;
  *count = 1;
  return status;
}
