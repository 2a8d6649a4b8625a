/* All that a replay needs from the operating system beyond standard C. */
#ifndef QNN_EP_REPLAY_SYSTEM_H
#define QNN_EP_REPLAY_SYSTEM_H

#include <stdio.h>
#include <string.h>

#include "abi/qnn_abi.h"

#if defined(_WIN32)
#include <direct.h>
#include <io.h>
#include <windows.h>

static inline int seek_to(FILE* file, uint64_t offset) {
  return _fseeki64(file, (int64_t)offset, SEEK_SET) == 0;
}

static inline int file_size(FILE* file, uint64_t* size) {
  if (_fseeki64(file, 0, SEEK_END) != 0) return 0;
  *size = (uint64_t)_ftelli64(file);
  return 1;
}

static inline void make_folder(const char* path) { _mkdir(path); }

/* Standard output, for us alone: what backends print there is lost. */
static inline FILE* take_stdout(void) {
  FILE* own = _fdopen(_dup(1), "w");
  return own && freopen("NUL", "w", stdout) ? own : stdout;
}

/* Null, with the reason in `error`, if the library is not a QNN backend. */
static inline QnnEp_GetProviders_t* load_backend(const char* path, const char** error) {
  HMODULE library = LoadLibraryExA(path, NULL, LOAD_WITH_ALTERED_SEARCH_PATH);
  *error = library ? "it is not a QNN backend" : "it is missing, or not a library for this machine";
  return library ? (QnnEp_GetProviders_t*)(void (*)(void))GetProcAddress(
                       library, "QnnInterface_getProviders")
                 : NULL;
}

#else
#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

static inline int seek_to(FILE* file, uint64_t offset) {
  return fseek(file, (long)offset, SEEK_SET) == 0;
}

static inline int file_size(FILE* file, uint64_t* size) {
  if (fseek(file, 0, SEEK_END) != 0) return 0;
  *size = (uint64_t)ftell(file);
  return 1;
}

static inline void make_folder(const char* path) { mkdir(path, 0777); }

#if !defined(__cplusplus)
FILE* fdopen(int, const char*); /* Hidden by -std=c11. */
#endif

/* Standard output, for us alone: what backends print there is lost. */
static inline FILE* take_stdout(void) {
  FILE* own = fdopen(dup(1), "w");
  return own && freopen("/dev/null", "w", stdout) ? own : stdout;
}

/* Null, with the reason in `error`, if the library is not a QNN backend. */
static inline QnnEp_GetProviders_t* load_backend(const char* path, const char** error) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  *error = library ? "it is not a QNN backend" : dlerror();
  void* symbol = library ? dlsym(library, "QnnInterface_getProviders") : NULL;
  QnnEp_GetProviders_t* function;
  memcpy(&function, &symbol, sizeof function);
  return function;
}
#endif

#endif
