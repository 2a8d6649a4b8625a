/* The binary interface of a QNN backend library, for 64-bit targets. Valid C11 and C++17.
 *
 * Type names, field names and field order are the published ones, because programs written by
 * Qualcomm's Saver name them and initialise them by position. Enumerations are plain 32-bit
 * integers, so that a value from a newer SDK passes through unharmed. */
#ifndef QNN_EP_QNN_ABI_H
#define QNN_EP_QNN_ABI_H

#include <assert.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Results and handles ---- */

typedef uint64_t Qnn_ErrorHandle_t; /* The error code is the low 16 bits. */
enum { QNN_SUCCESS = 0, QNN_COMMON_ERROR_NOT_SUPPORTED = 1000, QNN_COMMON_ERROR_GENERAL = 1100 };
enum { QNN_EP_UNDEFINED = 0x7FFFFFFF }; /* "No value", in every enumeration. */
enum { QNN_BACKEND_ID_SAVER = 2, QNN_BACKEND_ID_CPU = 3, QNN_BACKEND_ID_HTP = 6 };

typedef void *Qnn_BackendHandle_t, *Qnn_ContextHandle_t, *Qnn_DeviceHandle_t, *Qnn_GraphHandle_t;
typedef void *Qnn_LogHandle_t, *Qnn_MemHandle_t, *Qnn_ProfileHandle_t, *Qnn_SignalHandle_t;
typedef void* QnnDevice_Infrastructure_t;
typedef uint64_t Qnn_ContextBinarySize_t;
typedef uint32_t QnnProperty_Key_t;

typedef struct {
  uint32_t major, minor, patch;
} Qnn_Version_t;

typedef struct {
  Qnn_Version_t coreApiVersion, backendApiVersion;
} Qnn_ApiVersion_t;

/* ---- Quantization ---- */

typedef uint32_t Qnn_Definition_t, Qnn_QuantizationEncoding_t;
enum { QNN_DEFINITION_DEFINED = 1 };
enum {
  QNN_QUANTIZATION_ENCODING_SCALE_OFFSET,
  QNN_QUANTIZATION_ENCODING_AXIS_SCALE_OFFSET,
  QNN_QUANTIZATION_ENCODING_BW_SCALE_OFFSET,
  QNN_QUANTIZATION_ENCODING_BW_AXIS_SCALE_OFFSET,
  QNN_QUANTIZATION_ENCODING_BLOCK,
  QNN_QUANTIZATION_ENCODING_BLOCKWISE_EXPANSION,
  QNN_QUANTIZATION_ENCODING_BW_FLOAT_BLOCK = 11
};

typedef struct {
  float scale;
  int32_t offset; /* Minus the ONNX zero point. */
} Qnn_ScaleOffset_t;

typedef struct {
  int32_t axis;
  uint32_t numScaleOffsets;
  Qnn_ScaleOffset_t* scaleOffset;
} Qnn_AxisScaleOffset_t;

typedef struct {
  uint32_t bitwidth;
  float scale;
  int32_t offset;
} Qnn_BwScaleOffset_t;

typedef struct {
  uint32_t bitwidth;
  int32_t axis;
  uint32_t numElements;
  float* scales;
  int32_t* offsets; /* Null for all zeros. */
} Qnn_BwAxisScaleOffset_t;

typedef struct {
  uint32_t* blockSize;            /* One for each axis of the tensor. */
  Qnn_ScaleOffset_t* scaleOffset; /* One for each block. */
} Qnn_BlockEncoding_t;

typedef struct {
  float scale, offset; /* real = (stored + offset) * scale */
} Qnn_FloatScaleOffset_t;

typedef struct {
  uint32_t bitwidth;
  uint32_t* blockSize;                      /* One for each axis of the tensor. */
  Qnn_FloatScaleOffset_t* floatScaleOffset; /* One for each block. */
} Qnn_BwFloatBlockEncoding_t;

