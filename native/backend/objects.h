// QNN's handles. Each object keeps alive the ones that it was made from.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/descriptors.h"
#include "backend/library.h"
#include "backend/registry.h"

namespace qnn_ep {

// Frees a QNN handle with the table's own function.
class Handle {
 public:
  using Free = Qnn_ErrorHandle_t (*)(void*);
  explicit Handle(Free free) : free_(free) {}
  ~Handle() { reset(); }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  void reset() noexcept { free_handle(free_, std::exchange(value, nullptr)); }

  void* value = nullptr;

 private:
  Free free_;
};

struct Backend {
  Backend(const QnnInterface_t& provider, std::shared_ptr<void> provider_owner,
          QnnLog_Level_t log_level);
  void validate(const OpConfig& op) const;
  // Holds a process-wide lock if `takes_turns`, and else nothing.
  std::unique_lock<std::mutex> turn() const;

  const std::shared_ptr<void> owner;  // Of the function table. First, so that it goes last.
  const QnnEp_Functions_t& api;
  Handle log, handle;
  bool takes_turns = false;  // Its graphs cannot be built, run or freed at the same time.
  const Registered<Backend> registered{this};
};

struct Device {
  // The handle stays null on a backend that has no devices.
  Device(std::shared_ptr<Backend> owner, const std::vector<Config>& configs);

  const std::shared_ptr<Backend> backend;
  Handle handle;
  bool uses_shared_memory = false;  // A tensor that lies in it is passed as a handle.
  const Registered<Device> registered{this};
};

// Frees contexts, devices and backends at the very end of a process, unless a graph is running.
void free_open_handles() noexcept;

class Context {
 public:
  // Loads `binary`, unless it is empty.
  Context(std::shared_ptr<Device> owner, const std::vector<Config>& configs,
          std::string_view binary);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  uint64_t binary_size() const;
  uint64_t write_binary(void* buffer, uint64_t size) const;
  // Frees it, and loads it anew. Only for `on_restart` to call.
  void reload(const std::vector<Config>& configs, std::string_view binary);

  const std::shared_ptr<Device> device;
  const QnnEp_Functions_t& api;
  Qnn_ContextHandle_t handle = nullptr;
  // Called when the NPU has restarted and lost the context. Without it, runs then fail.
  std::function<void(Context&)> on_restart;

 private:
  friend class Graph;
  friend void free_open_handles() noexcept;
  void free() noexcept;

  std::shared_mutex reloading_;  // Runs share it.
  uint64_t loads_ = 0;
  const Registered<Context> registered_{this};
};

struct ProfileEvent {
  uint32_t depth, type, unit;
  uint64_t value;
  std::string identifier;
};

class Graph {
 public:
  // Retrieves a graph of a loaded context, or else creates one. A profile level of 0 is off.
  Graph(std::shared_ptr<Context> owner, const std::string& name, const std::vector<Config>& configs,
        QnnProfile_Level_t profile_level, bool is_stored);

  // The backend copies `data`.
  void add_tensor(Tensor& tensor, std::string_view data);
  void add_node(const OpConfig& op);
  void finalize();
  // Returns the errors that the backend logged although it reported success. After a restart of
  // the NPU it loads the context again, and tries once more.
  std::vector<std::string> execute(const std::vector<Qnn_Tensor_t>& inputs,
                                   std::vector<Qnn_Tensor_t>& outputs);
  // The events of every finalize and execute since the last call, parents before children.
  std::vector<ProfileEvent> take_events();

 private:
  void retrieve();
  std::vector<std::string> run(const std::vector<Qnn_Tensor_t>& inputs,
                               std::vector<Qnn_Tensor_t>& outputs);
  std::vector<Qnn_Tensor_t> with_handles(std::vector<Qnn_Tensor_t> tensors) const;
  void collect_events();
  void collect_event(QnnProfile_EventId_t id, uint32_t depth);

  const std::shared_ptr<Context> context_;
  const QnnEp_Functions_t& api_;
  const std::string name_;
  ConfigList configs_;  // The IR backend reads them only when the graph is finalized.
  Qnn_GraphHandle_t handle_ = nullptr;
  uint64_t load_ = 0;  // Which of the context's loads `handle_` is from.
  Handle profile_;
  std::mutex mutex_;
  std::vector<ProfileEvent> events_;
};

}  // namespace qnn_ep
