/* All that a replay needs from the operating system beyond standard C. Text is UTF-8. */
#ifndef QNN_EP_REPLAY_SYSTEM_H
#define QNN_EP_REPLAY_SYSTEM_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "abi/qnn_abi.h"

#if defined(_WIN32)
#include <direct.h>
#include <io.h>
#include <windows.h>

/* The caller frees it. */
static inline wchar_t* to_wide(const char* text) {
  const int count = MultiByteToWideChar(CP_UTF8, 0, text, -1, NULL, 0);
  wchar_t* wide = (wchar_t*)calloc((size_t)count + 1, sizeof(wchar_t));
  if (!wide) abort();
  MultiByteToWideChar(CP_UTF8, 0, text, -1, wide, count);
  return wide;
}

/* `main` gets its arguments in the system's code page, which lacks most letters. */
static inline void use_utf8_arguments(int* argc, char*** argv) {
  typedef LPWSTR*(WINAPI * Split)(LPCWSTR, int*);
  const Split split =
      (Split)(void (*)(void))GetProcAddress(LoadLibraryW(L"shell32.dll"), "CommandLineToArgvW");
  LPWSTR* words = split ? split(GetCommandLineW(), argc) : NULL;
  if (!words) return;
  *argv = (char**)calloc((size_t)*argc + 1, sizeof(char*));
  for (int i = 0; *argv && i < *argc; ++i) {
    const int size = WideCharToMultiByte(CP_UTF8, 0, words[i], -1, NULL, 0, NULL, NULL);
    (*argv)[i] = (char*)malloc((size_t)size);
    WideCharToMultiByte(CP_UTF8, 0, words[i], -1, (*argv)[i], size, NULL, NULL);
  }
}

static inline FILE* open_file(const char* path, const char* mode) {
  wchar_t *wide_path = to_wide(path), *wide_mode = to_wide(mode);
  FILE* file = _wfopen(wide_path, wide_mode);
  free(wide_path);
  free(wide_mode);
  return file;
}

/* Empty if it is not set. */
static inline void get_variable(const char* name, char* value, size_t size) {
  wchar_t* wide_name = to_wide(name);
  const wchar_t* wide = _wgetenv(wide_name);
  if (!wide || !WideCharToMultiByte(CP_UTF8, 0, wide, -1, value, (int)size, NULL, NULL)) *value = 0;
  free(wide_name);
}

static inline void set_variable(const char* name, const char* value) {
  wchar_t *wide_name = to_wide(name), *wide_value = to_wide(value);
  _wputenv_s(wide_name, wide_value);
  free(wide_name);
  free(wide_value);
}

static inline int seek_to(FILE* file, uint64_t offset) {
  return _fseeki64(file, (int64_t)offset, SEEK_SET) == 0;
}

static inline int file_size(FILE* file, uint64_t* size) {
  if (_fseeki64(file, 0, SEEK_END) != 0) return 0;
  *size = (uint64_t)_ftelli64(file);
  return 1;
}

static inline void make_folder(const char* path) {
  wchar_t* wide = to_wide(path);
  _wmkdir(wide);
  free(wide);
}

/* Standard output, for us alone: what backends print there is lost. */
static inline FILE* take_stdout(void) {
  FILE* own = _fdopen(_dup(1), "w");
  return own && freopen("NUL", "w", stdout) ? own : stdout;
}

/* Null, with the reason in `error`, if the library is not a QNN backend. */
static inline QnnEp_GetProviders_t* load_backend(const char* path, const char** error) {
  wchar_t* wide = to_wide(path);
  HMODULE library = LoadLibraryExW(wide, NULL, LOAD_WITH_ALTERED_SEARCH_PATH);
  free(wide);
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

#if !defined(__cplusplus) /* Hidden by -std=c11. */
FILE* fdopen(int, const char*);
int setenv(const char*, const char*, int);
#endif

static inline void use_utf8_arguments(int* argc, char*** argv) {
  (void)argc;
  (void)argv;
}

static inline FILE* open_file(const char* path, const char* mode) { return fopen(path, mode); }

/* Empty if it is not set. */
static inline void get_variable(const char* name, char* value, size_t size) {
  snprintf(value, size, "%s", getenv(name) ? getenv(name) : "");
}

static inline void set_variable(const char* name, const char* value) { setenv(name, value, 1); }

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
