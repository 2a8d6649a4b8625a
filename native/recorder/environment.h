// How a client that knows nothing of the recorder sets it up.
#pragma once

#include <string>

#include "platform.h"

namespace qnn_ep::recorder {

// The real backend library. Without a folder, the system's loader looks for it.
inline std::string backend_from_environment() {
  const std::string path = platform::environment("QNN_EP_RECORD_BACKEND");
  return path.empty() ? platform::library_name("QnnHtp") : path;
}

}  // namespace qnn_ep::recorder
