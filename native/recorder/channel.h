// One backend recorded into one dump. Each method writes its QNN call down and forwards it.
#pragma once

#include <memory>

#include "recorder/symbols.h"

namespace qnn_ep::recorder {

using Status = Qnn_ErrorHandle_t;
using Configs = const QnnEp_Config_t**;

class Channel {
 public:
  // Without a `real` backend, calls succeed and compute nothing. With `computes` false it only
  // lends its identity. `backend_id` stands in for that when there is none.
  Channel(std::shared_ptr<Dump> dump, const QnnInterface_t* real, bool computes,
          uint32_t backend_id);

  // What the client sees, before the recording functions are put in.
  const QnnInterface_t& provider() const { return provider_; }
  bool computes() const;

  // Reports a call that cannot be recorded, and gives the backend's function in that slot, which
  // may lie beyond the declared ones.
  using Function = void (*)();
  Function pass_unrecorded(size_t slot) noexcept;

  Status logCreate(QnnLog_Callback_t callback, QnnLog_Level_t level, void** log);
  Status logSetLogLevel(void* log, QnnLog_Level_t level);
  Status logFree(void* log);
  Status backendCreate(void* log, Configs configs, void** backend);
  Status backendSetConfig(void* backend, Configs configs);
  Status backendRegisterOpPackage(void* backend, const char* path, const char* symbol,
                                  const char* target);
  Status backendValidateOpConfig(void* backend, Qnn_OpConfig_t op);
  Status backendFree(void* backend);
  Status deviceCreate(void* log, Configs configs, void** device);
  Status deviceSetConfig(void* device, Configs configs);
  Status deviceFree(void* device);
  Status profileCreate(void* backend, QnnProfile_Level_t level, void** profile);
  Status profileSetConfig(void* profile, Configs configs);
  Status profileFree(void* profile);
  Status contextCreate(void* backend, void* device, Configs configs, void** context);
  Status contextCreateFromBinary(void* backend, void* device, Configs configs, const void* binary,
                                 uint64_t size, void** context, void* profile);
  Status contextCreateFromBinaryWithSignal(void* backend, void* device, Configs configs,
                                           const void* binary, uint64_t size, void** context,
                                           void* profile, void* signal);
  Status contextSetConfig(void* context, Configs configs);
  Status contextGetBinarySize(void* context, uint64_t* size);
  Status contextGetBinary(void* context, void* buffer, uint64_t size, uint64_t* written);
  Status contextFree(void* context, void* profile);
  Status graphCreate(void* context, const char* name, Configs configs, void** graph);
  Status graphRetrieve(void* context, const char* name, void** graph);
  Status graphSetConfig(void* graph, Configs configs);
  Status graphAddNode(void* graph, Qnn_OpConfig_t op);
  Status graphFinalize(void* graph, void* profile, void* signal);
  Status graphExecute(void* graph, const Qnn_Tensor_t* inputs, uint32_t input_count,
                      Qnn_Tensor_t* outputs, uint32_t output_count, void* profile, void* signal);
  Status tensorCreateContextTensor(void* context, Qnn_Tensor_t* tensor);
  Status tensorCreateGraphTensor(void* graph, Qnn_Tensor_t* tensor);

 private:
  class Call;

  Call enter_binary(void* backend, void* device, Configs configs, const void* binary, uint64_t size,
                    void* profile);
  Status create_tensor(const char* function, Status (*create)(void*, Qnn_Tensor_t*), Kind kind,
                       void* owner, Qnn_Tensor_t* tensor);

  const std::shared_ptr<Dump> dump_;
  const QnnEp_Functions_t& target_;
  QnnInterface_t provider_{};
  uint32_t library_ = 0;
  Symbols symbols_;  // Guarded by the dump's lock.
};

// The functions of a backend on which every call succeeds and every output is zero.
const QnnEp_Functions_t& null_backend();

}  // namespace qnn_ep::recorder
