// Memory that the host and the NPU both map, from the FastRPC library of Qualcomm's driver.
#pragma once

#include <cstddef>

#include "abi/qnn_abi.h"

namespace qnn_ep::shared_memory {

// Whether this machine has the library.
bool is_available() noexcept;

// Null if it fails.
void* allocate(size_t size) noexcept;
void release(void* data) noexcept;

// The handle under which `context` knows the tensor's buffer. Null if that is ordinary memory.
Qnn_MemHandle_t handle_for(const QnnEp_Functions_t& api, Qnn_ContextHandle_t context,
                           const Qnn_TensorV1_t& tensor);

// Before the context is freed.
void forget(Qnn_ContextHandle_t context) noexcept;

}  // namespace qnn_ep::shared_memory
