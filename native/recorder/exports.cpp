// The recorder's two faces: a QNN backend for any client, and the functions of
// qnn_ep/saver/native.py.
#include <charconv>
#include <cstdlib>
#include <stdexcept>

#include "recorder/environment.h"
#include "recorder/tables.h"

namespace {

using namespace qnn_ep;
using namespace qnn_ep::recorder;
using SharedDump = std::shared_ptr<Dump>;

const QnnInterface_t* load_backend(const std::string& path) {
  void* library = platform::load_backend_library(path);
  if (platform::find_symbol(library, "qnn_ep_dump_open"))
    throw std::runtime_error(path + " is the recorder, not a backend for it to record");
  const auto get_providers = reinterpret_cast<QnnEp_GetProviders_t*>(
      platform::find_symbol(library, "QnnInterface_getProviders"));
  const QnnInterface_t** providers = nullptr;
  uint32_t count = 0;
  if (get_providers && get_providers(&providers, &count) == QNN_SUCCESS) {
    for (uint32_t i = 0; i < count; ++i) {
      if (providers[i]->apiVersion.coreApiVersion.major == 2) return providers[i];
    }
  }
  throw std::runtime_error(path + " is not a QNN backend with version 2 of the API");
}

uint64_t limit_from_environment(const char* name, uint64_t otherwise) {
  const std::string text = platform::environment(name);
  if (text.empty()) return otherwise;
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || *end || value == 0)
    throw std::runtime_error(std::string(name) + " must be a positive integer, not '" + text + "'");
  return value;
}

// Zero leaves a limit to the environment.
SharedDump open_dump(const std::string& folder, uint64_t runs, uint64_t bytes, bool keep_existing) {
  Limits limits;
  limits.runs = runs ? runs : limit_from_environment("QNN_EP_RECORD_MAX_RUNS", limits.runs);
  limits.bytes = bytes ? bytes : limit_from_environment("QNN_EP_RECORD_MAX_BYTES", limits.bytes);
  return std::make_shared<Dump>(std::filesystem::u8path(folder), limits, keep_existing);
}

std::mutex exported_mutex;
const QnnInterface_t* exported_provider = nullptr;
SharedDump* exported_dump = nullptr;  // Never freed: clients make calls from their destructors.

void open_exported() {
  const std::string backend = backend_from_environment();
  const QnnInterface_t* real = backend == "none" ? nullptr : load_backend(backend);
  const std::string folder = platform::environment("QNN_EP_RECORD_DIR");
  const bool keep_existing = platform::environment("QNN_EP_RECORD_KEEP") == "1";
  SharedDump dump = open_dump(folder.empty() ? "saver_output" : folder, 0, 0, keep_existing);
  platform::pin_own_library();
  exported_provider =
      open_exported_table(std::make_unique<Channel>(dump, real, true, QNN_BACKEND_ID_HTP));
  exported_dump = new SharedDump(std::move(dump));
  std::atexit([] { (*exported_dump)->stop(); });
}

// Text for the caller, valid until this thread's next call.
const char* reply(std::string text) {
  thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

// Null, or what went wrong.
template <class Action>
const char* attempt(Action&& action) noexcept {
  try {
    action();
    return nullptr;
  } catch (const std::filesystem::filesystem_error& error) {
    return reply(error.path1().u8string() + ": " + error.code().message());
  } catch (const std::exception& error) {
    return reply(error.what());
  }
}

}  // namespace

QNN_EP_EXPORT Status QnnInterface_getProviders(const QnnInterface_t*** providers, uint32_t* count) {
  if (!providers || !count) return QNN_COMMON_ERROR_GENERAL;
  const std::lock_guard lock(exported_mutex);
  if (const char* error = exported_provider ? nullptr : attempt(open_exported)) {
    tell_user(std::string("error: cannot record: ") + error);
    return QNN_COMMON_ERROR_GENERAL;
  }
  *providers = &exported_provider;
  *count = 1;
  return QNN_SUCCESS;
}

QNN_EP_EXPORT const char* qnn_ep_dump_open(const char* folder, uint64_t max_runs,
                                           uint64_t max_bytes, int keep_existing,
                                           SharedDump** dump) {
  return attempt(
      [&] { *dump = new SharedDump(open_dump(folder, max_runs, max_bytes, keep_existing)); });
}

// The dump of the clients that loaded this library as their backend, or null.
QNN_EP_EXPORT SharedDump* qnn_ep_dump_exported() {
  const std::lock_guard lock(exported_mutex);
  return exported_dump ? new (std::nothrow) SharedDump(*exported_dump) : nullptr;
}

QNN_EP_EXPORT const char* qnn_ep_dump_folder(SharedDump* dump) { return (*dump)->folder().c_str(); }
QNN_EP_EXPORT const char* qnn_ep_dump_failure(SharedDump* dump) {
  return reply((*dump)->failure());
}
QNN_EP_EXPORT const char* qnn_ep_dump_limit_reached(SharedDump* dump) {
  return reply((*dump)->limit_reached());
}

QNN_EP_EXPORT void qnn_ep_dump_append(SharedDump* dump, const char* record) {
  (*dump)->write([&] { (*dump)->append({record}); });
}

QNN_EP_EXPORT const char* qnn_ep_dump_store(SharedDump* dump, const void* data, uint64_t size) {
  const char* reference = "null";
  (*dump)->write([&] { reference = reply((*dump)->store(data, size).text); });
  return reference;
}

QNN_EP_EXPORT void qnn_ep_dump_seal(SharedDump* dump) { (*dump)->seal(); }
QNN_EP_EXPORT void qnn_ep_dump_stop(SharedDump* dump) { (*dump)->stop(); }

// Channels that are still open go on forwarding.
QNN_EP_EXPORT const char* qnn_ep_dump_release(SharedDump* dump, int discard) {
  const std::unique_ptr<SharedDump> owned(dump);
  return attempt([&] { (*dump)->release(discard); });
}

// Calls go on to the channel `through`, or else to `library`. Both may be null if nothing is
// computed.
QNN_EP_EXPORT const char* qnn_ep_channel_open(SharedDump* dump, const char* library,
                                              const QnnInterface_t* through, int computes,
                                              uint32_t backend_id,
                                              const QnnInterface_t** provider) {
  return attempt([&] {
    const QnnInterface_t* real = through || !library ? through : load_backend(library);
    *provider = open_table(std::make_unique<Channel>(*dump, real, computes, backend_id));
  });
}

QNN_EP_EXPORT void qnn_ep_channel_close(const QnnInterface_t* provider) { close_table(provider); }
