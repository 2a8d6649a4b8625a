// What a context binary holds, as read by QNN's System library.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backend/descriptors.h"

namespace qnn_ep {

struct StoredGraph {
  std::string name;
  Tensors inputs, outputs;
};

struct BinaryInfo {
  uint32_t backend_id;
  std::string build_id;
  std::vector<StoredGraph> graphs;
  uint64_t spill_fill_bytes;  // The most that a graph keeps outside the chip during a run.
};

BinaryInfo read_binary_info(const std::string& system_library, std::string_view binary);

}  // namespace qnn_ep
