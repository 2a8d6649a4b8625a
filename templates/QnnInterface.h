/* Stands in for the SDK's header when a program written by Qualcomm's Saver is compiled. The
 * program then calls the library that QNN_EP_RECORDER names. */
#include <stdlib.h>

#include "replay/system.h"

static Qnn_ErrorHandle_t QnnInterface_getProviders(const QnnInterface_t*** providers,
                                                   uint32_t* count) {
  const char *path = getenv("QNN_EP_RECORDER"), *error = "QNN_EP_RECORDER is not set";
  QnnEp_GetProviders_t* get_providers = path ? load_backend(path, &error) : NULL;
  if (!get_providers) fprintf(stderr, "%s\n", error);
  if (!get_providers || get_providers(providers, count) != QNN_SUCCESS) exit(2);
  return QNN_SUCCESS;
}

/* Those programs do not notice a short params.bin. */
static inline size_t read_or_exit(void* data, size_t size, size_t count, FILE* file) {
  if (fread(data, size, count, file) != count && size) {
    fprintf(stderr, "params.bin is too short\n");
    exit(2);
  }
  return count;
}
#undef fread
#define fread read_or_exit
