/* Making one recorded call. */
#ifndef QNN_EP_REPLAY_CALLS_H
#define QNN_EP_REPLAY_CALLS_H

#include "replay/marshal.h"
#include "replay/options.h"

/* The backend that stands in for a recorded library. */
typedef struct {
  const QnnEp_Functions_t* qnn;
  int same_kind, computed;
} Target;

static char call_title[MESSAGE_SIZE / 2];
static struct {
  unsigned calls, runs, compared, exact, differences, failures;
} tally;

static Feed* feed_for(const Buffer* input) {
  for (int i = 0; i < options.feed_count; ++i) {
    Feed* feed = &options.feeds[i];
    if (!strcmp(feed->name, program->tensors.items[input->tensor].name) &&
        feed->data.size == input->size)
      return feed;
  }
  return NULL;
}

static Qnn_Tensor_t* make_buffers(const Buffer* buffers, size_t count) {
  Qnn_Tensor_t* tensors = NEW(call_memory, Qnn_Tensor_t, count);
  for (size_t i = 0; i < count; ++i) {
    tensors[i] = make_tensor(buffers[i].tensor);
    tensors[i].v2.clientBuf.data = buffers[i].size ? allocate(&call_memory, buffers[i].size) : NULL;
    tensors[i].v2.clientBuf.dataSize = buffers[i].size;
  }
  return tensors;
}

static void check_output(const Call* call, const Target* target, unsigned index, Data actual) {
  const Buffer* output = &call->outputs.items[index];
  const Tensor* tensor = &program->tensors.items[output->tensor];
  const Format format = format_of(tensor);
  Tolerance tolerance = {target->same_kind && options.rtol < 0 && options.atol < 0, options.rtol,
                         options.atol};
  Difference found;
  if (output->expected) {
    tolerance.same_bits = 0;
    if (options.rtol < 0) tolerance.rtol = output->rtol;
    if (options.atol < 0) tolerance.atol = output->atol;
    found = compare(actual, format, blobs[output->expected], DOUBLES, tolerance);
  } else if (output->data && target->computed) {
    found = compare(actual, format, blobs[output->data], format, tolerance);
  } else {
    return;
  }
  ++tally.compared;
  tally.exact += (unsigned)tolerance.same_bits;
  if (!found.wrong) return;
  ++tally.differences;
  char fields[160];
  snprintf(fields, sizeof fields,
           "\"output\":%u,\"wrong\":%llu,\"elements\":%llu,\"largest\":\"%.9g\",", index,
           found.wrong, found.elements, found.largest);
  report("difference", fields,
         "%s: output '%.500s' differs in %llu of %llu elements, by up to %.6g; element %llu is "
         "%.9g, %s %.9g",
         call_title, tensor->name, found.wrong, found.elements, found.largest, found.first,
         found.first_actual, output->expected ? "expected" : "recorded", found.first_reference);
}

static Qnn_ErrorHandle_t execute(const Call* call, const Target* target) {
  Qnn_Tensor_t* inputs = make_buffers(call->inputs.items, call->inputs.count);
  Qnn_Tensor_t* outputs = make_buffers(call->outputs.items, call->outputs.count);
  int as_recorded = 1;
  for (size_t i = 0; i < call->inputs.count; ++i) {
    const Buffer* input = &call->inputs.items[i];
    const Feed* feed = feed_for(input);
    const Data data = feed ? feed->data : blobs[input->data];
    if (data.size && data.size == input->size)
      memcpy(inputs[i].v2.clientBuf.data, data.bytes, data.size);
    if (feed) as_recorded = 0;
  }
  const Qnn_ErrorHandle_t status =
      target->qnn->graphExecute(handles[call->graph], inputs, (uint32_t)call->inputs.count, outputs,
                                (uint32_t)call->outputs.count, handles[call->profile], NULL);
  if (status != QNN_SUCCESS) return status;
  ++tally.runs;
  for (unsigned i = 0; i < call->outputs.count; ++i) {
    const Qnn_ClientBuffer_t buffer = outputs[i].v2.clientBuf;
    const Data actual = {buffer.data, buffer.dataSize};
    if (as_recorded) check_output(call, target, i, actual);
    if (options.out && actual.size) {
      const size_t size = strlen(options.out) + 64;
      char* path = NEW(call_memory, char, size);
      snprintf(path, size, "%s/call%u_output%u.raw", options.out, call->number, i);
      write_file(path, actual);
    }
  }
  return status;
}

