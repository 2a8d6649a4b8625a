// The types of ONNX Runtime's plugin interface, API version 24.
#pragma once

#include <cstddef>
#include <cstdint>

#include "abi/ort_structs.def"
#include "platform.h"

namespace qnn_ep {

constexpr uint32_t kOrtApiVersion = 24;
using OrtPathChar = platform::PathChar;

struct OrtAllocator;
struct OrtApi;
struct OrtDataTransferImpl;
struct OrtEnv;
struct OrtEp;
struct OrtEpApi;
struct OrtEpDevice;
struct OrtEpGraphSupportInfo;
struct OrtGraph;
struct OrtHardwareDevice;
struct OrtKernelContext;
struct OrtKeyValuePairs;
struct OrtLogger;
struct OrtMemoryInfo;
struct OrtModelEditorApi;
struct OrtNode;
struct OrtNodeComputeContext;
struct OrtNodeComputeInfo;
struct OrtOpAttr;
struct OrtRunOptions;
struct OrtSession;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtTypeInfo;
struct OrtValue;
struct OrtValueInfo;

#define ORT_ENUMERATOR(name, value) name = value,
enum OrtErrorCode : int { ORT_ERROR_CODES(ORT_ENUMERATOR) };
enum OrtHardwareDeviceType : int { ORT_DEVICE_TYPES(ORT_ENUMERATOR) };
enum OrtOpAttrType : int { ORT_ATTRIBUTE_TYPES(ORT_ENUMERATOR) };
enum ONNXTensorElementDataType : int { ORT_ELEMENT_TYPES(ORT_ENUMERATOR) };
enum OrtAllocatorType : int { ORT_ALLOCATOR_TYPES(ORT_ENUMERATOR) };
enum OrtMemType : int { ORT_MEMORY_TYPES(ORT_ENUMERATOR) };
enum OrtMemoryInfoDeviceType : int { ORT_MEMORY_DEVICE_TYPES(ORT_ENUMERATOR) };
enum OrtDeviceMemoryType : int { ORT_DEVICE_MEMORY_TYPES(ORT_ENUMERATOR) };
enum OrtCompiledModelCompatibility : int { ORT_COMPATIBILITIES(ORT_ENUMERATOR) };
enum OrtLoggingLevel : int { ORT_LOGGING_LEVELS(ORT_ENUMERATOR) };
enum GraphOptimizationLevel : int { ORT_OPTIMIZATION_LEVELS(ORT_ENUMERATOR) };
#undef ORT_ENUMERATOR

struct OrtApiBase {
  const OrtApi* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct OrtNodeFusionOptions {
  uint32_t ort_version_supported = kOrtApiVersion;
  bool drop_constant_initializers = true;
  void* later_fields[8] = {};
};

// A newer runtime may look for callbacks that were added since, and must find them null.
#define ORT_CALLBACK(owner, result, name, args) result(*name) args = nullptr;
#define ORT_UNUSED(owner, name) void* name = nullptr;
#define ORT_CALLBACK_STRUCT(name, callbacks)                       \
  struct name {                                                    \
    uint32_t ort_version_supported = kOrtApiVersion;               \
    callbacks(ORT_CALLBACK, ORT_UNUSED) void* later_ones[64] = {}; \
  }
ORT_CALLBACK_STRUCT(OrtEpFactory, ORT_EP_FACTORY_CALLBACKS);
ORT_CALLBACK_STRUCT(OrtEp, ORT_EP_CALLBACKS);
ORT_CALLBACK_STRUCT(OrtNodeComputeInfo, ORT_COMPUTE_INFO_CALLBACKS);
ORT_CALLBACK_STRUCT(OrtAllocator, ORT_ALLOCATOR_CALLBACKS);
#undef ORT_CALLBACK_STRUCT
#undef ORT_UNUSED
#undef ORT_CALLBACK

}  // namespace qnn_ep
