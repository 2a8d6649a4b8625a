#include "backend/log.h"

#include <cstdio>
#include <deque>
#include <mutex>
#include <string_view>

namespace qnn_ep {
namespace {

constexpr size_t kMaxLinesKept = 2000;
// HTP logs this at error level for every graph, whatever its configuration.
constexpr std::string_view kHarmless = "unexpected GraphHtpSettings option";

struct Log {
  std::mutex mutex;
  std::deque<LogLine> lines;
};

// Never destroyed: backends log from their own static destructors.
Log& shared_log() {
  static Log& log = *new Log;
  return log;
}

thread_local ErrorCapture* capture = nullptr;

}  // namespace

void log_callback(const char* format, QnnLog_Level_t level, uint64_t, va_list args) noexcept {
  try {
    char buffer[1024];
    if (std::vsnprintf(buffer, sizeof buffer, format, args) < 0) return;
    std::string text = buffer;
    text.erase(text.find_last_not_of(" \n") + 1);
    if (text.find(kHarmless) != std::string::npos) level = QNN_LOG_LEVEL_DEBUG;
    if (capture && level == QNN_LOG_LEVEL_ERROR && capture->errors.size() < kMaxLinesKept) {
      capture->errors.push_back(text);
    }
    Log& log = shared_log();
    const std::lock_guard lock(log.mutex);
    if (log.lines.size() == kMaxLinesKept) log.lines.pop_front();
    log.lines.push_back({level, std::move(text)});
  } catch (...) {
    // Out of memory: losing a line is better than unwinding through the backend.
  }
}

std::vector<LogLine> take_log() {
  Log& log = shared_log();
  const std::lock_guard lock(log.mutex);
  std::vector<LogLine> lines(log.lines.begin(), log.lines.end());
  log.lines.clear();
  return lines;
}

ErrorCapture::ErrorCapture() noexcept : outer_(capture) { capture = this; }
ErrorCapture::~ErrorCapture() { capture = outer_; }

}  // namespace qnn_ep
