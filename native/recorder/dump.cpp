#include "recorder/dump.h"

#include <cinttypes>
#include <cstdio>

#include "replay/checksum.h"

namespace qnn_ep::recorder {
namespace {

constexpr uint64_t kAlignment = 16;
// Below what readers accept, with room for the calls under way.
constexpr uint32_t kMaxCalls = 1'900'000;
constexpr uint64_t kMaxTraceBytes = 1'000'000'000;

// "false" is overwritten in place, which works when the disk has no room for another line.
constexpr std::string_view kBeforeFailed = R"("version":1,"write_failed":)";

}  // namespace

void tell_user(const std::string& message) noexcept {
  std::fprintf(stderr, "qnn-ep recorder: %s\n", message.c_str());
}

Dump::Dump(const std::filesystem::path& folder, Limits limits, bool keep_existing)
    : files_(claim_folder(folder, keep_existing)),
      folder_name_(files_.path.u8string()),
      limits_(limits) {
  append({std::string(kTraceSignature).append(kBeforeFailed).append("false}")});
}

bool Dump::in_own_process() noexcept {
  if (platform::process_id() == owner_) return true;
  std::call_once(fork_reported_,
                 [] { tell_user("the calls of a forked process are not recorded"); });
  return false;
}

void Dump::append(const Json& record) {
  const std::string line = record.text + '\n';
  files_.trace->write_at(trace_size_, line.data(), line.size());
  trace_size_ += line.size();
  sealed_ = false;
}

Json Dump::store(const void* data, uint64_t size) {
  const uint64_t sum = checksum(data, size);
  const uint64_t aligned = size ? (params_size_ + kAlignment - 1) / kAlignment * kAlignment : 0;
  const auto [entry, is_new] = offsets_.try_emplace({size, sum}, aligned);
  if (is_new && size) {
    files_.params->write_at(aligned, data, size);
    params_size_ = aligned + size;
  }
  char digits[17];
  std::snprintf(digits, sizeof digits, "%016" PRIx64, sum);
  return Array().add(entry->second).add(size).add(std::string(digits));
}

void Dump::gap(const std::string& what) {
  if (!gaps_.insert(what).second) return;
  tell_user("forwarded but not recorded: " + what);
  append(Object().add("gap", what));
}

bool Dump::end_at_limit(const std::string& limit) {
  append(Object().add("limit", limit));
  append(Object().add("end", true));
  limit_reached_ = limit;
  stopped_ = true;
  tell_user("the recording in " + folder_name_ + " ends here, at its limit of " + limit);
  return false;
}

bool Dump::admit_call() {
  if (calls_ >= kMaxCalls) return end_at_limit(std::to_string(kMaxCalls) + " calls");
  if (trace_size_ >= kMaxTraceBytes)
    return end_at_limit(std::to_string(kMaxTraceBytes) + " bytes of trace");
  return true;
}

bool Dump::admit_run(uint64_t bytes) {
  const uint64_t size = trace_size_ + params_size_;
  if (runs_ == 0) size_before_runs_ = size;
  if (runs_ >= limits_.runs) return end_at_limit(std::to_string(limits_.runs) + " runs");
  if (size - size_before_runs_ + bytes > limits_.bytes)
    return end_at_limit(std::to_string(limits_.bytes) + " bytes");
  ++runs_;
  return true;
}

void Dump::fail(const char* reason) noexcept {
  stopped_ = true;
  try {
    failure_ = reason;
    tell_user("error: the dump is incomplete: " + failure_);
    files_.trace->write_at(kTraceSignature.size() + kBeforeFailed.size(), "true ", 5);
  } catch (const std::exception&) {
    // The missing end record still shows that the trace is not whole.
  }
}

void Dump::seal() noexcept {
  if (platform::process_id() != owner_) return;
  write([this] {
    if (!sealed_) append(Object().add("end", true));
    sealed_ = true;
  });
}

void Dump::stop() noexcept {
  if (platform::process_id() != owner_) return;
  write([this] {
    if (!sealed_) append(Object().add("end", true));
    stopped_ = true;
  });
}

void Dump::release(bool discard) {
  if (platform::process_id() != owner_) return;
  stop();
  const std::lock_guard lock(mutex_);
  if (!files_.trace) return;
  offsets_.clear();
  files_.params.reset();
  const std::unique_ptr<platform::File> trace = std::move(files_.trace);
  if (discard) remove_dump(files_.path);
  trace->unlock();  // Closing would not do: a forked child shares the lock.
}

std::string Dump::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

std::string Dump::limit_reached() {
  const std::lock_guard lock(mutex_);
  return limit_reached_;
}

}  // namespace qnn_ep::recorder