static Qnn_ErrorHandle_t create_tensor(const Call* call,
                                       Qnn_ErrorHandle_t (*create)(void*, Qnn_Tensor_t*),
                                       void* owner) {
  Qnn_Tensor_t* tensor = make_tensors(&call->tensor, 1);
  const Qnn_ErrorHandle_t status = create(owner, tensor);
  tensor_ids[call->number] = tensor->v2.id;
  return status;
}

static Qnn_ErrorHandle_t get_binary(const QnnEp_Functions_t* qnn, void* context) {
  uint64_t size = 0;
  const Qnn_ErrorHandle_t status = qnn->contextGetBinarySize(context, &size);
  return status ? status
                : qnn->contextGetBinary(context, allocate(&call_memory, size), size, &size);
}

/* The handle, for the last time. */
static void* take(uint32_t number) {
  void* handle = handles[number];
  handles[number] = NULL;
  return handle;
}

static Qnn_ErrorHandle_t make_call(const Call* call, const Target* target) {
  const QnnEp_Functions_t* qnn = target->qnn;
  void *log = handles[call->log], *backend = handles[call->backend],
       *device = handles[call->device];
  void *context = handles[call->context], *graph = handles[call->graph],
       *profile = handles[call->profile];
  void** created = &handles[call->number];
  /* Configs mean something only to the kind of backend that they were made for. */
  const QnnEp_Config_t** configs = target->same_kind ? make_configs(call) : NULL;
  const Data binary = blobs[call->binary];
  const char* const* package = call->package.items;
  uint64_t size;

#define ON(name, result)              \
  if (!strcmp(call->function, #name)) \
  return qnn->name ? result : (Qnn_ErrorHandle_t)QNN_COMMON_ERROR_NOT_SUPPORTED
#define CALL(name, ...) ON(name, qnn->name(__VA_ARGS__))
  ON(graphExecute, execute(call, target));
  ON(tensorCreateGraphTensor, create_tensor(call, qnn->tensorCreateGraphTensor, graph));
  ON(tensorCreateContextTensor, create_tensor(call, qnn->tensorCreateContextTensor, context));
  CALL(graphAddNode, graph, make_op(call->op));
  CALL(graphCreate, context, call->name, configs, created);
  CALL(graphRetrieve, context, call->name, created);
  CALL(graphSetConfig, graph, configs);
  CALL(graphFinalize, graph, profile, NULL);
  CALL(contextCreate, backend, device, configs, created);
  CALL(contextCreateFromBinary, backend, device, configs, binary.bytes, binary.size, created,
       profile);
  CALL(contextSetConfig, context, configs);
  CALL(contextGetBinarySize, context, &size);
  ON(contextGetBinary, get_binary(qnn, context));
  CALL(contextFree, take(call->context), profile);
  CALL(backendCreate, log, configs, created);
  CALL(backendSetConfig, backend, configs);
  CALL(backendRegisterOpPackage, backend, package[0], package[1], *package[2] ? package[2] : NULL);
  CALL(backendValidateOpConfig, backend, make_op(call->op));
  CALL(backendFree, take(call->backend));
  CALL(deviceCreate, log, configs, created);
  CALL(deviceSetConfig, device, configs);
  CALL(deviceFree, take(call->device));
  CALL(profileCreate, backend, call->level, created);
  CALL(profileSetConfig, profile, configs);
  CALL(profileFree, take(call->profile));
  CALL(logCreate, hold_log, call->level, created);
  CALL(logSetLogLevel, log, call->level);
  CALL(logFree, take(call->log));
#undef CALL
#undef ON
  REFUSE("call %u is to the unknown function %s", call->number, call->function);
  return QNN_COMMON_ERROR_GENERAL;
}

#endif
