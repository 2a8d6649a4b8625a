/* Replays a recording of QNN calls on a backend library. Valid C11 and C++17; needs no SDK. */
#ifndef QNN_EP_REPLAY_H
#define QNN_EP_REPLAY_H

#include <signal.h>

#include "replay/calls.h"
#include "replay/skeletons.h"

static const QnnInterface_t* open_backend(const char* path) {
  const char* error;
  expose_skeletons(path);
  QnnEp_GetProviders_t* get_providers = load_backend(path, &error);
  if (!get_providers) REFUSE("cannot use %s: %s", path, error);
  const QnnInterface_t** providers = NULL;
  uint32_t count = 0;
  if (get_providers(&providers, &count) != QNN_SUCCESS) count = 0;
  for (uint32_t i = 0; i < count; ++i) {
    if (providers[i]->apiVersion.coreApiVersion.major == 2) return providers[i];
  }
  REFUSE("cannot use %s: it offers no backend with version 2 of the QNN API", path);
  return NULL;
}

/* Each recorded library is played by a backend of its kind if there is one, or else by the first.
 */
static Target* choose_targets(void) {
  Target* targets = NEW(lasting_memory, Target, program->libraries.count);
  for (int given = options.library_count; given--;) {
    const QnnInterface_t* backend = open_backend(options.libraries[given]);
    if (report_file) report("backend", "", "%u", backend->backendId);
    for (size_t i = 0; i < program->libraries.count; ++i) {
      const Library* recorded = &program->libraries.items[i];
      const Target target = {&backend->functions, backend->backendId == recorded->backend_id,
                             (int)recorded->computes};
      if (target.same_kind || !targets[i].same_kind) targets[i] = target;
    }
  }
  return targets;
}

static int is_call_to(const Call* call, const char* function) {
  return !strcmp(call->function, function);
}

/* Whether a call has no meaning on the target, and is left out. */
static int is_moot(const Call* call, const Target* target) {
  if (is_call_to(call, "backendValidateOpConfig")) return !target->same_kind || !target->computed;
  if (strstr(call->function, "SetConfig")) return !target->same_kind || !call->configs.count;
  return is_call_to(call, "deviceFree") && call->device && !handles[call->device];
}

static void announce(const Call* call) {
  const char* name = call->op       ? call->op->name
                     : call->tensor ? program->tensors.items[call->tensor].name
                                    : call->name;
  snprintf(call_title, sizeof call_title, "call %u, %s%s%.100s%s%.500s%s", call->number,
           call->function, call->op ? " " : "", call->op ? call->op->type : "", name ? " '" : "",
           name ? name : "", name ? "'" : "");
  char fields[128];
  snprintf(fields, sizeof fields, "\"call\":%u,\"function\":\"%s\",", call->number, call->function);
  if (report_file || verbose) report("enter", fields, "%s", call_title);
}

/* Reports a status that is news. Returns whether the calls that follow still make sense. */
static int check_status(const Call* call, const Target* target, int status) {
  char fields[32];
  snprintf(fields, sizeof fields, "\"status\":%d,", status);
  const int lacks_devices =
      status == QNN_COMMON_ERROR_NOT_SUPPORTED || call->status == QNN_COMMON_ERROR_NOT_SUPPORTED;
  if (is_call_to(call, "deviceCreate") && lacks_devices) return 1;
  if (status == call->status) {
    /* A client asks the validator in order to be refused. */
    if (status && !is_call_to(call, "backendValidateOpConfig")) {
      ++tally.failures;
      report_held_log();
      report("failure", fields, "%s failed with status %d, as it did when recorded", call_title,
             status);
    }
    return 1;
  }
  if (call->status == NEVER_RETURNED && status == QNN_SUCCESS) {
    report("note", "", "%s succeeded this time", call_title);
    return 1;
  }
  ++tally.differences;
  report_held_log();
  if (call->status == NEVER_RETURNED || !target->computed) {
    report("difference", fields, "%s failed with status %d", call_title, status);
  } else {
    report("difference", fields, "%s returned status %d, recorded %d", call_title, status,
           call->status);
  }
  return status == QNN_SUCCESS || is_call_to(call, "backendValidateOpConfig");
}

