#include "plugin/fused_node.h"

#include <pybind11/stl.h>

#include "backend/objects.h"
#include "plugin/cpu_step.h"
#include "plugin/python_steps.h"

namespace qnn_ep {
namespace {

class ContextOutputs final : public Outputs {
 public:
  explicit ContextOutputs(OrtKernelContext* context) : context_(context) {}

  void* buffer(size_t index, const int64_t* dimensions, size_t rank) override {
    OrtValue* value = nullptr;
    check(ort.KernelContext_GetOutput(context_, index, dimensions, rank, &value));
    void* data = nullptr;
    check(ort.GetTensorMutableData(value, &data));
    return data;
  }

 private:
  OrtKernelContext* context_;
};

void read_inputs(const OrtKernelContext* context, std::vector<View>& inputs) {
  inputs.resize(get(ort.KernelContext_GetInputCount, context));
  for (size_t i = 0; i < inputs.size(); ++i) {
    const OrtValue* value = nullptr;
    check(ort.KernelContext_GetInput(context, i, &value));
    inputs[i] = view_of(value);
  }
}

}  // namespace

FusedNode::FusedNode(const py::object& node)
    : table_(node.attr("table").cast<std::shared_ptr<RunnerTable>>()),
      label_(node.attr("label").cast<std::string>()),
      node_(node) {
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
  refuse_forked_child();  // Before any lock, which another thread may have held at the fork.
  try {
    auto frame = table_->borrow_frame();
    run(*frame, context);
    table_->give_back(std::move(frame));
  } catch (const CallError& error) {
    throw std::runtime_error(with_python([&] {
      py::list log;
      for (const auto& line : error.log) log.append(decode(line));
      return node_.call("failed", error.what(), error.status, log).cast<std::string>();
    }));
  } catch (const PythonError&) {
    throw;
  } catch (const std::exception& error) {
    throw std::runtime_error("qnn_ep: " + label_ + ": " + error.what());
  }
}

void FusedNode::run(Frame& frame, OrtKernelContext* context) {
  read_inputs(context, frame.slots);
  const size_t input_count = frame.slots.size();
  ContextOutputs outputs(context);
  const auto succeeds = [&](const Runner& runner) {
    if (!runner.run(frame, input_count, outputs)) return false;
    table_->mark_used(runner.key);
    return true;
  };
  // A runner that Python builds may give way to one for a bound cache, and that to a trusted one.
  for (int built = 0; built < 4;) {
    const uint64_t version = table_->version();
    std::vector<size_t> declined;  // The keys of the runners that have turned this run down.
    while (const auto runner = table_->find(frame.slots, declined)) {
      if (succeeds(*runner)) return;
      declined.push_back(runner->key);
    }
    const auto runner = with_python([&] {
      py::list tensors;
      for (size_t i = 0; i < input_count; ++i) tensors.append(to_python(frame.slots[i]));
      return node_.call("miss", tensors, declined, version).cast<std::shared_ptr<Runner>>();
    });
    if (!runner) continue;  // Another thread has changed the table meanwhile.
    if (runner->accepts(frame.slots) && succeeds(*runner)) return;
    ++built;
  }
  throw std::logic_error("its runner was built for other inputs");
}

}  // namespace qnn_ep
