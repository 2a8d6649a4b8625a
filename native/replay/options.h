/* The command line of a replay. */
#ifndef QNN_EP_REPLAY_OPTIONS_H
#define QNN_EP_REPLAY_OPTIONS_H

#include "replay/data.h"

static const char USAGE[] =
    "usage: saver_output BACKEND_LIBRARY... [OPTION...]\n"
    "Replays the recorded QNN calls, and compares their statuses and outputs.\n"
    "Exits with 0 if they agree, 1 if not, and 2 for bad input or a damaged dump.\n"
    "  --rtol X, --atol X  compare outputs within these tolerances\n"
    "  --input NAME FILE   feed the raw bytes of FILE to the input NAME\n"
    "  --out FOLDER        save each output as call<N>_output<I>.raw\n"
    "  --params FILE       the data (default: params.bin beside this program)\n"
    "  --report FILE       write JSON lines to FILE, and print nothing\n"
    "  --verbose           print each call, and all of the backend's log\n";

typedef struct {
  const char* name;
  Data data;
  int used;
} Feed;

static struct {
  const char **libraries, *params, *out;
  Feed* feeds;
  int library_count, feed_count;
  double rtol, atol; /* Negative if not given. */
} options;

static double parse_tolerance(const char* option, const char* text) {
  char* end;
  const double value = strtod(text, &end);
  if (end == text || *end || !(value >= 0))
    REFUSE("%s needs a number that is not negative, not '%s'", option, text);
  return value;
}

/* params.bin beside the program, or else in the current folder. */
static const char* default_params(const char* program_path) {
  size_t length = strlen(program_path);
  while (length && program_path[length - 1] != '/' && program_path[length - 1] != '\\') --length;
  char* path = NEW(lasting_memory, char, length + sizeof "params.bin");
  memcpy(path, program_path, length);
  memcpy(path + length, "params.bin", sizeof "params.bin");
  FILE* file = open_file(path, "rb");
  if (file) fclose(file);
  return file ? path : "params.bin";
}

static void parse_options(int argc, char** argv) {
  options.libraries = NEW(lasting_memory, const char*, argc);
  options.feeds = NEW(lasting_memory, Feed, argc);
  options.params = default_params(argv[0]);
  options.rtol = options.atol = -1;
  for (int i = 1; i < argc; ++i) {
    const char* word = argv[i];
    const int left = argc - 1 - i;
    if (word[0] != '-') {
      options.libraries[options.library_count++] = word;
    } else if (!strcmp(word, "--help") || !strcmp(word, "-h")) {
      fputs(USAGE, stdout);
      exit(EXIT_SAME);
    } else if (!strcmp(word, "--verbose")) {
      verbose = 1;
    } else if (!strcmp(word, "--rtol") && left) {
      options.rtol = parse_tolerance(word, argv[++i]);
    } else if (!strcmp(word, "--atol") && left) {
      options.atol = parse_tolerance(word, argv[++i]);
    } else if (!strcmp(word, "--params") && left) {
      options.params = argv[++i];
    } else if (!strcmp(word, "--out") && left) {
      make_folder(options.out = argv[++i]);
    } else if (!strcmp(word, "--report") && left) {
      report_file = open_file(argv[++i], "w");
      if (!report_file) REFUSE("cannot write %s: %s", argv[i], strerror(errno));
    } else if (!strcmp(word, "--input") && left >= 2) {
      Feed* feed = &options.feeds[options.feed_count++];
      feed->name = argv[++i];
      feed->data = read_file(argv[++i]);
    } else {
      REFUSE("%s is not an option, or lacks its value; see --help", word);
    }
  }
  if (!options.library_count) REFUSE("name a backend library, such as libQnnHtp.so; see --help");
}

#endif