typedef uint32_t Qnn_BlockwiseExpansionBlockScaleStorageType_t; /* 0: 8 bits, 1: 16 bits. */
typedef struct {
  int32_t axis;
  Qnn_ScaleOffset_t* scaleOffsets;
  uint32_t numBlocksPerAxis, blockScaleBitwidth;
  Qnn_BlockwiseExpansionBlockScaleStorageType_t blockScaleStorageType;
  union {
    uint8_t* blocksScale8;
    uint16_t* blocksScale16;
  };
} Qnn_BlockwiseExpansion_t;

typedef struct {
  Qnn_Definition_t encodingDefinition;
  Qnn_QuantizationEncoding_t quantizationEncoding;
  union {
    Qnn_ScaleOffset_t scaleOffsetEncoding;
    Qnn_AxisScaleOffset_t axisScaleOffsetEncoding;
    Qnn_BwScaleOffset_t bwScaleOffsetEncoding;
    Qnn_BwAxisScaleOffset_t bwAxisScaleOffsetEncoding;
    Qnn_BlockEncoding_t blockEncoding;
    Qnn_BlockwiseExpansion_t* blockwiseExpansion;
    Qnn_BwFloatBlockEncoding_t bwFloatBlockEncoding;
  };
} Qnn_QuantizeParams_t;

/* ---- Tensors ---- */

/* High byte: 0 int, 1 uint, 2 float, 3 signed fixed point, 4 unsigned fixed point, 5 bool,
 * 6 string. The low byte is the number of bits in binary-coded decimal, so float32 is 0x0232. */
typedef uint32_t Qnn_DataType_t;
typedef uint32_t Qnn_TensorType_t, Qnn_TensorDataFormat_t, Qnn_TensorMemType_t, Qnn_TensorVersion_t;
enum {
  QNN_TENSOR_TYPE_APP_WRITE,
  QNN_TENSOR_TYPE_APP_READ,
  QNN_TENSOR_TYPE_APP_READWRITE,
  QNN_TENSOR_TYPE_NATIVE,
  QNN_TENSOR_TYPE_STATIC,
  QNN_TENSOR_TYPE_NULL
};
enum { QNN_TENSORMEMTYPE_RAW, QNN_TENSORMEMTYPE_MEMHANDLE };

typedef struct {
  void* data;
  uint32_t dataSize;
} Qnn_ClientBuffer_t;

typedef uint32_t Qnn_SparseLayoutType_t;
typedef struct {
  uint32_t numSpecifiedElements, numSparseDimensions;
} Qnn_SparseLayoutHybridCoo_t;

typedef struct {
  Qnn_SparseLayoutType_t type;
  union {
    Qnn_SparseLayoutHybridCoo_t hybridCoo;
  };
} Qnn_SparseParams_t;

#define QNN_EP_TENSOR_FIELDS           \
  uint32_t id;                         \
  const char* name;                    \
  Qnn_TensorType_t type;               \
  Qnn_TensorDataFormat_t dataFormat;   \
  Qnn_DataType_t dataType;             \
  Qnn_QuantizeParams_t quantizeParams; \
  uint32_t rank;                       \
  uint32_t* dimensions;                \
  Qnn_TensorMemType_t memType;         \
  union {                              \
    Qnn_ClientBuffer_t clientBuf;      \
    Qnn_MemHandle_t memHandle;         \
  };

typedef struct {
  QNN_EP_TENSOR_FIELDS
} Qnn_TensorV1_t;

/* Version 2 only appends, so `v1` reads the common part of either. */
typedef struct {
  QNN_EP_TENSOR_FIELDS
  uint8_t* isDynamicDimensions;
  Qnn_SparseParams_t sparseParams;
  uint8_t isProduced;
} Qnn_TensorV2_t;

typedef struct {
  Qnn_TensorVersion_t version;
  union {
    Qnn_TensorV1_t v1;
    Qnn_TensorV2_t v2;
  };
} Qnn_Tensor_t;

/* ---- Operations ---- */

typedef struct {
  Qnn_DataType_t dataType;
  union {
    uint64_t uint64Value;
    int64_t int64Value;
    uint32_t uint32Value;
    int32_t int32Value;
    uint16_t uint16Value;
    int16_t int16Value;
    uint8_t uint8Value, bool8Value;
    int8_t int8Value;
    float floatValue;
    double doubleValue;
    const char* stringValue;
  };
} Qnn_Scalar_t;