/* Frees what the recording left open, since a backend may not survive an exit with live objects. */
static void free_leftovers(const Target* targets) {
  for (size_t i = program->calls.count; i--;) {
    const Call* call = &program->calls.items[i];
    const QnnEp_Functions_t* qnn = targets[call->library].qnn;
    void* handle = take(call->number);
    if (!handle) continue;
    if (strstr(call->function, "contextCreate")) qnn->contextFree(handle, NULL);
    if (is_call_to(call, "profileCreate")) qnn->profileFree(handle);
    if (is_call_to(call, "deviceCreate")) qnn->deviceFree(handle);
    if (is_call_to(call, "backendCreate")) qnn->backendFree(handle);
    if (is_call_to(call, "logCreate")) qnn->logFree(handle);
  }
}

static void check_feeds(void) {
  for (size_t i = 0; i < program->calls.count; ++i) {
    const Call* call = &program->calls.items[i];
    for (size_t input = 0; input < call->inputs.count; ++input) {
      Feed* feed = feed_for(&call->inputs.items[input]);
      if (feed) feed->used = 1;
    }
  }
  for (int i = 0; i < options.feed_count; ++i) {
    const Feed* feed = &options.feeds[i];
    if (!feed->used)
      REFUSE("no run has an input '%s' of %llu bytes", feed->name,
             (unsigned long long)feed->data.size);
  }
}

/* Not safe in a signal handler, but the process is lost already, and the call is what matters. */
static void report_crash(int number) {
  signal(number, SIG_DFL);
  report_held_log();
  report("crash", "", "%s died of signal %d", call_title, number);
  _Exit(EXIT_DIFFERENT);
}

static int conclude(void) {
  const int is_same = !tally.differences && !program->write_failed;
  char fields[160];
  snprintf(fields, sizeof fields, "\"calls\":%u,\"runs\":%u,\"compared\":%u,\"exact\":%u,",
           tally.calls, tally.runs, tally.compared, tally.exact);
  const char* verdict = tally.differences       ? "the replay differs"
                        : program->write_failed ? "the dump is incomplete"
                        : tally.failures        ? "the recorded failure happens again"
                        : !tally.compared ? "the statuses agree, and there is no output to compare"
                        : tally.exact == tally.compared ? "the outputs agree bit for bit"
                                                        : "the outputs agree within tolerance";
  report(is_same ? "passed" : "failed", fields, "%s (calls: %u, runs: %u, outputs compared: %u)",
         verdict, tally.calls, tally.runs, tally.compared);
  return is_same ? EXIT_SAME : EXIT_DIFFERENT;
}

static int replay_main(const Program* recorded, int argc, char** argv) {
  program = recorded;
  parse_options(argc, argv);
  blobs = load_blobs(program, options.params);
  check_feeds();
  const size_t count = program->calls.count;
  const size_t numbers = 1 + (count ? (size_t)program->calls.items[count - 1].number : 0);
  handles = NEW(lasting_memory, void*, numbers);
  tensor_ids = NEW(lasting_memory, uint32_t, numbers);
  if (!verbose) own_stdout = take_stdout();
  const Target* targets = choose_targets();
  for (size_t i = 0; i < program->notes.count; ++i)
    report("note", "", "%s", program->notes.items[i]);
  if (!report_file) { /* Whoever reads the report sees the call and the signal for themselves. */
    const int fatal[] = {SIGSEGV, SIGFPE, SIGABRT, SIGILL};
    for (size_t i = 0; i < sizeof fatal / sizeof *fatal; ++i) signal(fatal[i], report_crash);
  }
  for (size_t i = 0; i < count; ++i) {
    const Call* call = &program->calls.items[i];
    const Target* target = &targets[call->library];
    if (is_moot(call, target)) continue;
    announce(call);
    held_count = 0;
    const int status = (int)(make_call(call, target) & 0xFFFF);
    if (status != QNN_SUCCESS) handles[call->number] = NULL;
    free_all(&call_memory);
    ++tally.calls;
    if (!check_status(call, target, status)) break;
  }
  const int exit_status = conclude();
  snprintf(call_title, sizeof call_title, "the clean-up after the last call");
  free_leftovers(targets);
  return exit_status;
}

#endif
