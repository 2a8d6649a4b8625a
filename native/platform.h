// All that differs between operating systems. Paths are UTF-8 everywhere.
#pragma once

#include <cstdint>
#include <string>

#if defined(_WIN32)
#define QNN_EP_EXPORT extern "C" __declspec(dllexport)
#else
#define QNN_EP_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace qnn_ep::platform {

#if defined(_WIN32)
using PathChar = wchar_t;
// Threads are ended before libraries are, and HTP then aborts over those of an open backend.
constexpr bool kMustFreeHandlesAtExit = true;
#else
using PathChar = char;
constexpr bool kMustFreeHandlesAtExit = false;
#endif

std::string to_utf8(const PathChar* path);

// Loads a library for the rest of the process: QNN backends do not survive being unloaded.
// Throws std::runtime_error with the loader's reason.
void* load_library(const std::string& path);

// The same for a QNN backend, which on a device must also be told where its other half is.
void* load_backend_library(const std::string& path);

// The driver's library for memory that the NPU shares. It need not exist.
std::string rpc_library();

// Whether the driver of Qualcomm's NPU has made its file under /dev.
bool has_npu_file() noexcept;

// Null if the library lacks the symbol.
void* find_symbol(void* library, const char* name) noexcept;

// After `watch_for_fork()`, `is_forked_child()` is true in any child forked from this process.
void watch_for_fork();
bool is_forked_child() noexcept;

// Hands memory that has been freed back to the system, where the allocator would keep it.
void release_free_memory() noexcept;

// The file name of a library: "libQnnHtp.so" or "QnnHtp.dll" for "QnnHtp".
std::string library_name(const std::string& stem);

// Keeps the library that calls this loaded, even if its client unloads it.
void pin_own_library() noexcept;

// Empty if the variable is not set.
std::string environment(const char* name);

uint64_t process_id() noexcept;

// An unbuffered file, created if it is missing: what has been written survives a crash of the
// process. Failures throw std::system_error, with the path.
class File {
 public:
  explicit File(std::string path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  // Excludes other `File`s, in any process, but no reader. False if one of them holds the lock.
  bool try_lock() noexcept;
  void unlock() noexcept;
  void clear();
  void write_at(uint64_t offset, const void* data, uint64_t size);

 private:
  [[noreturn]] void fail() const;

  std::string path_;
  intptr_t handle_;
};

}  // namespace qnn_ep::platform
