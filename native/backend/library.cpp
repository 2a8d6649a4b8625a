#include "backend/library.h"

#include "abi/qnn_extensions.h"

namespace qnn_ep {

void refuse_forked_child() {
  if (platform::is_forked_child()) {
    throw std::runtime_error(
        "QNN cannot be used in a process forked after the backend was loaded; "
        "start workers with multiprocessing's 'spawn' method");
  }
}

const QnnInterface_t& load_provider(const std::string& path) {
  refuse_forked_child();
  auto* get_providers = reinterpret_cast<QnnEp_GetProviders_t*>(
      platform::find_symbol(platform::load_backend_library(path), "QnnInterface_getProviders"));
  if (!get_providers) {
    throw std::runtime_error(path + " is not a QNN backend: it lacks QnnInterface_getProviders");
  }
  const QnnInterface_t** providers = nullptr;
  uint32_t count = 0;
  checked_call("QnnInterface_getProviders", get_providers, &providers, &count);

  const QnnInterface_t* newest = nullptr;
  for (uint32_t i = 0; providers && i < count; ++i) {
    const Qnn_Version_t& version = providers[i]->apiVersion.coreApiVersion;
    if (version.major != 2) continue;
    if (!newest || version.minor > newest->apiVersion.coreApiVersion.minor) newest = providers[i];
  }
  if (!newest) throw std::runtime_error(path + " does not offer version 2 of the QNN API");
  platform::watch_for_fork();
  return *newest;
}

std::optional<ChipInfo> chip_info(const QnnInterface_t& provider) {
  const QnnEp_Functions_t& api = provider.functions;
  const void* answer = nullptr;
  if (!api.deviceGetPlatformInfo || api.deviceGetPlatformInfo(nullptr, &answer) || !answer) {
    return std::nullopt;
  }
  const auto& platform = *static_cast<const abi::PlatformInfo*>(answer);
  std::optional<ChipInfo> found;
  if (const abi::HtpDeviceInfo* htp = platform.count ? platform.devices[0].extension : nullptr) {
    found = {htp->soc, htp->architecture, static_cast<uint32_t>(htp->vtcm_mb)};
  }
  if (api.deviceFreePlatformInfo) api.deviceFreePlatformInfo(nullptr, answer);
  return found;
}

std::string build_id(const QnnInterface_t& provider) {
  const char* id = nullptr;
  const auto get = provider.functions.backendGetBuildId;
  return get && get(&id) == QNN_SUCCESS && id ? id : "";
}

}  // namespace qnn_ep
