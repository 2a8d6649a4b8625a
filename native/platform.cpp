#include "platform.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <stdexcept>
#include <system_error>

#if defined(_WIN32)
#include <windows.h>
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <unistd.h>
#endif
#if defined(__GLIBC__)
#include <malloc.h>
#endif

#include "replay/skeletons.h"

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

// It lies beside the driver, whose service has a path such as \SystemRoot\System32\...\x.sys.
std::string rpc_library() {
  wchar_t driver[2 * MAX_PATH] = L"";
  DWORD bytes = sizeof driver;
  RegGetValueW(HKEY_LOCAL_MACHINE, L"SYSTEM\\CurrentControlSet\\Services\\qcnspmcdm", L"ImagePath",
               RRF_RT_REG_SZ | RRF_ZEROONFAILURE, nullptr, driver, &bytes);
  std::string path = std::filesystem::path(driver).replace_filename("libcdsprpc.dll").u8string();
  const std::string root = "\\SystemRoot";
  const bool is_under_root = _strnicmp(path.c_str(), root.c_str(), root.size()) == 0;
  return is_under_root ? environment("SystemRoot") + path.substr(root.size()) : path;
}

bool has_npu_file() noexcept { return false; }

void watch_for_fork() {}
bool is_forked_child() noexcept { return false; }

std::string library_name(const std::string& stem) { return stem + ".dll"; }

void pin_own_library() noexcept {
  static const wchar_t anchor = 0;
  HMODULE self;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                     &anchor, &self);
}

std::string environment(const char* name) {
  std::wstring value(32768, L'\0');  // The most that a variable can hold.
  const DWORD length = GetEnvironmentVariableW(std::filesystem::u8path(name).c_str(), value.data(),
                                               static_cast<DWORD>(value.size()));
  return length ? to_utf8(value.c_str()) : "";
}

uint64_t process_id() noexcept { return GetCurrentProcessId(); }

namespace {
HANDLE native(intptr_t handle) { return reinterpret_cast<HANDLE>(handle); }

OVERLAPPED position(uint64_t offset) {
  OVERLAPPED result{};
  result.Offset = static_cast<DWORD>(offset);
  result.OffsetHigh = static_cast<DWORD>(offset >> 32);
  return result;
}

// Locks are mandatory here, so the locked byte lies beyond all that a reader wants.
constexpr uint64_t kLockedByte = uint64_t{1} << 62;
}  // namespace

File::File(std::string path) : path_(std::move(path)) {
  handle_ =
      reinterpret_cast<intptr_t>(CreateFileW(std::filesystem::u8path(path_).c_str(), GENERIC_WRITE,
                                             FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
                                             nullptr, OPEN_ALWAYS, FILE_ATTRIBUTE_NORMAL, nullptr));
  if (native(handle_) == INVALID_HANDLE_VALUE) fail();
}

File::~File() { CloseHandle(native(handle_)); }

bool File::try_lock() noexcept {
  OVERLAPPED where = position(kLockedByte);
  return LockFileEx(native(handle_), LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY, 0, 1, 0,
                    &where) ||
         GetLastError() != ERROR_LOCK_VIOLATION;
}

void File::unlock() noexcept {
  OVERLAPPED where = position(kLockedByte);
  UnlockFileEx(native(handle_), 0, 1, 0, &where);
}

void File::clear() {
  if (!SetFilePointerEx(native(handle_), LARGE_INTEGER{}, nullptr, FILE_BEGIN) ||
      !SetEndOfFile(native(handle_)))
    fail();
}

void File::write_at(uint64_t offset, const void* data, uint64_t size) {
  for (uint64_t done = 0; done < size;) {
    OVERLAPPED where = position(offset + done);
    const auto chunk = static_cast<DWORD>(std::min<uint64_t>(size - done, 1u << 30));
    DWORD written;
    if (!WriteFile(native(handle_), static_cast<const char*>(data) + done, chunk, &written, &where))
      fail();
    done += written;
  }
}

void File::fail() const {
  throw std::system_error(static_cast<int>(GetLastError()), std::system_category(), path_);
}

#else

std::string to_utf8(const PathChar* path) { return path; }

void* load_library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  return library;
}

void* find_symbol(void* library, const char* name) noexcept { return dlsym(library, name); }

std::string rpc_library() { return library_name("cdsprpc"); }

bool has_npu_file() noexcept {
  const auto exists = [](const char* path) { return access(path, F_OK) == 0; };
  return exists("/dev/fastrpc-cdsp") || exists("/dev/fastrpc-cdsp-secure") ||
         exists("/dev/adsprpc-smd");
}

namespace {
std::atomic<bool> forked{false};
}

void watch_for_fork() {
  static std::once_flag once;
  std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { forked = true; }); });
}

bool is_forked_child() noexcept { return forked.load(std::memory_order_relaxed); }

std::string library_name(const std::string& stem) { return "lib" + stem + ".so"; }

void pin_own_library() noexcept {
  Dl_info self;
  if (dladdr(&forked, &self)) dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

uint64_t process_id() noexcept { return static_cast<uint64_t>(getpid()); }

File::File(std::string path) : path_(std::move(path)) {
  handle_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);  // For weights.
  if (handle_ < 0) fail();
}

File::~File() { close(static_cast<int>(handle_)); }

bool File::try_lock() noexcept {
  // A file system that has no locks is no reason to refuse.
  return flock(static_cast<int>(handle_), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

void File::unlock() noexcept { flock(static_cast<int>(handle_), LOCK_UN); }

void File::clear() {
  if (ftruncate(static_cast<int>(handle_), 0) != 0) fail();
}

void File::write_at(uint64_t offset, const void* data, uint64_t size) {
  for (uint64_t done = 0; done < size;) {
    const ssize_t written = pwrite(static_cast<int>(handle_), static_cast<const char*>(data) + done,
                                   size - done, static_cast<off_t>(offset + done));
    if (written < 0 && errno != EINTR) fail();
    if (written > 0) done += static_cast<uint64_t>(written);
  }
}

void File::fail() const { throw std::system_error(errno, std::generic_category(), path_); }

#endif

void* load_backend_library(const std::string& path) {
  expose_skeletons(path.c_str());
  return load_library(path);
}

void release_free_memory() noexcept {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

}  // namespace qnn_ep::platform
