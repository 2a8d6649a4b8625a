// The step that runs ONNX nodes on ONNX Runtime's CPU provider.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "plugin/ort.h"
#include "run/runner.h"

namespace qnn_ep {

using NamedSlots = std::vector<std::pair<std::string, Slot>>;

// `threads` is 0 for one on each core.
std::shared_ptr<Step> cpu_step(std::string_view model, NamedSlots inputs, NamedSlots outputs,
                               int threads);

// For a model that reads only shapes and constants, and the elements of the inputs `by_value`.
// Its results are kept for later runs with the same. If it fails, the run is turned down.
std::shared_ptr<Step> sizes_step(std::string_view model, NamedSlots inputs, NamedSlots outputs,
                                 std::vector<Slot> by_value);

// Valid while the value is.
View view_of(const OrtValue* value);

}  // namespace qnn_ep
