/* Plays a device: gives a device's answers, and leaves the computing to the emulator, REAL.
 *
 * It is libcdsprpc too. It appends the calls that tests ask about to the file $DEVICE_LOG.
 *   $DEVICE_CHIP   the SoC, its architecture, and its VTCM in MB
 *   $DEVICE_FAILS  a call, the status that it returns, and how many times. Read at each call
 *   $DEVICE_RESTART  if set, every run fails once, as after a restart of the NPU
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "abi/qnn_abi.h"

enum { CONTEXT_GROUP = 2, CONTEXT_REUSED_IO_LIMIT = 17, MOST = 16 };

/* Laid out from Qualcomm's reference, and not taken from our headers, which they test. */
struct Config {
  uint32_t option;
  const uint64_t* custom; /* The option, and then its values. */
};
struct HtpDevice {
  uint32_t kind;
  uint64_t vtcm_mb;
  uint32_t soc, flags, architecture;
};
struct Descriptor {
  uint64_t skipped[4];
  const struct {
    uint64_t kind, total_size, file, offset;
  }* buffer;
};

static QnnInterface_t ours;
static QnnEp_Functions_t real;
static struct HtpDevice chip;
static Qnn_ContextHandle_t lost; /* What the NPU had when it restarted. */
static Qnn_ContextHandle_t latest;

static void note(const char* format, ...) {
  va_list values;
  va_start(values, format);
  FILE* file = fopen(getenv("DEVICE_LOG"), "a");
  vfprintf(file, format, values);
  fputc('\n', file);
  fclose(file);
  va_end(values);
}

static Qnn_ErrorHandle_t planned_failure(const char* call) {
  char name[32], rest[64];
  int status, times;
  const char* plan = getenv("DEVICE_FAILS");
  if (!plan || sscanf(plan, "%31s %d %d", name, &status, &times) != 3) return 0;
  if (strcmp(name, call) || !times) return 0;
  snprintf(rest, sizeof rest, "%s %d %d", name, status, times - 1);
  setenv("DEVICE_FAILS", rest, 1);
  return (Qnn_ErrorHandle_t)status;
}

static Qnn_ErrorHandle_t platform_info(Qnn_LogHandle_t log, const void** answer) {
  static const void* device[5] = {[4] = &chip};
  static const void* platform[3] = {(void*)1, (void*)1, device};
  *answer = platform;
  return 0;
}

static Qnn_ErrorHandle_t free_platform_info(Qnn_LogHandle_t log, const void* info) { return 0; }

static Qnn_ErrorHandle_t create_device(Qnn_LogHandle_t log, const QnnDevice_Config_t** given,
                                       Qnn_DeviceHandle_t* device) {
  const char* skeletons = getenv("ADSP_LIBRARY_PATH");
  note("deviceCreate configured=%d skeletons=%s", given && *given, skeletons ? skeletons : "");
  const Qnn_ErrorHandle_t status = planned_failure("deviceCreate");
  const uint32_t soc[] = {0, chip.soc, chip.soc, 0};
  const struct Config own = {0, (const uint64_t*)soc}, *list[] = {&own, NULL};
  return status ? status : real.deviceCreate(log, (const QnnDevice_Config_t**)list, device);
}

static Qnn_ErrorHandle_t note_vote(uint32_t id, const uint32_t** configs) {
  note("vote 0x%x", configs[0][10]); /* The bus's least voltage corner. */
  return 0;
}

static Qnn_ErrorHandle_t infrastructure(void* answer) {
  static const void* own[5];
  const Qnn_ErrorHandle_t status = real.deviceGetInfrastructure(answer);
  memcpy(own, *(void**)answer, sizeof own);
  own[3] = note_vote; /* After the kind, and the functions that create and destroy an id. */
  *(void**)answer = own;
  return status;
}

static Qnn_ErrorHandle_t load(Qnn_BackendHandle_t backend, Qnn_DeviceHandle_t device,
                              const QnnContext_Config_t** given, const void* binary, uint64_t size,
                              Qnn_ContextHandle_t* context, Qnn_ProfileHandle_t profile) {
  Qnn_ErrorHandle_t status = planned_failure("contextCreateFromBinary");
  if (!status)
    status = real.contextCreateFromBinary(backend, device, NULL, binary, size, context, profile);
  if (status) return status;
  note("loaded %llu", (unsigned long long)(latest = *context));
  for (const struct Config** each = (const struct Config**)given; each && *each; ++each) {
    const uint64_t* custom = (*each)->custom;
    if ((*each)->option) continue;
    if ((uint32_t)custom[0] == CONTEXT_GROUP) note("group %lu %lu", custom[1], custom[2]);
    if ((uint32_t)custom[0] == CONTEXT_REUSED_IO_LIMIT) note("reused_io %lu", custom[1]);
  }
  return 0;
}

