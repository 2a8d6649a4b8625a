#include "run/program.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace qnn_ep {

bool Port::fits(const View& given) const {
  return given.element_type == static_cast<int>(type) &&
         std::equal(shape.begin(), shape.end(), given.dimensions, given.dimensions + given.rank);
}

Program::Side::Side(std::vector<Port> all_ports, bool is_input) : ports(std::move(all_ports)) {
  for (size_t i = 0; i < ports.size(); ++i) {
    const Port& port = ports[i];
    Binding binding{i, port.view().count(), nullptr, {}};
    if (port.fixed && port.fixed->size() != binding.count * element_size(port.type)) {
      throw std::invalid_argument(port.label + " has a fixed value of the wrong size");
    }
    if (!port.tensor) continue;
    const size_t bytes = binding.count * element_size(port.stored_type);
    if (bytes > std::numeric_limits<uint32_t>::max()) {
      throw std::length_error(port.label + " has 4 GiB or more, which QNN cannot hold");
    }
    descriptors.push_back(port.tensor->descriptor);
    descriptors.back().v1.clientBuf.dataSize = static_cast<uint32_t>(bytes);
    if (port.type != port.stored_type) {
      binding.converter = is_input ? find_converter(port.type, port.stored_type)
                                   : find_converter(port.stored_type, port.type);
      binding.staging.resize(bytes / sizeof(uint64_t) + 1);
    }
    bindings.push_back(std::move(binding));
  }
}

Program::Program(std::shared_ptr<Graph> graph, std::vector<Port> inputs, std::vector<Port> outputs,
                 Checks checks)
    : graph_(std::move(graph)),
      checks_(checks),
      inputs_(std::move(inputs), true),
      outputs_(std::move(outputs), false) {}

void Program::check_half_range(const Port& port, const void* data, size_t count) const {
  if (!checks_.half_range) return;
  if (const auto value = find_beyond_half(port.type, data, count)) {
    throw std::range_error(port.label + " holds " + *value +
                           ", which the NPU's half precision cannot represent");
  }
}

void Program::bind_inputs(const void* const* arguments) {
  for (size_t i = 0; i < inputs_.bindings.size(); ++i) {
    Binding& binding = inputs_.bindings[i];
    const Port& port = inputs_.ports[binding.port];
    const void* data = arguments[port.index];
    if (checks_.int32_range) {
      if (const auto value = find_beyond_int32(port.type, data, binding.count)) {
        throw std::range_error(port.label + " holds " + *value +
                               ", which does not fit the 32 bits that QNN computes integers in; "
                               "keep its readers on the CPU with the cpu_nodes option");
      }
    }
    check_half_range(port, data, binding.count);
    if (binding.converter) {
      binding.converter(data, binding.staging.data(), binding.count);
      data = binding.staging.data();
    }
    inputs_.descriptors[i].v1.clientBuf.data = const_cast<void*>(data);
  }
}

void Program::run(const void* const* arguments, void* const* results) {
  refuse_forked_child();  // Before the lock, which another thread may have held at the fork.
  if (graph_) execute(arguments, results);
  for (const Port& port : outputs_.ports) {
    if (port.fixed && !port.fixed->empty()) {
      std::memcpy(results[port.index], port.fixed->data(), port.fixed->size());
    }
  }
}

void Program::execute(const void* const* arguments, void* const* results) {
  const std::lock_guard lock(mutex_);
  bind_inputs(arguments);
  for (size_t i = 0; i < outputs_.bindings.size(); ++i) {
    Binding& binding = outputs_.bindings[i];
    outputs_.descriptors[i].v1.clientBuf.data =
        binding.converter ? binding.staging.data() : results[outputs_.ports[binding.port].index];
  }
  const auto logged = graph_->execute(inputs_.descriptors, outputs_.descriptors);
  if (checks_.quiet_log && !logged.empty()) {
    throw std::runtime_error("graphExecute logged an error: " + logged.front());
  }
  for (const Binding& binding : outputs_.bindings) {
    void* result = results[outputs_.ports[binding.port].index];
    if (binding.converter) binding.converter(binding.staging.data(), result, binding.count);
    mend_lowest_int32(outputs_.ports[binding.port].type, result, binding.count);
    check_half_range(outputs_.ports[binding.port], result, binding.count);
  }
  if (!checks_.saturation) return;
  for (const Binding& binding : outputs_.bindings) {
    const Port& port = outputs_.ports[binding.port];
    if (const auto value =
            find_saturated(port.type, results[outputs_.ports[binding.port].index], binding.count)) {
      throw std::overflow_error(
          port.label + " holds " + *value +
          ", at the limit of the 32 bits that QNN computes integers in, so it may "
          "have overflowed; keep its node on the CPU with the cpu_nodes option");
    }
  }
}

}  // namespace qnn_ep
