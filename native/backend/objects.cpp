#include "backend/objects.h"

#include <limits>
#include <utility>

#include "backend/shared_memory.h"

namespace qnn_ep {

// Nobody takes the events of a session that names no file for them.
constexpr size_t kMaxEventsKept = 1 << 15;
// The link to the NPU has broken, as it does when that restarts.
constexpr unsigned kLinkLost = 1007, kLinkLostForGood = 1011;

Backend::Backend(const QnnInterface_t& provider, std::shared_ptr<void> provider_owner,
                 QnnLog_Level_t log_level)
    : owner(std::move(provider_owner)),
      api(provider.functions),
      log(api.logFree),
      handle(api.backendFree) {
  // With no driver there is no log either, and yet the backend validates.
  if (!api.logCreate || api.logCreate(log_callback, log_level, &log.value)) log.value = nullptr;
  QNN_CALL(api, backendCreate, log.value, nullptr, &handle.value);
}

void Backend::validate(const OpConfig& op) const {
  QNN_CALL(api, backendValidateOpConfig, handle.value, op.descriptor);
}

std::unique_lock<std::mutex> Backend::turn() const {
  static std::mutex mutex;
  if (!takes_turns || platform::is_forked_child()) return {};
  return std::unique_lock(mutex);
}

Device::Device(std::shared_ptr<Backend> owner, const std::vector<Config>& configs)
    : backend(std::move(owner)), handle(backend->api.deviceFree) {
  try {
    QNN_CALL(backend->api, deviceCreate, backend->log.value, ConfigList(configs).get(),
             &handle.value);
  } catch (const CallError& error) {
    if (error.status != QNN_COMMON_ERROR_NOT_SUPPORTED || !configs.empty()) throw;
    handle.value = nullptr;
  }
}

Context::Context(std::shared_ptr<Device> owner, const std::vector<Config>& configs,
                 std::string_view binary)
    : device(std::move(owner)), api(device->backend->api) {
  ConfigList list(configs);
  const auto turn = device->backend->turn();
  void* backend = device->backend->handle.value;
  if (binary.empty()) {
    QNN_CALL(api, contextCreate, backend, device->handle.value, list.get(), &handle);
  } else {
    QNN_CALL(api, contextCreateFromBinary, backend, device->handle.value, list.get(), binary.data(),
             binary.size(), &handle, nullptr);
  }
}

Context::~Context() {
  const auto turn = device->backend->turn();
  free();
}

void free_open_handles() noexcept {
  bool is_running = false;
  Registered<Context>::for_each([&](Context& context) {
    const std::unique_lock idle(context.reloading_, std::try_to_lock);
    if (idle) context.free();
    is_running |= !idle;
  });
  if (is_running) return;
  Registered<Device>::for_each([](Device& device) { device.handle.reset(); });
  Registered<Backend>::for_each([](Backend& backend) { backend.handle.reset(); });
}

void Context::free() noexcept {
  if (device->uses_shared_memory) shared_memory::forget(handle);
  free_handle(api.contextFree, std::exchange(handle, nullptr), nullptr);
}

void Context::reload(const std::vector<Config>& configs, std::string_view binary) {
  free();
  ++loads_;
  QNN_CALL(api, contextCreateFromBinary, device->backend->handle.value, device->handle.value,
           ConfigList(configs).get(), binary.data(), binary.size(), &handle, nullptr);
}

uint64_t Context::binary_size() const {
  uint64_t size = 0;
  QNN_CALL(api, contextGetBinarySize, handle, &size);
  return size;
}

uint64_t Context::write_binary(void* buffer, uint64_t size) const {
  uint64_t written = 0;
  QNN_CALL(api, contextGetBinary, handle, buffer, size, &written);
  return written;
}

Graph::Graph(std::shared_ptr<Context> owner, const std::string& name,
             const std::vector<Config>& configs, QnnProfile_Level_t profile_level, bool is_stored)
    : context_(std::move(owner)),
      api_(context_->api),
      name_(name),
      configs_(configs),
      profile_(api_.profileFree) {
  if (profile_level) {
    QNN_CALL(api_, profileCreate, context_->device->backend->handle.value, profile_level,
             &profile_.value);
  }
  if (is_stored) {
    retrieve();
  } else {
    QNN_CALL(api_, graphCreate, context_->handle, name.c_str(), configs_.get(), &handle_);
  }
}

void Graph::retrieve() {
  QNN_CALL(api_, graphRetrieve, context_->handle, name_.c_str(), &handle_);
  if (configs_.get()) QNN_CALL(api_, graphSetConfig, handle_, configs_.get());
  load_ = context_->loads_;
}

void Graph::add_tensor(Tensor& tensor, std::string_view data) {
  if (data.size() > std::numeric_limits<uint32_t>::max()) {
    throw std::length_error("QNN cannot hold a tensor of 4 GiB or more");
  }
  Qnn_Tensor_t created = tensor.descriptor;
  if (!data.empty()) {
    created.v1.clientBuf = {const_cast<char*>(data.data()), static_cast<uint32_t>(data.size())};
  }
  QNN_CALL(api_, tensorCreateGraphTensor, handle_, &created);
  tensor.descriptor.v1.id = created.v1.id;
}

void Graph::add_node(const OpConfig& op) { QNN_CALL(api_, graphAddNode, handle_, op.descriptor); }

void Graph::finalize() {
  const std::lock_guard lock(mutex_);
  const auto turn = context_->device->backend->turn();
  QNN_CALL(api_, graphFinalize, handle_, profile_.value, nullptr);
  collect_events();
}

std::vector<std::string> Graph::execute(const std::vector<Qnn_Tensor_t>& inputs,
                                        std::vector<Qnn_Tensor_t>& outputs) {
  refuse_forked_child();
  const std::lock_guard lock(mutex_);
  for (bool is_retry = false;; is_retry = true) {
    uint64_t tried = 0;
    try {
      const std::shared_lock running(context_->reloading_);
      tried = context_->loads_;
      return run(inputs, outputs);
    } catch (const CallError& error) {
      const bool is_lost = error.status == kLinkLost || error.status == kLinkLostForGood;
      if (!is_lost || is_retry || !context_->on_restart) throw;
    }
    const std::lock_guard alone(context_->reloading_);
    // Another graph of the context may have done it meanwhile.
    if (tried == context_->loads_) context_->on_restart(*context_);
  }
}

std::vector<std::string> Graph::run(const std::vector<Qnn_Tensor_t>& inputs,
                                    std::vector<Qnn_Tensor_t>& outputs) {
  if (!context_->handle) throw CallError("graphExecute", kLinkLost, {});  // A reload has failed.
  const auto turn = context_->device->backend->turn();
  if (load_ != context_->loads_) retrieve();
  const auto call = [&](const std::vector<Qnn_Tensor_t>& read, std::vector<Qnn_Tensor_t>& written) {
    return api_.graphExecute(handle_, read.data(), static_cast<uint32_t>(read.size()),
                             written.data(), static_cast<uint32_t>(written.size()), profile_.value,
                             nullptr);
  };
  const bool shares = context_->device->uses_shared_memory;
  auto shared_outputs = shares ? with_handles(outputs) : std::vector<Qnn_Tensor_t>();
  ErrorCapture capture;
  if (const auto result =
          shares ? call(with_handles(inputs), shared_outputs) : call(inputs, outputs)) {
    throw CallError("graphExecute", result, std::move(capture.errors));
  }
  collect_events();
  return std::move(capture.errors);
}

std::vector<Qnn_Tensor_t> Graph::with_handles(std::vector<Qnn_Tensor_t> tensors) const {
  for (Qnn_Tensor_t& tensor : tensors) {
    if (const auto handle = shared_memory::handle_for(api_, context_->handle, tensor.v1)) {
      tensor.v1.memType = QNN_TENSORMEMTYPE_MEMHANDLE;
      tensor.v1.memHandle = handle;
    }
  }
  return tensors;
}

std::vector<ProfileEvent> Graph::take_events() {
  const std::lock_guard lock(mutex_);
  return std::exchange(events_, {});
}

void Graph::collect_events() {
  if (!profile_.value || events_.size() >= kMaxEventsKept) return;
  const QnnProfile_EventId_t* ids = nullptr;
  uint32_t count = 0;
  // A backend that only records has no events to give.
  if (api_.profileGetEvents(profile_.value, &ids, &count) != QNN_SUCCESS) return;
  for (uint32_t i = 0; i < count; ++i) collect_event(ids[i], 0);
}

void Graph::collect_event(QnnProfile_EventId_t id, uint32_t depth) {
  QnnProfile_EventData_t data{};
  if (api_.profileGetEventData(id, &data) != QNN_SUCCESS) return;
  events_.push_back(
      {depth, data.type, data.unit, data.value, data.identifier ? data.identifier : ""});
  const QnnProfile_EventId_t* children = nullptr;
  uint32_t count = 0;
  if (api_.profileGetSubEvents(id, &children, &count) != QNN_SUCCESS) return;
  for (uint32_t i = 0; i < count; ++i) collect_event(children[i], depth + 1);
}

}  // namespace qnn_ep
