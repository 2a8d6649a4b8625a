#include "backend/library.h"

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
      platform::find_symbol(platform::load_library(path), "QnnInterface_getProviders"));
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

std::string build_id(const QnnInterface_t& provider) {
  const char* id = nullptr;
  const auto get = provider.functions.backendGetBuildId;
  return get && get(&id) == QNN_SUCCESS && id ? id : "";
}

}  // namespace qnn_ep
