#include "platform.h"

#include <atomic>
#include <filesystem>
#include <mutex>
#include <stdexcept>

#if defined(_WIN32)
#include <windows.h>
#else
#include <dlfcn.h>
#include <pthread.h>
#endif
#if defined(__GLIBC__)
#include <malloc.h>
#endif

namespace qnn_ep::platform {

#if defined(_WIN32)

std::string to_utf8(const PathChar* path) { return std::filesystem::path(path).u8string(); }

void* load_library(const std::string& path) {
  // The altered search path finds the backend's own dependencies beside it.
  HMODULE library =
      LoadLibraryExW(std::filesystem::u8path(path).c_str(), nullptr, LOAD_WITH_ALTERED_SEARCH_PATH);
  if (!library) {
    const auto code = static_cast<int>(GetLastError());
    throw std::runtime_error(path + ": " + std::system_category().message(code));
  }
  return library;
}

void* find_symbol(void* library, const char* name) noexcept {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

void watch_for_fork() {}
bool is_forked_child() noexcept { return false; }

#else

std::string to_utf8(const PathChar* path) { return path; }

void* load_library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  return library;
}

void* find_symbol(void* library, const char* name) noexcept { return dlsym(library, name); }

namespace {
std::atomic<bool> forked{false};
}

void watch_for_fork() {
  static std::once_flag once;
  std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { forked = true; }); });
}

bool is_forked_child() noexcept { return forked.load(std::memory_order_relaxed); }

#endif

void release_free_memory() noexcept {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

}  // namespace qnn_ep::platform
