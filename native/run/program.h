// A finalized graph, with the conversions and checks at its edge.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backend/objects.h"
#include "run/convert.h"
#include "run/frame.h"

namespace qnn_ep {

struct Port {
  size_t index;       // Among the program's inputs, or its outputs.
  std::string label;  // How errors name it.
  std::vector<int64_t> shape;
  ElementType type, stored_type;     // In ONNX, and in the graph.
  std::shared_ptr<Tensor> tensor;    // Null if the graph has no use for the port.
  std::optional<std::string> fixed;  // The bytes of an output that was folded into a constant.

  View view() const { return {static_cast<int>(type), shape.data(), shape.size(), nullptr}; }
  bool fits(const View& given) const;
};

struct Checks {
  bool int32_range = false;  // Integer inputs must fit the 32 bits that the graph computes in.
  bool saturation = false;   // A wider or unsigned output at int32's limit may have overflowed.
  bool half_range = false;   // Float inputs and outputs must be finite in half precision.
  bool quiet_log = false;    // The backend must log no error.
};

class Program {
 public:
  Program(std::shared_ptr<Graph> graph, std::vector<Port> inputs, std::vector<Port> outputs,
          Checks checks);

  // Each has a buffer for each port, by its index. The check for saturation throws
  // std::overflow_error.
  void run(const void* const* arguments, void* const* results);

  const std::vector<Port>& inputs() const { return inputs_.ports; }
  const std::vector<Port>& outputs() const { return outputs_.ports; }

 private:
  struct Binding {
    size_t port, count;
    Converter converter;
    std::vector<uint64_t> staging;
  };
  struct Side {
    Side(std::vector<Port> all_ports, bool is_input);
    std::vector<Port> ports;
    std::vector<Binding> bindings;
    std::vector<Qnn_Tensor_t> descriptors;
  };

  void execute(const void* const* arguments, void* const* results);
  void bind_inputs(const void* const* arguments);
  void check_half_range(const Port& port, const void* data, size_t count) const;

  const std::shared_ptr<Graph> graph_;
  const Checks checks_;
  std::mutex mutex_;  // Guards the descriptors and the staging buffers.
  Side inputs_, outputs_;
};

}  // namespace qnn_ep
