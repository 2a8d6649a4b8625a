// Tells which weights a user has replaced with SessionOptions.add_initializer.
#pragma once

#include <string>
#include <vector>

#include "plugin/ort.h"

namespace qnn_ep {

// A provider is shown the model's own weights; ONNX Runtime puts the user's in only afterwards.
class AddedInitializers {
 public:
  explicit AddedInitializers(const OrtSessionOptions* options);
  std::vector<std::string> among(const std::vector<std::string>& names) const;

 private:
  const Owned<OrtSessionOptions> options_;
};

}  // namespace qnn_ep
