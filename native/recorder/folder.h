// Taking a folder for a dump, without harm to other processes' dumps or to the user's files.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "platform.h"

namespace qnn_ep::recorder {

// How every trace begins.
inline constexpr std::string_view kTraceSignature = R"({"format":"qnn-ep-trace",)";

struct Folder {
  std::filesystem::path path;
  std::unique_ptr<platform::File> trace;  // Empty and locked.
  std::unique_ptr<platform::File> params;
};

// Replaces the dump in `wanted`. If that one is still being written, or `keep_existing` is set
// and there is one, the result is a subfolder named after this process instead.
Folder claim_folder(const std::filesystem::path& wanted, bool keep_existing);

// Removes the files of a dump and no others.
void remove_dump(const std::filesystem::path& folder);

}  // namespace qnn_ep::recorder
