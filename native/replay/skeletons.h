/* Tells the NPU's loader where HTP's "skel" libraries are: the halves that run on the NPU itself.
 */
#ifndef QNN_EP_REPLAY_SKELETONS_H
#define QNN_EP_REPLAY_SKELETONS_H

#include "replay/system.h"

enum { SKELETON_PATH_BYTES = 4096 };

static inline int list_has(const char* list, const char* entry) {
  const size_t length = strlen(entry);
  for (const char* found = list; (found = strstr(found, entry)) != NULL; found += length) {
    if ((found == list || found[-1] == ';') && (!found[length] || found[length] == ';')) return 1;
  }
  return 0;
}

/* The user's own folders stay first. */
static inline void add_if_it_has_skeleton(const char* folder, int architecture) {
  char file[SKELETON_PATH_BYTES + 32], list[4 * SKELETON_PATH_BYTES];
  snprintf(file, sizeof file, "%s/libQnnHtpV%dSkel.so", folder, architecture);
  FILE* skeleton = open_file(file, "rb");
  if (!skeleton) return;
  fclose(skeleton);
  get_variable("ADSP_LIBRARY_PATH", list, sizeof list);
  const size_t used = strlen(list), room = sizeof list - used;
  if (list_has(list, folder)) return;
  if ((size_t)snprintf(list + used, room, "%s%s", used ? ";" : "", folder) < room)
    set_variable("ADSP_LIBRARY_PATH", list);
}

/* Before the backend is loaded. A wheel has them beside it, and an SDK in folders of their own. */
static inline void expose_skeletons(const char* backend) {
  static const int architectures[] = {68, 69, 73, 75, 79, 81, 85, 89};
  int length = (int)strlen(backend);
  while (length && backend[length] != '/' && backend[length] != '\\') --length;
  if (!length || length > SKELETON_PATH_BYTES - 32) return;
  for (size_t i = 0; i < sizeof architectures / sizeof *architectures; ++i) {
    char folder[SKELETON_PATH_BYTES];
    snprintf(folder, sizeof folder, "%.*s", length, backend);
    add_if_it_has_skeleton(folder, architectures[i]);
    snprintf(folder, sizeof folder, "%.*s/../hexagon-v%d/unsigned", length, backend,
             architectures[i]);
    add_if_it_has_skeleton(folder, architectures[i]);
  }
}

#endif
