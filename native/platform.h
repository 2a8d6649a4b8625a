// All that differs between operating systems. Paths are UTF-8 everywhere.
#pragma once

#include <string>

#if defined(_WIN32)
#define QNN_EP_EXPORT extern "C" __declspec(dllexport)
#else
#define QNN_EP_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace qnn_ep::platform {

#if defined(_WIN32)
using PathChar = wchar_t;
#else
using PathChar = char;
#endif

std::string to_utf8(const PathChar* path);

// Loads a library for the rest of the process: QNN backends do not survive being unloaded.
// Throws std::runtime_error with the loader's reason.
void* load_library(const std::string& path);

// Null if the library lacks the symbol.
void* find_symbol(void* library, const char* name) noexcept;

// After `watch_for_fork()`, `is_forked_child()` is true in any child forked from this process.
void watch_for_fork();
bool is_forked_child() noexcept;

// Hands memory that has been freed back to the system, where the allocator would keep it.
void release_free_memory() noexcept;

}  // namespace qnn_ep::platform
