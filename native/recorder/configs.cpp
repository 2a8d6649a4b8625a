// A config does not state its size, so only those listed here can be copied. None holds a pointer.
#include <cstring>
#include <map>

#include "recorder/describe.h"

namespace qnn_ep::recorder {
namespace {

using PayloadBytes = std::map<std::pair<ConfigOwner, uint32_t>, size_t>;
using Owner = ConfigOwner;

size_t common_payload(Owner owner, uint32_t option) {
  static const PayloadBytes& sizes = *new PayloadBytes{
      // Never freed: clients call us at exit.
      {{Owner::backend, 1}, 8},  // Error reporting
      {{Owner::context, 1}, 4},  // Priority
      {{Owner::context, 2}, 8},  // Error reporting
      {{Owner::context, 4}, 8},  // Depth of the execution queue
      {{Owner::context, 6}, 8},  // Memory limit
      {{Owner::context, 7}, 1},  // Persistent binary
      {{Owner::context, 8}, 4},  // Binary compatibility
      {{Owner::context, 9}, 1},  // Deferred graph initialisation
      {{Owner::graph, 3}, 4},    // Priority
      {{Owner::graph, 5}, 4},    // Profiling state
      {{Owner::graph, 6}, 4},    // Executions to profile
      {{Owner::profile, 1}, 8},  // Most events
      {{Owner::profile, 2}, 1},  // Op trace
  };
  const auto found = sizes.find({owner, option});
  return found == sizes.end() ? 0 : found->second;
}

size_t htp_payload(Owner owner, uint32_t option) {
  static const PayloadBytes& sizes = *new PayloadBytes{
      {{Owner::device, 0}, 4},    // SoC
      {{Owner::device, 1}, 8},    // Architecture
      {{Owner::device, 2}, 5},    // Signed process domain
      {{Owner::device, 4}, 5},    // Asynchronous execution
      {{Owner::device, 5}, 5},    // Dynamic partitioning
      {{Owner::context, 1}, 1},   // Weight sharing
      {{Owner::context, 3}, 8},   // Budget for reading files
      {{Owner::context, 4}, 1},   // Memory profiling
      {{Owner::context, 5}, 1},   // Shared resources
      {{Owner::context, 6}, 1},   // Estimate of I/O memory
      {{Owner::context, 7}, 1},   // Prepare only
      {{Owner::context, 8}, 1},   // Faster initialisation
      {{Owner::context, 9}, 1},   // No validation of binary sections
      {{Owner::context, 10}, 4},  // How resources are shared
      {{Owner::context, 11}, 1},  // Extended uDMA
      {{Owner::context, 17}, 8},  // Limit on reused I/O
      {{Owner::context, 22}, 1},  // Graph splitting
      {{Owner::context, 26}, 4},  // Its threads
      {{Owner::graph, 1}, 8},     // Optimisation
      {{Owner::graph, 2}, 4},     // Precision
      {{Owner::graph, 3}, 4},     // VTCM in MB
      {{Owner::graph, 4}, 1},     // No folding of Relu into Conv
      {{Owner::graph, 5}, 1},     // No short-depth Conv on HMX
      {{Owner::graph, 6}, 8},     // HVX threads
      {{Owner::graph, 8}, 4},     // Cores
      {{Owner::graph, 9}, 44},    // Parallel execution
      {{Owner::graph, 10}, 4},    // VTCM in bytes
      {{Owner::graph, 11}, 8},    // HMX bounding
      {{Owner::graph, 12}, 1},    // Weight packing
      {{Owner::graph, 13}, 1},    // Same quantization assumed
      {{Owner::graph, 14}, 1},    // Shared I/O buffer
      {{Owner::graph, 15}, 1},    // Fusing activations
      {{Owner::graph, 16}, 1},    // Precise Sigmoid
      {{Owner::graph, 17}, 1},    // Monolithic LSTM
      {{Owner::graph, 20}, 1},    // Clamping overflow
  };
  const auto found = sizes.find({owner, option});
  return found == sizes.end() ? 0 : found->second;
}

std::string name_of(Owner owner) {
  constexpr const char* names[] = {"backend", "context", "device", "graph", "profile"};
  return names[static_cast<int>(owner)];
}

void add_custom(Dump& dump, const QnnInterface_t& provider, Owner owner, const void* custom,
                Array& out) {
  if (provider.backendId != QNN_BACKEND_ID_HTP || !custom) {
    return dump.gap("a custom " + name_of(owner) + " config");
  }
  uint32_t words[16] = {};
  std::memcpy(words, custom, 4);
  const size_t payload = htp_payload(owner, words[0]);
  if (!payload) return dump.gap("custom " + name_of(owner) + " config " + std::to_string(words[0]));
  // A device's payload moved from offset 4 to 8 in some release before 5.47: keep both places.
  const Qnn_Version_t& version = provider.apiVersion.backendApiVersion;
  const size_t start = owner == Owner::device && version.major == 5 && version.minor < 47 ? 4 : 8;
  std::memcpy(words + start / 4, static_cast<const char*>(custom) + start, 8 + payload - start);
  out.add(Object().add("option", 0).add("custom", array_of(words, 2 + (payload + 3) / 4)));
}

}  // namespace

Array describe_configs(Dump& dump, const QnnInterface_t& provider, ConfigOwner owner,
                       const QnnEp_Config_t* const* configs) {
  Array out;
  for (; configs && *configs; ++configs) {
    const QnnEp_Config_t& config = **configs;
    if (config.option == QNN_EP_CONFIG_OPTION_CUSTOM) {
      add_custom(dump, provider, owner, config.customConfig, out);
    } else if (const size_t payload = common_payload(owner, config.option)) {
      uint64_t value = 0;
      std::memcpy(&value, &config.payload, payload);
      out.add(Object().add("option", config.option).add("value", value));
    } else {
      dump.gap(name_of(owner) + " config " + std::to_string(config.option));
    }
  }
  return out;
}

}  // namespace qnn_ep::recorder
