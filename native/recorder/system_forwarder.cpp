// Stands beside the recorder under the System library's name, and forwards to the one that stands
// beside the real backend.
#include <cstdio>
#include <filesystem>
#include <stdexcept>

#include "abi/qnn_abi.h"
#include "recorder/environment.h"

QNN_EP_EXPORT Qnn_ErrorHandle_t QnnSystemInterface_getProviders(const void*** providers,
                                                                uint32_t* count) {
  namespace platform = qnn_ep::platform;
  using GetProviders = decltype(&QnnSystemInterface_getProviders);
  try {
    auto path = std::filesystem::u8path(qnn_ep::recorder::backend_from_environment());
    void* library = platform::load_library(
        path.replace_filename(platform::library_name("QnnSystem")).u8string());
    const auto real = reinterpret_cast<GetProviders>(platform::find_symbol(library, __func__));
    if (!real || real == &QnnSystemInterface_getProviders)
      throw std::runtime_error(path.u8string() + " is not QNN's System library");
    return real(providers, count);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "qnn-ep recorder: error: %s\n", error.what());
    return QNN_COMMON_ERROR_GENERAL;
  }
}
