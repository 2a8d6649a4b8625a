/* A recording as tables. saver_output.c spells them out; qnn_ep/saver/worker.py mirrors the types.
 *
 * Tensors and blobs are named by their index in the program's tables, and handles by the number of
 * the call that created them. Zero means none. */
#ifndef QNN_EP_REPLAY_PROGRAM_H
#define QNN_EP_REPLAY_PROGRAM_H

#include "abi/qnn_abi.h"

#define LIST_OF(Type)  \
  struct {             \
    size_t count;      \
    Type const* items; \
  }
#define LIST(Type, ...)                                                                \
  {                                                                                    \
    sizeof((Type const[]){__VA_ARGS__}) / sizeof(Type), (Type const[]) { __VA_ARGS__ } \
  }
#define ALL_OF(array) {sizeof(array) / sizeof((array)[0]), array}
/* C has no empty arrays, so a table that may be empty ends in a row that does not count. */
#define BEFORE_LAST(array) {sizeof(array) / sizeof((array)[0]) - 1, array}

typedef struct {
  uint64_t offset, size, checksum;
  const void* bytes; /* Null for data that is in params.bin. */
} Blob;

typedef struct {
  uint32_t encoding;
  float scale;
  int32_t offset, axis;
  uint32_t bitwidth, blocks, storage;
  uint32_t scales, extra; /* Blobs. */
} Quantization;

typedef struct {
  const char* name;
  uint32_t of; /* The call that creates it, whose id it takes. Otherwise it has `id`. */
  uint32_t id, version, type, format, data_type;
  LIST_OF(uint32_t) dims;
  LIST_OF(uint8_t) dynamic;
  const Quantization* quantization;
  uint32_t data; /* A blob. */
} Tensor;

typedef struct {
  const char* name;
  uint32_t tensor, data_type;
  uint64_t bits;
  const char* text;
} Param;

typedef struct {
  const char *name, *package, *type;
  LIST_OF(Param) params;
  LIST_OF(uint32_t) inputs, outputs;
} Op;

typedef struct {
  uint32_t option;
  uint64_t value;
  LIST_OF(uint32_t) custom; /* The backend's own structure, word by word. */
} Config;

/* An input or an output of a run. */
typedef struct {
  uint32_t tensor, size;
  uint32_t data;     /* A blob: the input, or the output that was recorded. */
  uint32_t expected; /* A blob of doubles, which takes the place of the recorded output. */
  double rtol, atol; /* For `expected`. */
} Buffer;

enum { NEVER_RETURNED = -1 };

typedef struct {
  uint32_t number;
  const char* function;
  int32_t status;
  uint32_t library, log, backend, device, context, graph, profile;
  uint32_t level, tensor, binary;
  const char* name;
  LIST_OF(const char*) package; /* An op package's path, symbol and target. */
  LIST_OF(Config) configs;
  const Op* op;
  LIST_OF(Buffer) inputs, outputs;
} Call;

typedef struct {
  uint32_t backend_id;
  uint32_t computes; /* If not, the recorded statuses and outputs say nothing. */
} Library;

typedef struct {
  LIST_OF(Library) libraries;
  LIST_OF(Blob) blobs;
  LIST_OF(Tensor) tensors;
  LIST_OF(Call) calls;
  LIST_OF(const char*) notes; /* What the recording lacks. */
  uint32_t write_failed;
} Program;

#endif
