/* Memory and files. All of params.bin that the calls need is read and checked before the first. */
#ifndef QNN_EP_REPLAY_DATA_H
#define QNN_EP_REPLAY_DATA_H

#include <errno.h>

#include "replay/checksum.h"
#include "replay/report.h"
#include "replay/system.h"

/* Memory that is freed together: after each call, or at the end. */
typedef struct Allocation {
  struct Allocation* previous;
  uint64_t padding; /* Keeps what follows as aligned as malloc made it. */
} Allocation;
static Allocation *call_memory, *lasting_memory;

static void* allocate(Allocation** pool, uint64_t size) {
  Allocation* block =
      size < (uint64_t)1 << 48 ? (Allocation*)calloc(1, sizeof(Allocation) + size) : NULL;
  if (!block) REFUSE("no memory for %llu bytes", (unsigned long long)size);
  block->previous = *pool;
  *pool = block;
  return block + 1;
}
#define NEW(pool, Type, count) ((Type*)allocate(&pool, sizeof(Type) * (uint64_t)(count)))

static void free_all(Allocation** pool) {
  while (*pool) {
    Allocation* block = *pool;
    *pool = block->previous;
    free(block);
  }
}

typedef struct {
  void* bytes;
  uint64_t size;
} Data;

static FILE* open_to_read(const char* path, uint64_t* size) {
  FILE* file = open_file(path, "rb");
  /* Reading is what fails on a folder. */
  if (!file || (fgetc(file) == EOF && ferror(file)) || !file_size(file, size)) {
    REFUSE("cannot read %s: %s", path, strerror(errno));
  }
  return file;
}

static Data read_range(FILE* file, const char* path, uint64_t offset, uint64_t size) {
  const Data data = {allocate(&lasting_memory, size), size};
  if (!seek_to(file, offset) || fread(data.bytes, 1, size, file) != size)
    REFUSE("cannot read %s", path);
  return data;
}

static Data read_file(const char* path) {
  uint64_t size = 0;
  FILE* file = open_to_read(path, &size);
  const Data data = read_range(file, path, 0, size);
  fclose(file);
  return data;
}

static void write_file(const char* path, Data data) {
  FILE* file = open_file(path, "wb");
  if (!file || fwrite(data.bytes, 1, data.size, file) != data.size || fclose(file) != 0) {
    REFUSE("cannot write %s: %s", path, strerror(errno));
  }
}

/* The data of each blob, by its index. */
static Data* load_blobs(const Program* program, const char* path) {
  Data* loaded = NEW(lasting_memory, Data, program->blobs.count);
  uint64_t available = 0;
  FILE* file = open_to_read(path, &available);
  for (size_t i = 1; i < program->blobs.count; ++i) {
    const Blob* blob = &program->blobs.items[i];
    const unsigned long long offset = blob->offset, size = blob->size;
    if (blob->bytes) {
      loaded[i].bytes = (void*)blob->bytes;
      loaded[i].size = size;
      continue;
    }
    if (offset > available || size > available - offset) {
      REFUSE("%s is too short: it has %llu bytes, and the dump needs %llu at offset %llu", path,
             (unsigned long long)available, size, offset);
    }
    loaded[i] = read_range(file, path, offset, size);
    if (checksum(loaded[i].bytes, size) != blob->checksum) {
      REFUSE("%s is damaged: wrong checksum for the %llu bytes at offset %llu", path, size, offset);
    }
  }
  fclose(file);
  return loaded;
}

#endif
