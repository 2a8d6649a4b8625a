// A loaded QNN library, and the checked way to call it.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "abi/qnn_abi.h"
#include "backend/log.h"
#include "platform.h"

namespace qnn_ep {

struct CallError : std::runtime_error {
  CallError(const char* failed_call, Qnn_ErrorHandle_t result, std::vector<std::string> errors)
      : std::runtime_error(failed_call), status(result & 0xFFFF), log(std::move(errors)) {}

  unsigned status;
  std::vector<std::string> log;
};

// Backends keep worker threads, which a forked child lacks: it would hang.
void refuse_forked_child();

template <class Function, class... Args>
void checked_call(const char* name, Function* function, Args&&... args) {
  refuse_forked_child();
  if (!function) throw CallError(name, QNN_COMMON_ERROR_NOT_SUPPORTED, {});
  ErrorCapture capture;
  if (const Qnn_ErrorHandle_t result = function(std::forward<Args>(args)...)) {
    throw CallError(name, result, std::move(capture.errors));
  }
}

#define QNN_CALL(table, name, ...) ::qnn_ep::checked_call(#name, (table).name, __VA_ARGS__)

// For destructors, which have nobody to report a failure to.
template <class Function, class Handle, class... Args>
void free_handle(Function* function, Handle handle, Args... args) noexcept {
  if (function && handle && !platform::is_forked_child()) function(handle, args...);
}

// The newest provider of API version 2 in a backend library. Throws if it has none.
const QnnInterface_t& load_provider(const std::string& path);

// The SoC, its architecture, and its VTCM in MB.
using ChipInfo = std::tuple<uint32_t, uint32_t, uint32_t>;
// As an HTP library reports them. That needs no driver.
std::optional<ChipInfo> chip_info(const QnnInterface_t& provider);

std::string build_id(const QnnInterface_t& provider);

}  // namespace qnn_ep
