// Collects what backends log. QNN's callback has no user pointer, so this is process-wide.
#pragma once

#include <string>
#include <vector>

#include "abi/qnn_abi.h"

namespace qnn_ep {

struct LogLine {
  QnnLog_Level_t level;
  std::string text;
};

void log_callback(const char* format, QnnLog_Level_t level, uint64_t time, va_list args) noexcept;

// The newest lines of all threads since the last call.
std::vector<LogLine> take_log();

// While one lives, it also receives the errors that are logged on its thread.
class ErrorCapture {
 public:
  ErrorCapture() noexcept;
  ~ErrorCapture();
  ErrorCapture(const ErrorCapture&) = delete;
  ErrorCapture& operator=(const ErrorCapture&) = delete;

  std::vector<std::string> errors;

 private:
  ErrorCapture* outer_;
};

}  // namespace qnn_ep
