/* What a replay says: lines for a person, or with --report, JSON lines for a program. */
#ifndef QNN_EP_REPLAY_REPORT_H
#define QNN_EP_REPLAY_REPORT_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "replay/program.h"

enum { EXIT_SAME = 0, EXIT_DIFFERENT = 1, EXIT_BAD_INPUT = 2, MESSAGE_SIZE = 2048 };

static FILE *report_file, *own_stdout;
static int verbose;

/* Names come from a model, so none of their bytes may act as JSON or steer a terminal. */
static void escape(const char* text, char* out) {
  for (const unsigned char* c = (const unsigned char*)text; *c; ++c) {
    const int c1_control = c[0] == 0xC2 && c[1] >= 0x80 && c[1] < 0xA0;
    if (c1_control) ++c;
    if (c1_control || *c < 0x20 || *c == 0x7F || (report_file && (*c == '"' || *c == '\\'))) {
      out += snprintf(out, 7, "\\u%04x", *c);
    } else {
      *out++ = (char)*c;
    }
  }
  *out = 0;
}

/* `fields` is more JSON for the report, each member followed by a comma. */
static void report_list(const char* event, const char* fields, const char* format,
                        va_list arguments) {
  char message[MESSAGE_SIZE], escaped[6 * MESSAGE_SIZE];
  vsnprintf(message, sizeof message, format, arguments);
  for (size_t end = strlen(message); end && message[end - 1] == '\n';) message[--end] = 0;
  escape(message, escaped);
  FILE* out = report_file ? report_file : own_stdout ? own_stdout : stdout;
  if (report_file) {
    fprintf(out, "{\"event\":\"%s\",%s\"message\":\"%s\"}\n", event, fields, escaped);
  } else {
    if (!strcmp(event, "error") || !strcmp(event, "log")) out = stderr;
    fprintf(out, "%s: %s\n", event, escaped);
  }
  fflush(out);
}

static void report(const char* event, const char* fields, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  report_list(event, fields, format, arguments);
  va_end(arguments);
}

#define REFUSE(...) (report("error", "", __VA_ARGS__), exit(EXIT_BAD_INPUT))

/* Backends log errors in calls that go well too, so the first few wait for a call that does not. */
enum { HELD_LINES = 6 };
static char held_log[HELD_LINES][MESSAGE_SIZE];
static unsigned held_count;

static void hold_log(const char* format, QnnLog_Level_t level, uint64_t time, va_list arguments) {
  (void)time;
  const unsigned line = held_count;
  if (verbose) {
    report_list("log", "", format, arguments);
  } else if (level == QNN_LOG_LEVEL_ERROR && line < HELD_LINES) {
    held_count = line + 1;
    vsnprintf(held_log[line], MESSAGE_SIZE, format, arguments);
  }
}

static void report_held_log(void) {
  for (unsigned line = 0; line < held_count; ++line) report("log", "", "%s", held_log[line]);
}

#endif
