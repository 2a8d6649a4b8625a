// The replay engine as a library. It keeps global state and may exit: use it once, in a process of
// its own.
#include "platform.h"
#include "replay/qnn_replay.h"

QNN_EP_EXPORT int qnn_ep_replay(const Program* recorded, int argc, char** argv) {
  return replay_main(recorded, argc, argv);
}

QNN_EP_EXPORT uint64_t qnn_ep_checksum(const void* data, uint64_t size) {
  return checksum(data, size);
}
