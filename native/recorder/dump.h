// The two files that a recording appends to: trace.jsonl and params.bin (docs/trace-format.md).
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "recorder/folder.h"
#include "recorder/json.h"

namespace qnn_ep::recorder {

struct Limits {
  uint64_t runs = 10'000;
  uint64_t bytes = uint64_t{1} << 30;  // Counted from the first run on, so that weights always fit.
};

class Dump {
 public:
  Dump(const std::filesystem::path& folder, Limits limits, bool keep_existing);

  const std::string& folder() const { return folder_name_; }

  // Runs `write` under the dump's lock, unless the recording has stopped. An exception stops it
  // and marks the dump as failed. The functions below `write` may be called only from within it.
  template <class Write>
  void write(Write&& write) noexcept {
    if (!in_own_process()) return;
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    try {
      write();
    } catch (const std::exception& error) {
      fail(error.what());
    }
  }

  void append(const Json& record);
  // A reference to the bytes in params.bin, where equal bytes are kept once.
  Json store(const void* data, uint64_t size);
  // Reports, once, something that was forwarded but could not be recorded.
  void gap(const std::string& what);
  uint32_t new_library() { return libraries_++; }
  uint32_t new_call() { return ++calls_; }
  // False, and the recording is over, if the limits leave no room for a call or a run.
  bool admit_call();
  bool admit_run(uint64_t bytes);

  // Marks the trace as whole, so far.
  void seal() noexcept;
  // Seals and stops recording, but keeps the folder locked.
  void stop() noexcept;
  // Gives the folder up, and with `discard` removes the dump.
  void release(bool discard);

  // Why the dump is incomplete, or else why it ended early; otherwise empty.
  std::string failure();
  std::string limit_reached();

 private:
  bool in_own_process() noexcept;
  bool end_at_limit(const std::string& limit);
  void fail(const char* reason) noexcept;

  Folder files_;
  const std::string folder_name_;
  const Limits limits_;
  const uint64_t owner_ = platform::process_id();
  std::once_flag fork_reported_;
  std::mutex mutex_;
  std::map<std::pair<uint64_t, uint64_t>, uint64_t> offsets_;  // By size and checksum.
  std::set<std::string> gaps_;
  std::string failure_, limit_reached_;
  uint64_t trace_size_ = 0, params_size_ = 0, size_before_runs_ = 0, runs_ = 0;
  uint32_t libraries_ = 0, calls_ = 0;
  bool sealed_ = false, stopped_ = false;
};

// A line on standard error: the client may have no other way to hear from us.
void tell_user(const std::string& message) noexcept;

}  // namespace qnn_ep::recorder
