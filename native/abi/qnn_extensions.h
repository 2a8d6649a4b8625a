// The parts of QNN outside the backend's function table: the System library, and HTP's own structs.
#pragma once

#include "abi/qnn_abi.h"

namespace qnn_ep::abi {

struct HtpGraphInfo {
  uint32_t version;
  uint64_t spill_fill_bytes;
};

// Every version of a graph's record begins like this, and all have the size of the largest.
struct GraphInfo {
  uint32_t version;
  const char* name;
  uint32_t input_count;
  const Qnn_Tensor_t* inputs;
  uint32_t output_count;
  const Qnn_Tensor_t* outputs;
  uint64_t skipped[3];
  const HtpGraphInfo* htp;  // From version 3.
  uint64_t op_range;
};

struct GraphList {
  uint32_t count;
  const GraphInfo* graphs;
};

struct BinaryInfo {
  uint32_t version;
  alignas(8) uint32_t backend_id;
  const char* build_id;
  Qnn_ApiVersion_t api_version;
  const char* soc_version;
  union {
    struct {
      uint64_t skipped[8];
      GraphList list;
    } v1;  // And version 2.
    struct {
      uint64_t skipped[5];
      GraphList list;
    } v3;
  };
};

struct SystemProvider {
  uint32_t backend_id;
  const char* name;
  Qnn_Version_t version;
  Qnn_ErrorHandle_t (*systemContextCreate)(void** handle);
  Qnn_ErrorHandle_t (*systemContextGetBinaryInfo)(void* handle, const void* binary, uint64_t size,
                                                  const BinaryInfo** info, uint64_t* info_size);
  void* systemContextGetMetaData;
  Qnn_ErrorHandle_t (*systemContextFree)(void* handle);
};
using GetSystemProviders = Qnn_ErrorHandle_t(const SystemProvider*** providers, uint32_t* count);

struct HtpInfrastructure {
  uint32_t type;
  Qnn_ErrorHandle_t (*createPowerConfigId)(uint32_t device, uint32_t core, uint32_t* id);
  Qnn_ErrorHandle_t (*destroyPowerConfigId)(uint32_t id);
  Qnn_ErrorHandle_t (*setPowerConfig)(uint32_t id, const void** configs);
};

struct HtpDeviceInfo {
  uint32_t kind;
  uint64_t vtcm_mb;
  uint32_t soc;
  bool flags[2];
  uint32_t architecture;
};

struct DeviceInfo {
  uint64_t skipped[4];
  const HtpDeviceInfo* extension;
};

struct PlatformInfo {
  uint32_t version;
  alignas(8) uint32_t count;
  const DeviceInfo* devices;
};

struct HtpSharedBuffer {
  uint32_t kind = 1;
  uint64_t total_size = 0;
  int32_t file = -1;
  uint64_t offset = 0;
};

struct MemoryDescriptor {
  uint32_t rank = 0;
  const uint32_t* dimensions = nullptr;
  const char* shape_config = nullptr;
  Qnn_DataType_t data_type = 0;
  uint32_t kind = 2;  // The backend's own.
  const HtpSharedBuffer* custom = nullptr;
  uint64_t spare = 0;
};

}  // namespace qnn_ep::abi