typedef uint32_t Qnn_ParamType_t, Qnn_OpConfigVersion_t;
enum { QNN_PARAMTYPE_SCALAR, QNN_PARAMTYPE_TENSOR };

typedef struct {
  Qnn_ParamType_t paramType;
  const char* name;
  union {
    Qnn_Scalar_t scalarParam;
    Qnn_Tensor_t tensorParam;
  };
} Qnn_Param_t;

typedef struct {
  const char *name, *packageName, *typeName;
  uint32_t numOfParams;
  Qnn_Param_t* params;
  uint32_t numOfInputs;
  Qnn_Tensor_t* inputTensors;
  uint32_t numOfOutputs;
  Qnn_Tensor_t* outputTensors;
} Qnn_OpConfigV1_t;

typedef struct {
  Qnn_OpConfigVersion_t version;
  union {
    Qnn_OpConfigV1_t v1;
  };
} Qnn_OpConfig_t;

typedef struct {
  const char *packageName, *name, *target;
} QnnBackend_OperationName_t;

/* ---- Configs: null-terminated arrays of pointers. Every kind has the same 16-byte layout. ---- */

typedef uint32_t Qnn_Priority_t;
enum { QNN_EP_CONFIG_OPTION_CUSTOM = 0, QNN_CONTEXT_CONFIG_OPTION_PRIORITY = 1 };

typedef struct {
  uint32_t option;
  union {
    void* customConfig;
    uint64_t payload;
    Qnn_Priority_t priority;
    uint64_t numMaxEvents;
    uint8_t enableOptrace;
  };
} QnnEp_Config_t;

typedef QnnEp_Config_t QnnBackend_Config_t, QnnContext_Config_t, QnnDevice_Config_t;
typedef QnnEp_Config_t QnnGraph_Config_t, QnnProfile_Config_t;

/* ---- Log and profile ---- */

typedef uint32_t QnnLog_Level_t;
enum {
  QNN_LOG_LEVEL_ERROR = 1,
  QNN_LOG_LEVEL_WARN,
  QNN_LOG_LEVEL_INFO,
  QNN_LOG_LEVEL_VERBOSE,
  QNN_LOG_LEVEL_DEBUG
};
typedef void (*QnnLog_Callback_t)(const char* format, QnnLog_Level_t, uint64_t time, va_list);

typedef uint32_t QnnProfile_Level_t;
typedef uint64_t QnnProfile_EventId_t;
typedef struct {
  uint32_t type, unit;
  uint64_t value;
  const char* identifier;
} QnnProfile_EventData_t;

/* ---- The function table ---- */

