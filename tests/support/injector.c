/* Forwards every call to the library REAL, but misbehaves as the file PLAN says at that moment.
 *
 * PLAN holds "WHEN WHAT WORD". WHEN is "finalize", for a graph with an op whose type has WORD in
 * it, or "execute", for one with such an output. WHAT is segv, abort, kill, hang, or a status to
 * return. A status that is negative is returned once, and then the plan is deleted.
 */
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "abi/qnn_abi.h"

static QnnInterface_t ours;
static QnnEp_Functions_t real;
static char when[16], what[16], word[64];
static Qnn_GraphHandle_t doomed;

static int planned(const char* call, const char* name) {
  FILE* file = fopen(PLAN, "r");
  if (!file) return 0;
  const int fields = fscanf(file, "%15s %15s %63s", when, what, word);
  fclose(file);
  return fields == 3 && !strcmp(when, call) && strstr(name, word);
}

static Qnn_ErrorHandle_t misbehave(void) {
  if (!strcmp(what, "segv")) raise(SIGSEGV);
  if (!strcmp(what, "abort")) abort();
  if (!strcmp(what, "kill")) raise(SIGKILL);
  if (!strcmp(what, "hang")) {
    FILE* file = fopen(PLAN ".pid", "w");
    fprintf(file, "%d\n", (int)getpid());
    fclose(file);
    for (;;) pause();
  }
  if (atoi(what) < 0) remove(PLAN);
  return (Qnn_ErrorHandle_t)abs(atoi(what));
}

static Qnn_ErrorHandle_t add_node(Qnn_GraphHandle_t graph, Qnn_OpConfig_t op) {
  if (planned("finalize", op.v1.typeName)) doomed = graph;
  return real.graphAddNode(graph, op);
}

static Qnn_ErrorHandle_t finalize(Qnn_GraphHandle_t graph, Qnn_ProfileHandle_t profile,
                                  Qnn_SignalHandle_t signal) {
  if (graph != doomed) return real.graphFinalize(graph, profile, signal);
  doomed = NULL;
  return misbehave();
}

static Qnn_ErrorHandle_t execute(Qnn_GraphHandle_t graph, const Qnn_Tensor_t* inputs,
                                 uint32_t input_count, Qnn_Tensor_t* outputs, uint32_t output_count,
                                 Qnn_ProfileHandle_t profile, Qnn_SignalHandle_t signal) {
  for (uint32_t i = 0; i < output_count; ++i) {
    if (planned("execute", outputs[i].v1.name)) return misbehave();
  }
  return real.graphExecute(graph, inputs, input_count, outputs, output_count, profile, signal);
}

Qnn_ErrorHandle_t QnnInterface_getProviders(const QnnInterface_t*** providers, uint32_t* count) {
  static const QnnInterface_t* list[] = {&ours};
  Qnn_ErrorHandle_t (*get)(const QnnInterface_t***, uint32_t*);
  *(void**)&get = dlsym(dlopen(REAL, RTLD_NOW), "QnnInterface_getProviders");
  const Qnn_ErrorHandle_t status = get(providers, count);
  ours = *(*providers)[0];
  real = ours.functions;
  ours.functions.graphAddNode = add_node;
  ours.functions.graphFinalize = finalize;
  ours.functions.graphExecute = execute;
  *providers = list;
  *count = 1;
  return status;
}
