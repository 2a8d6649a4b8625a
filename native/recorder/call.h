// The two records of one call: `enter` is on disk before the backend is called, and `leave` after
// it returns. No lock is held in between, so threads run as they would without the recorder.
#pragma once

#include "recorder/channel.h"

namespace qnn_ep::recorder {

class Channel::Call {
 public:
  // `describe(call)` adds the arguments.
  template <class Describe>
  Call(Channel& channel, const char* function, Describe&& describe) noexcept : channel_(channel) {
    Dump& dump = *channel.dump_;
    dump.write([&] {
      if (!dump.admit_call()) return;
      try {
        describe(*this);
      } catch (const UnknownHandle&) {
        return dump.gap(std::string(function) + " on a handle that no recorded call created");
      }
      if (skipped_) return;
      number_ = dump.new_call();
      dump.append(Object()
                      .add("enter", number_)
                      .add("function", function)
                      .add_nonzero("library", channel.library_)
                      .extend(arguments));
    });
  }

  Call& on(Kind kind, void* handle) {
    constexpr const char* keys[] = {"log", "backend", "device", "context", "graph", "profile"};
    arguments.add_nonzero(keys[static_cast<int>(kind)],
                          channel_.symbols_.find_handle(kind, handle));
    return *this;
  }

  // Forgets the handle at once, because another thread may be given its value before we return.
  Call& freeing(Kind kind, void* handle) {
    on(kind, handle);
    channel_.symbols_.remove_handle(kind, handle, channel_.symbols_.find_handle(kind, handle));
    return *this;
  }

  Call& with(ConfigOwner owner, Configs configs) {
    const Array described = describe_configs(*channel_.dump_, channel_.provider_, owner, configs);
    if (!described.empty()) arguments.add("configs", described);
    return *this;
  }

  void skip() { skipped_ = true; }

  // After a success, `succeeded(number, record)` notes what the call produced.
  template <class Succeeded>
  Status leave(Status status, Succeeded&& succeeded) noexcept {
    if (!number_) return status;
    channel_.dump_->write([&] {
      Object record;
      record.add("leave", number_).add("status", status & 0xFFFF);
      if (status == QNN_SUCCESS) succeeded(number_, record);
      channel_.dump_->append(record);
    });
    return status;
  }

  Status leave(Status status) noexcept {
    return leave(status, [](uint32_t, Object&) {});
  }

  Status leave_with(Status status, Kind kind, void** created, void* context = nullptr) noexcept {
    return leave(status, [&](uint32_t number, Object&) {
      if (created) channel_.symbols_.add_handle(kind, *created, number, context);
    });
  }

  Object arguments;

 private:
  Channel& channel_;
  uint32_t number_ = 0;  // Stays zero if the call is not recorded.
  bool skipped_ = false;
};

}  // namespace qnn_ep::recorder
