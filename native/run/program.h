// A finalized graph, bound to the inputs and outputs of a fused node at one set of shapes.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backend/objects.h"
#include "run/convert.h"

namespace qnn_ep {

// One input of a run.
struct Argument {
  int element_type;
  const int64_t* dimensions;
  size_t rank;
  const void* data;
};

struct Port {
  size_t index;       // Among the fused node's inputs, or its outputs.
  std::string label;  // How errors name it.
  std::vector<int64_t> shape;
  ElementType type, stored_type;   // In ONNX, and in the graph.
  std::shared_ptr<Tensor> tensor;  // Null if the graph has no use for the port.
  // The bytes of an input that the graph was built for, or of an output folded at that time.
  std::optional<std::string> fixed;
};

size_t element_count(const Port& port);

struct Checks {
  bool int32_range = false;  // Integer inputs must fit the 32 bits that the graph computes in.
  bool saturation = false;   // A wider or unsigned output at int32's limit may have overflowed.
  bool half_range = false;   // Float inputs and outputs must be finite in half precision.
  bool quiet_log = false;    // The backend must log no error.
};

class Program {
 public:
  Program(std::string label, std::shared_ptr<Graph> graph, std::vector<Port> inputs,
          std::vector<Port> outputs, Checks checks);

  bool accepts(const std::vector<Argument>& arguments) const;
  // `results` holds a buffer for each of `outputs()`, in that order. They are all written when
  // the check for saturation throws std::overflow_error.
  void run(const std::vector<Argument>& arguments, const std::vector<void*>& results);

  const std::string& label() const { return label_; }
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

  void bind_inputs(const std::vector<Argument>& arguments);
  void check_half_range(const Port& port, const void* data, size_t count) const;

  const std::string label_;
  const std::shared_ptr<Graph> graph_;
  const Checks checks_;
  std::mutex mutex_;  // Guards the descriptors and the staging buffers.
  Side inputs_, outputs_;
};

}  // namespace qnn_ep