/* F(name, parameters), in slot order, up to the last slot of API 2.27. Later versions append. */
/* clang-format off */
#define QNN_EP_FUNCTIONS(F) \
  F(propertyHasCapability, (QnnProperty_Key_t)) \
  F(backendCreate, (Qnn_LogHandle_t, const QnnBackend_Config_t**, Qnn_BackendHandle_t*)) \
  F(backendSetConfig, (Qnn_BackendHandle_t, const QnnBackend_Config_t**)) \
  F(backendGetApiVersion, (Qnn_ApiVersion_t*)) \
  F(backendGetBuildId, (const char**)) \
  F(backendRegisterOpPackage, (Qnn_BackendHandle_t, const char* path, const char* symbol, const char* target)) \
  F(backendGetSupportedOperations, (Qnn_BackendHandle_t, uint32_t*, const QnnBackend_OperationName_t**)) \
  F(backendValidateOpConfig, (Qnn_BackendHandle_t, Qnn_OpConfig_t)) \
  F(backendFree, (Qnn_BackendHandle_t)) \
  F(contextCreate, (Qnn_BackendHandle_t, Qnn_DeviceHandle_t, const QnnContext_Config_t**, Qnn_ContextHandle_t*)) \
  F(contextSetConfig, (Qnn_ContextHandle_t, const QnnContext_Config_t**)) \
  F(contextGetBinarySize, (Qnn_ContextHandle_t, uint64_t*)) \
  F(contextGetBinary, (Qnn_ContextHandle_t, void*, uint64_t, uint64_t* written)) \
  F(contextCreateFromBinary, (Qnn_BackendHandle_t, Qnn_DeviceHandle_t, const QnnContext_Config_t**, const void*, uint64_t, Qnn_ContextHandle_t*, Qnn_ProfileHandle_t)) \
  F(contextFree, (Qnn_ContextHandle_t, Qnn_ProfileHandle_t)) \
  F(graphCreate, (Qnn_ContextHandle_t, const char*, const QnnGraph_Config_t**, Qnn_GraphHandle_t*)) \
  F(graphCreateSubgraph, (Qnn_GraphHandle_t, const char*, Qnn_GraphHandle_t*)) \
  F(graphSetConfig, (Qnn_GraphHandle_t, const QnnGraph_Config_t**)) \
  F(graphAddNode, (Qnn_GraphHandle_t, Qnn_OpConfig_t)) \
  F(graphFinalize, (Qnn_GraphHandle_t, Qnn_ProfileHandle_t, Qnn_SignalHandle_t)) \
  F(graphRetrieve, (Qnn_ContextHandle_t, const char*, Qnn_GraphHandle_t*)) \
  F(graphExecute, (Qnn_GraphHandle_t, const Qnn_Tensor_t*, uint32_t, Qnn_Tensor_t*, uint32_t, Qnn_ProfileHandle_t, Qnn_SignalHandle_t)) \
  F(graphExecuteAsync, (Qnn_GraphHandle_t, const Qnn_Tensor_t*, uint32_t, Qnn_Tensor_t*, uint32_t, Qnn_ProfileHandle_t, Qnn_SignalHandle_t, void* notify, void* argument)) \
  F(tensorCreateContextTensor, (Qnn_ContextHandle_t, Qnn_Tensor_t*)) \
  F(tensorCreateGraphTensor, (Qnn_GraphHandle_t, Qnn_Tensor_t*)) \
  F(logCreate, (QnnLog_Callback_t, QnnLog_Level_t, Qnn_LogHandle_t*)) \
  F(logSetLogLevel, (Qnn_LogHandle_t, QnnLog_Level_t)) \
  F(logFree, (Qnn_LogHandle_t)) \
  F(profileCreate, (Qnn_BackendHandle_t, QnnProfile_Level_t, Qnn_ProfileHandle_t*)) \
  F(profileSetConfig, (Qnn_ProfileHandle_t, const QnnProfile_Config_t**)) \
  F(profileGetEvents, (Qnn_ProfileHandle_t, const QnnProfile_EventId_t**, uint32_t*)) \
  F(profileGetSubEvents, (QnnProfile_EventId_t, const QnnProfile_EventId_t**, uint32_t*)) \
  F(profileGetEventData, (QnnProfile_EventId_t, QnnProfile_EventData_t*)) \
  F(profileGetExtendedEventData, (QnnProfile_EventId_t, void*)) \
  F(profileFree, (Qnn_ProfileHandle_t)) \
  F(memRegister, (Qnn_ContextHandle_t, const void* descriptors, uint32_t, Qnn_MemHandle_t*)) \
  F(memDeRegister, (const Qnn_MemHandle_t*, uint32_t)) \
  F(deviceGetPlatformInfo, (Qnn_LogHandle_t, const void**)) \
  F(deviceFreePlatformInfo, (Qnn_LogHandle_t, const void*)) \
  F(deviceGetInfrastructure, (const QnnDevice_Infrastructure_t*)) \
  F(deviceCreate, (Qnn_LogHandle_t, const QnnDevice_Config_t**, Qnn_DeviceHandle_t*)) \
  F(deviceSetConfig, (Qnn_DeviceHandle_t, const QnnDevice_Config_t**)) \
  F(deviceGetInfo, (Qnn_DeviceHandle_t, const void**)) \
  F(deviceFree, (Qnn_DeviceHandle_t)) \
  F(signalCreate, (Qnn_BackendHandle_t, const void**, Qnn_SignalHandle_t*)) \
  F(signalSetConfig, (Qnn_SignalHandle_t, const void**)) \
  F(signalTrigger, (Qnn_SignalHandle_t)) \
  F(signalFree, (Qnn_SignalHandle_t)) \
  F(errorGetMessage, (Qnn_ErrorHandle_t, const char**)) \
  F(errorGetVerboseMessage, (Qnn_ErrorHandle_t, const char**)) \
  F(errorFreeVerboseMessage, (const char*)) \
  F(graphPrepareExecutionEnvironment, (Qnn_GraphHandle_t, void**, uint32_t)) \
  F(graphReleaseExecutionEnvironment, (Qnn_GraphHandle_t, const void**, uint32_t)) \
  F(graphGetProperty, (Qnn_GraphHandle_t, void**)) \
  F(contextValidateBinary, (Qnn_BackendHandle_t, Qnn_DeviceHandle_t, const QnnContext_Config_t**, const void*, uint64_t)) \
  F(contextCreateFromBinaryWithSignal, (Qnn_BackendHandle_t, Qnn_DeviceHandle_t, const QnnContext_Config_t**, const void*, uint64_t, Qnn_ContextHandle_t*, Qnn_ProfileHandle_t, Qnn_SignalHandle_t)) \
  F(contextCreateFromBinaryListAsync, (Qnn_BackendHandle_t, Qnn_DeviceHandle_t, const void**, const QnnContext_Config_t**, Qnn_SignalHandle_t)) \
  F(tensorUpdateGraphTensors, (Qnn_GraphHandle_t, const Qnn_Tensor_t**, uint64_t)) \
  F(tensorUpdateContextTensors, (Qnn_ContextHandle_t, const Qnn_Tensor_t**, uint64_t)) \
  F(contextGetBinarySectionSize, (Qnn_ContextHandle_t, Qnn_GraphHandle_t, uint32_t section, uint64_t*)) \
  F(contextGetBinarySection, (Qnn_ContextHandle_t, Qnn_GraphHandle_t, uint32_t section, const void*, uint64_t*, Qnn_ProfileHandle_t, Qnn_SignalHandle_t)) \
  F(contextApplyBinarySection, (Qnn_ContextHandle_t, Qnn_GraphHandle_t, uint32_t section, const void*, Qnn_ProfileHandle_t, Qnn_SignalHandle_t)) \
  F(backendGetProperty, (Qnn_BackendHandle_t, void**)) \
  F(contextGetProperty, (Qnn_ContextHandle_t, void**)) \
  F(contextGetIncrementalBinary, (Qnn_ContextHandle_t, const void**, uint64_t* offset, uint64_t* written)) \
  F(contextReleaseIncrementalBinary, (Qnn_ContextHandle_t, const void*, uint64_t offset)) \
  F(contextFinalize, (Qnn_ContextHandle_t, Qnn_ProfileHandle_t)) \
  F(globalConfigSet, (const void**))
