// Compiles only if our declarations agree with ONNX Runtime's headers.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "abi/ort_abi.h"

// In this file, the names in the lists stand for the real types.
using OrtPathChar = ORTCHAR_T;

template <class Actual, class Declared>
constexpr bool kCallableAs = std::is_convertible_v<Actual, Declared*>;

#define ORT_FUNCTION(table, slot, result, name, args)                             \
  static_assert(offsetof(table, name) == slot * sizeof(void*), "slot of " #name); \
  static_assert(kCallableAs<decltype(table::name), result args>, "type of " #name);
#include "abi/ort_functions.def"

#define SAME_OFFSET(owner, name) \
  static_assert(offsetof(owner, name) == offsetof(qnn_ep::owner, name), "offset of " #name);
#define SAME_CALLBACK(owner, result, name, args) \
  SAME_OFFSET(owner, name)                       \
  static_assert(kCallableAs<decltype(owner::name), result args>, "type of " #name);
ORT_EP_FACTORY_CALLBACKS(SAME_CALLBACK, SAME_OFFSET)
ORT_EP_CALLBACKS(SAME_CALLBACK, SAME_OFFSET)
ORT_COMPUTE_INFO_CALLBACKS(SAME_CALLBACK, SAME_OFFSET)
ORT_ALLOCATOR_CALLBACKS(SAME_CALLBACK, SAME_OFFSET)
SAME_OFFSET(OrtApiBase, GetApi)
SAME_OFFSET(OrtNodeFusionOptions, drop_constant_initializers)

#define SAME_VALUE(name, value) static_assert(name == value, "value of " #name);
ORT_ERROR_CODES(SAME_VALUE)
ORT_DEVICE_TYPES(SAME_VALUE)
ORT_ATTRIBUTE_TYPES(SAME_VALUE)
ORT_ELEMENT_TYPES(SAME_VALUE)
ORT_ALLOCATOR_TYPES(SAME_VALUE)
ORT_MEMORY_TYPES(SAME_VALUE)
ORT_MEMORY_DEVICE_TYPES(SAME_VALUE)
ORT_DEVICE_MEMORY_TYPES(SAME_VALUE)
ORT_COMPATIBILITIES(SAME_VALUE)
ORT_LOGGING_LEVELS(SAME_VALUE)
ORT_OPTIMIZATION_LEVELS(SAME_VALUE)

static_assert(ORT_API_VERSION >= qnn_ep::kOrtApiVersion);
static_assert(sizeof(OrtEpFactory) <= sizeof(qnn_ep::OrtEpFactory));
static_assert(sizeof(OrtEp) <= sizeof(qnn_ep::OrtEp));
static_assert(sizeof(OrtNodeComputeInfo) <= sizeof(qnn_ep::OrtNodeComputeInfo));
