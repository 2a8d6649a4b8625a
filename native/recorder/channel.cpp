#include "recorder/channel.h"

#include <cstring>

#include "recorder/call.h"

namespace qnn_ep::recorder {
namespace {

Array describe_version(const Qnn_Version_t& version) {
  return Array().add(version.major).add(version.minor).add(version.patch);
}

uint64_t buffer_bytes(const Qnn_Tensor_t* tensors, uint32_t count) {
  uint64_t bytes = 0;
  for (uint32_t i = 0; tensors && i < count; ++i) {
    if (const Qnn_ClientBuffer_t* buffer = client_buffer(tensors[i])) bytes += buffer->dataSize;
  }
  return bytes;
}

}  // namespace

Channel::Channel(std::shared_ptr<Dump> dump, const QnnInterface_t* real, bool computes,
                 uint32_t backend_id)
    : dump_(std::move(dump)), target_(real && computes ? real->functions : null_backend()) {
  provider_.backendId = real ? real->backendId : backend_id;
  provider_.providerName = real ? real->providerName : "QNN_EP_RECORDER";
  provider_.apiVersion = real ? real->apiVersion : Qnn_ApiVersion_t{{2, 36, 0}, {5, 47, 0}};
  provider_.functions = target_;
  const char* build = nullptr;
  if (real) {
    provider_.functions.backendGetApiVersion = real->functions.backendGetApiVersion;
    provider_.functions.backendGetBuildId = real->functions.backendGetBuildId;
    if (real->functions.backendGetBuildId) real->functions.backendGetBuildId(&build);
  }
  dump_->write([&] {
    library_ = dump_->new_library();
    Object record;
    record.add("library", library_).add("backend_id", provider_.backendId).add("build", build);
    record.add("api", describe_version(provider_.apiVersion.coreApiVersion));
    dump_->append(record.add("computes", this->computes()));
  });
}

bool Channel::computes() const { return &target_ != &null_backend(); }

Channel::Function Channel::pass_unrecorded(size_t slot) noexcept {
#define QNN_EP_NAME(name, parameters) #name,
  static constexpr const char* names[] = {QNN_EP_FUNCTIONS(QNN_EP_NAME)};
  dump_->write([&] {
    dump_->gap(slot < std::size(names) ? names[slot]
                                       : "the function in slot " + std::to_string(slot));
  });
  // Read only now: that the client calls it is our only sign that the backend has this slot.
  Function function;
  std::memcpy(&function, reinterpret_cast<const char*>(&target_) + slot * sizeof function,
              sizeof function);
  return function;
}

Status Channel::logCreate(QnnLog_Callback_t callback, QnnLog_Level_t level, void** log) {
  Call call(*this, __func__, [&](Call& c) { c.arguments.add("level", level); });
  return call.leave_with(target_.logCreate(callback, level, log), Kind::log, log);
}

Status Channel::logSetLogLevel(void* log, QnnLog_Level_t level) {
  Call call(*this, __func__, [&](Call& c) { c.on(Kind::log, log).arguments.add("level", level); });
  return call.leave(target_.logSetLogLevel(log, level));
}

Status Channel::logFree(void* log) {
  Call call(*this, __func__, [&](Call& c) { c.freeing(Kind::log, log); });
  return call.leave(target_.logFree(log));
}

Status Channel::backendCreate(void* log, Configs configs, void** backend) {
  Call call(*this, __func__,
            [&](Call& c) { c.on(Kind::log, log).with(ConfigOwner::backend, configs); });
  return call.leave_with(target_.backendCreate(log, configs, backend), Kind::backend, backend);
}

Status Channel::backendSetConfig(void* backend, Configs configs) {
  Call call(*this, __func__,
            [&](Call& c) { c.on(Kind::backend, backend).with(ConfigOwner::backend, configs); });
  return call.leave(target_.backendSetConfig(backend, configs));
}

Status Channel::backendRegisterOpPackage(void* backend, const char* path, const char* symbol,
                                         const char* target) {
  Call call(*this, __func__, [&](Call& c) {
    c.on(Kind::backend, backend)
        .arguments.add("package", Array().add(path).add(symbol).add(target));
  });
  return call.leave(target_.backendRegisterOpPackage(backend, path, symbol, target));
}

Status Channel::backendValidateOpConfig(void* backend, Qnn_OpConfig_t op) {
  Call call(*this, __func__, [&](Call& c) {
    const auto operand = [&](const Qnn_Tensor_t& tensor) -> Json {
      return symbols_.describe_operand(*dump_, nullptr, tensor, true);
    };
    c.on(Kind::backend, backend).arguments.add("op", describe_op(*dump_, op, operand));
  });
  return call.leave(target_.backendValidateOpConfig(backend, op));
}

Status Channel::backendFree(void* backend) {
  Call call(*this, __func__, [&](Call& c) { c.freeing(Kind::backend, backend); });
  return call.leave(target_.backendFree(backend));
}

Status Channel::deviceCreate(void* log, Configs configs, void** device) {
  Call call(*this, __func__,
            [&](Call& c) { c.on(Kind::log, log).with(ConfigOwner::device, configs); });
  return call.leave_with(target_.deviceCreate(log, configs, device), Kind::device, device);
}

Status Channel::deviceSetConfig(void* device, Configs configs) {
  Call call(*this, __func__,
            [&](Call& c) { c.on(Kind::device, device).with(ConfigOwner::device, configs); });
  return call.leave(target_.deviceSetConfig(device, configs));
}

Status Channel::deviceFree(void* device) {
  Call call(*this, __func__, [&](Call& c) { c.freeing(Kind::device, device); });
  return call.leave(target_.deviceFree(device));
}

Status Channel::profileCreate(void* backend, QnnProfile_Level_t level, void** profile) {
  Call call(*this, __func__,
            [&](Call& c) { c.on(Kind::backend, backend).arguments.add("level", level); });
  return call.leave_with(target_.profileCreate(backend, level, profile), Kind::profile, profile);
}

Status Channel::profileSetConfig(void* profile, Configs configs) {
  Call call(*this, __func__,
            [&](Call& c) { c.on(Kind::profile, profile).with(ConfigOwner::profile, configs); });
  return call.leave(target_.profileSetConfig(profile, configs));
}

Status Channel::profileFree(void* profile) {
  Call call(*this, __func__, [&](Call& c) { c.freeing(Kind::profile, profile); });
  return call.leave(target_.profileFree(profile));
}

Status Channel::contextCreate(void* backend, void* device, Configs configs, void** context) {
  Call call(*this, __func__, [&](Call& c) {
    c.on(Kind::backend, backend).on(Kind::device, device).with(ConfigOwner::context, configs);
  });
  return call.leave_with(target_.contextCreate(backend, device, configs, context), Kind::context,
                         context);
}

Channel::Call Channel::enter_binary(void* backend, void* device, Configs configs,
                                    const void* binary, uint64_t size, void* profile) {
  return Call(*this, "contextCreateFromBinary", [&](Call& c) {
    c.on(Kind::backend, backend)
        .on(Kind::device, device)
        .on(Kind::profile, profile)
        .with(ConfigOwner::context, configs);
    if (binary) c.arguments.add("binary", dump_->store(binary, size));
  });
}

Status Channel::contextCreateFromBinary(void* backend, void* device, Configs configs,
                                        const void* binary, uint64_t size, void** context,
                                        void* profile) {
  Call call = enter_binary(backend, device, configs, binary, size, profile);
  const Status status =
      target_.contextCreateFromBinary(backend, device, configs, binary, size, context, profile);
  return call.leave_with(status, Kind::context, context);
}

Status Channel::contextCreateFromBinaryWithSignal(void* backend, void* device, Configs configs,
                                                  const void* binary, uint64_t size, void** context,
                                                  void* profile, void* signal) {
  Call call = enter_binary(backend, device, configs, binary, size, profile);
  const Status status = target_.contextCreateFromBinaryWithSignal(backend, device, configs, binary,
                                                                  size, context, profile, signal);
  return call.leave_with(status, Kind::context, context);
}

Status Channel::contextSetConfig(void* context, Configs configs) {
  Call call(*this, __func__,
            [&](Call& c) { c.on(Kind::context, context).with(ConfigOwner::context, configs); });
  return call.leave(target_.contextSetConfig(context, configs));
}

Status Channel::contextGetBinarySize(void* context, uint64_t* size) {
  Call call(*this, __func__, [&](Call& c) { c.on(Kind::context, context); });
  return call.leave(target_.contextGetBinarySize(context, size));
}

Status Channel::contextGetBinary(void* context, void* buffer, uint64_t size, uint64_t* written) {
  Call call(*this, __func__, [&](Call& c) { c.on(Kind::context, context); });
  return call.leave(target_.contextGetBinary(context, buffer, size, written));
}

Status Channel::contextFree(void* context, void* profile) {
  Call call(*this, __func__,
            [&](Call& c) { c.on(Kind::profile, profile).freeing(Kind::context, context); });
  return call.leave(target_.contextFree(context, profile));
}

Status Channel::graphCreate(void* context, const char* name, Configs configs, void** graph) {
  Call call(*this, __func__, [&](Call& c) {
    c.on(Kind::context, context).with(ConfigOwner::graph, configs).arguments.add("name", name);
  });
  return call.leave_with(target_.graphCreate(context, name, configs, graph), Kind::graph, graph,
                         context);
}

Status Channel::graphRetrieve(void* context, const char* name, void** graph) {
  Call call(*this, __func__,
            [&](Call& c) { c.on(Kind::context, context).arguments.add("name", name); });
  return call.leave_with(target_.graphRetrieve(context, name, graph), Kind::graph, graph, context);
}

Status Channel::graphSetConfig(void* graph, Configs configs) {
  Call call(*this, __func__,
            [&](Call& c) { c.on(Kind::graph, graph).with(ConfigOwner::graph, configs); });
  return call.leave(target_.graphSetConfig(graph, configs));
}

Status Channel::graphAddNode(void* graph, Qnn_OpConfig_t op) {
  Call call(*this, __func__, [&](Call& c) {
    const auto operand = [&](const Qnn_Tensor_t& tensor) -> Json {
      return symbols_.describe_operand(*dump_, graph, tensor, true);
    };
    c.on(Kind::graph, graph).arguments.add("op", describe_op(*dump_, op, operand));
  });
  return call.leave(target_.graphAddNode(graph, op));
}

Status Channel::graphFinalize(void* graph, void* profile, void* signal) {
  Call call(*this, __func__, [&](Call& c) { c.on(Kind::graph, graph).on(Kind::profile, profile); });
  return call.leave(target_.graphFinalize(graph, profile, signal));
}

Status Channel::graphExecute(void* graph, const Qnn_Tensor_t* inputs, uint32_t input_count,
                             Qnn_Tensor_t* outputs, uint32_t output_count, void* profile,
                             void* signal) {
  const auto describe_buffers = [&](const Qnn_Tensor_t* tensors, uint32_t count, bool with_data) {
    Array described;
    for (uint32_t i = 0; tensors && i < count; ++i) {
      Object entry;
      entry.add("tensor", symbols_.describe_operand(*dump_, graph, tensors[i], false));
      if (const Qnn_ClientBuffer_t* buffer = client_buffer(tensors[i])) {
        entry.add("size", buffer->dataSize);
        if (with_data) entry.add("data", dump_->store(buffer->data, buffer->dataSize));
      }
      described.add(entry);
    }
    return described;
  };
  Call call(*this, __func__, [&](Call& c) {
    c.on(Kind::graph, graph).on(Kind::profile, profile);
    if (!dump_->admit_run(buffer_bytes(inputs, input_count) + buffer_bytes(outputs, output_count)))
      return c.skip();
    c.arguments.add("inputs", describe_buffers(inputs, input_count, true));
    c.arguments.add("outputs", describe_buffers(outputs, output_count, false));
  });
  const Status status =
      target_.graphExecute(graph, inputs, input_count, outputs, output_count, profile, signal);
  return call.leave(status, [&](uint32_t, Object& record) {
    Array results;
    for (uint32_t i = 0; outputs && i < output_count; ++i) {
      const Qnn_ClientBuffer_t* buffer = client_buffer(outputs[i]);
      results.add(buffer ? dump_->store(buffer->data, buffer->dataSize) : Json{"null"});
    }
    record.add("outputs", results);
  });
}

Status Channel::create_tensor(const char* function, Status (*create)(void*, Qnn_Tensor_t*),
                              Kind kind, void* owner, Qnn_Tensor_t* tensor) {
  if (!tensor) {
    dump_->write([&] { dump_->gap("the creation of a null tensor"); });
    return create(owner, tensor);
  }
  const Qnn_ClientBuffer_t* buffer = client_buffer(*tensor);
  Object description;
  Call call(*this, function, [&](Call& c) {
    c.on(kind, owner);
    Object whole = description = describe_tensor(*dump_, *tensor);
    if (buffer) whole.add("data", dump_->store(buffer->data, buffer->dataSize));
    c.arguments.add("tensor", whole);
  });
  return call.leave(create(owner, tensor), [&](uint32_t number, Object&) {
    symbols_.add_tensor(kind, owner, tensor->v1.id, number, std::move(description),
                        buffer != nullptr);
  });
}

Status Channel::tensorCreateContextTensor(void* context, Qnn_Tensor_t* tensor) {
  return create_tensor(__func__, target_.tensorCreateContextTensor, Kind::context, context, tensor);
}

Status Channel::tensorCreateGraphTensor(void* graph, Qnn_Tensor_t* tensor) {
  return create_tensor(__func__, target_.tensorCreateGraphTensor, Kind::graph, graph, tensor);
}

}  // namespace qnn_ep::recorder