/* clang-format on */

#define QNN_EP_DECLARE_SLOT(name, parameters) Qnn_ErrorHandle_t(*name) parameters;
typedef struct {
  QNN_EP_FUNCTIONS(QNN_EP_DECLARE_SLOT)
} QnnEp_Functions_t;

#define QNN_INTERFACE_VER_TYPE QnnEp_Functions_t
#define QNN_INTERFACE_VER_NAME functions

typedef struct {
  uint32_t backendId;
  const char* providerName;
  Qnn_ApiVersion_t apiVersion;
  QnnEp_Functions_t functions;
} QnnInterface_t;

/* The type of `QnnInterface_getProviders`, the one symbol that a backend must export. */
typedef Qnn_ErrorHandle_t QnnEp_GetProviders_t(const QnnInterface_t*** providers, uint32_t* count);

static_assert(sizeof(Qnn_QuantizeParams_t) == 40, "QNN layout");
static_assert(sizeof(Qnn_Tensor_t) == 144, "QNN layout");
static_assert(sizeof(Qnn_Param_t) == 160, "QNN layout");
static_assert(sizeof(Qnn_OpConfig_t) == 80, "QNN layout");
static_assert(sizeof(QnnEp_Config_t) == 16, "QNN layout");
static_assert(offsetof(QnnInterface_t, functions.deviceCreate) == 40 + 40 * 8, "QNN layout");

#ifdef __cplusplus
}
#endif
#endif
