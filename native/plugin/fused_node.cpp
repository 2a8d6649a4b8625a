#include "plugin/fused_node.h"

#include <pybind11/numpy.h>

#include <cstring>

#include "plugin/graph_reader.h"

namespace qnn_ep {
namespace {

const OrtValue* input(const OrtKernelContext* context, size_t index) {
  const OrtValue* value = nullptr;
  check(ort.KernelContext_GetInput(context, index, &value));
  return value;
}

void* allocate_output(OrtKernelContext* context, size_t index, const std::vector<int64_t>& shape) {
  OrtValue* value = nullptr;
  check(ort.KernelContext_GetOutput(context, index, shape.data(), shape.size(), &value));
  void* data = nullptr;
  check(ort.GetTensorMutableData(value, &data));
  return data;
}

void read_arguments(const OrtKernelContext* context, std::vector<Argument>& arguments) {
  arguments.resize(get(ort.KernelContext_GetInputCount, context));
  for (size_t i = 0; i < arguments.size(); ++i) {
    const OrtValue* value = input(context, i);
    Argument& argument = arguments[i];
    ONNXTensorElementDataType type{};
    check(ort.GetTensorElementTypeAndShapeDataReference(value, &type, &argument.dimensions,
                                                        &argument.rank));
    argument.element_type = type;
    argument.data = get(ort.GetTensorData, value);
  }
}

py::list view_inputs(const OrtKernelContext* context, size_t count) {
  py::list inputs;
  for (size_t i = 0; i < count; ++i) inputs.append(view_tensor(input(context, i)));
  return inputs;
}

std::runtime_error failure(const Program& program, const std::exception& error) {
  return std::runtime_error("qnn_ep: " + program.label() + ": " + error.what());
}

}  // namespace

FusedNode::FusedNode(const py::object& partition)
    : kernel_(partition.attr("kernel").cast<std::shared_ptr<Kernel>>()), partition_(partition) {
  CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    *state = nullptr;
    return nullptr;
  };
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
    return guarded([&] { static_cast<FusedNode*>(self)->compute(context); });
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
}

void FusedNode::compute(OrtKernelContext* context) {
  // Reused, so that a run allocates nothing.
  thread_local std::vector<Argument> arguments;
  thread_local std::vector<void*> results;

  read_arguments(context, arguments);
  std::shared_ptr<Program> program = kernel_->find(arguments);
  if (!program) {
    program = handle_miss(context, arguments.size());
    if (!program) return;
    read_arguments(context, arguments);  // Python may have run another session on this thread.
    if (!program->accepts(arguments)) throw std::logic_error("compiled for the wrong inputs");
  }
  results.clear();
  for (const Port& port : program->outputs()) {
    results.push_back(allocate_output(context, port.index, port.shape));
  }
  try {
    program->run(arguments, results);
  } catch (const CallError& error) {
    throw std::runtime_error(with_python([&] {
      py::list log;
      for (const auto& line : error.log) log.append(decode(line));
      return partition_.call("failed", error.what(), error.status, log).cast<std::string>();
    }));
  } catch (const std::overflow_error& error) {
    const size_t count = arguments.size();
    const auto is_right = [&] {
      return partition_.call("is_exact", view_inputs(context, count)).cast<bool>();
    };
    if (!with_python(is_right)) throw failure(*program, error);
  } catch (const std::exception& error) {
    throw failure(*program, error);
  }
}

std::shared_ptr<Program> FusedNode::handle_miss(OrtKernelContext* context, size_t input_count) {
  return with_python([&]() -> std::shared_ptr<Program> {
    const py::object answer = partition_.call("miss", view_inputs(context, input_count));
    if (py::isinstance<Program>(answer)) return answer.cast<std::shared_ptr<Program>>();

    size_t index = 0;
    for (const py::handle item : answer) {
      const auto array = py::array::ensure(item, py::array::c_style);
      void* data = allocate_output(context, index++, {array.shape(), array.shape() + array.ndim()});
      if (array.size()) std::memcpy(data, array.data(), static_cast<size_t>(array.nbytes()));
    }
    return nullptr;
  });
}

}  // namespace qnn_ep