static Qnn_ErrorHandle_t free_context(Qnn_ContextHandle_t context, Qnn_ProfileHandle_t profile) {
  if (context == lost) lost = NULL;
  return real.contextFree(context, profile);
}

/* A handle is the address in a second mapping, as the NPU has its own. */
static Qnn_ErrorHandle_t register_memory(Qnn_ContextHandle_t context, const void* descriptors,
                                         uint32_t count, Qnn_MemHandle_t* handle) {
  const struct Descriptor* descriptor = descriptors;
  char* start = mmap(NULL, descriptor->buffer->total_size, PROT_READ | PROT_WRITE, MAP_SHARED,
                     (int)descriptor->buffer->file, 0);
  note("memRegister");
  *handle = start + descriptor->buffer->offset;
  return start == MAP_FAILED;
}

static Qnn_ErrorHandle_t deregister_memory(const Qnn_MemHandle_t* handles, uint32_t count) {
  note("memDeRegister");
  return 0;
}

static void copy_without_handles(Qnn_Tensor_t* copies, const Qnn_Tensor_t* tensors,
                                 uint32_t count) {
  for (uint32_t i = 0; i < count; ++i) {
    copies[i] = tensors[i];
    Qnn_TensorV1_t* tensor = &copies[i].v1;
    if (tensor->memType != QNN_TENSORMEMTYPE_MEMHANDLE) continue;
    uint32_t size = sizeof(float);
    for (uint32_t axis = 0; axis < tensor->rank; ++axis) size *= tensor->dimensions[axis];
    tensor->memType = QNN_TENSORMEMTYPE_RAW;
    tensor->clientBuf.data = tensors[i].v1.memHandle;
    tensor->clientBuf.dataSize = size;
  }
}

static Qnn_ErrorHandle_t execute(Qnn_GraphHandle_t graph, const Qnn_Tensor_t* inputs,
                                 uint32_t input_count, Qnn_Tensor_t* outputs, uint32_t output_count,
                                 Qnn_ProfileHandle_t profile, Qnn_SignalHandle_t signal) {
  static int runs; /* Each is followed by its second try. */
  if (getenv("DEVICE_RESTART") && runs++ % 2 == 0) return 1007;
  const Qnn_ErrorHandle_t status = planned_failure("graphExecute");
  if (status) lost = latest;
  if (lost) return status ? status : 1007;
  Qnn_Tensor_t read[MOST], written[MOST];
  copy_without_handles(read, inputs, input_count);
  copy_without_handles(written, outputs, output_count);
  return real.graphExecute(graph, read, input_count, written, output_count, profile, signal);
}

Qnn_ErrorHandle_t QnnInterface_getProviders(const QnnInterface_t*** providers, uint32_t* count) {
  static const QnnInterface_t* list[] = {&ours};
  Qnn_ErrorHandle_t (*get)(const QnnInterface_t***, uint32_t*);
  *(void**)&get = dlsym(dlopen(REAL, RTLD_NOW), "QnnInterface_getProviders");
  const Qnn_ErrorHandle_t status = get(providers, count);
  sscanf(getenv("DEVICE_CHIP"), "%u %u %lu", &chip.soc, &chip.architecture, &chip.vtcm_mb);
  ours = *(*providers)[0];
  real = ours.functions;
  ours.functions.deviceGetPlatformInfo = platform_info;
  ours.functions.deviceFreePlatformInfo = free_platform_info;
  ours.functions.deviceCreate = create_device;
  *(void**)&ours.functions.deviceGetInfrastructure = infrastructure;
  ours.functions.contextCreateFromBinary = load;
  ours.functions.contextFree = free_context;
  ours.functions.memRegister = register_memory;
  ours.functions.memDeRegister = deregister_memory;
  ours.functions.graphExecute = execute;
  *providers = list;
  *count = 1;
  return status;
}

static struct {
  void* data;
  int file;
} blocks[256];
static int block_count;

void* rpcmem_alloc(int heap, uint32_t flags, int size) {
  const int file = memfd_create("rpcmem", 0);
  if (heap != 25 || ftruncate(file, size)) return NULL;
  blocks[block_count].file = file;
  return blocks[block_count++].data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

int rpcmem_to_fd(void* data) {
  for (int i = 0; i < block_count; ++i) {
    if (blocks[i].data == data) return blocks[i].file;
  }
  return -1;
}

void rpcmem_free(void* data) { note("rpcmem_free"); }
