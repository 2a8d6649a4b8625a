#include "plugin/added_initializers.h"

namespace qnn_ep {
namespace {

Owned<OrtSessionOptions> copy_of(const OrtSessionOptions* options) {
  return {get(ort.CloneSessionOptions, options), ort.ReleaseSessionOptions};
}

}  // namespace

AddedInitializers::AddedInitializers(const OrtSessionOptions* options)
    : options_(copy_of(options)) {}

// No function lists them, but a copy of the options refuses a name that it has already.
std::vector<std::string> AddedInitializers::among(const std::vector<std::string>& names) const {
  OrtMemoryInfo* raw_memory = nullptr;
  check(ort.CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &raw_memory));
  const Owned<OrtMemoryInfo> memory(raw_memory, ort.ReleaseMemoryInfo);
  float number = 0;
  const int64_t size = 1;
  OrtValue* raw_value = nullptr;
  check(ort.CreateTensorWithDataAsOrtValue(memory.get(), &number, sizeof number, &size, 1,
                                           ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &raw_value));
  const Owned<OrtValue> value(raw_value, ort.ReleaseValue);

  const auto scratch = copy_of(options_.get());
  std::vector<std::string> found;
  for (const std::string& name : names) {
    const Owned<OrtStatus> refusal(ort.AddInitializer(scratch.get(), name.c_str(), value.get()),
                                   ort.ReleaseStatus);
    if (refusal) found.push_back(name);
  }
  return found;
}

}  // namespace qnn_ep
