#include "recorder/folder.h"

#include <fstream>
#include <optional>
#include <stdexcept>

namespace qnn_ep::recorder {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMakefileSignature = "# Written by qnn-ep";

std::string first_bytes(const fs::path& path, size_t count) {
  std::string bytes(count, '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(bytes.data(), static_cast<std::streamsize>(count));
  bytes.resize(static_cast<size_t>(file.gcount()));
  return bytes;
}

void remove_file(const fs::path& path) {
  if (!fs::is_directory(path)) fs::remove(path);
}

void remove_all_but_trace(const fs::path& folder) {
  if (first_bytes(folder / "Makefile", kMakefileSignature.size()) == kMakefileSignature) {
    remove_file(folder / "Makefile");
  }
  if (fs::exists(folder / "saver_output.c")) {  // Otherwise no dump built these.
    remove_file(folder / "saver_output");
    remove_file(folder / "saver_output.exe");
  }
  for (const char* name : {"saver_output.c", "saver_output.mk", "qnn_replay.h", "params.bin"}) {
    remove_file(folder / name);
  }
}

void refuse_foreign_files(const fs::path& folder) {
  const fs::path trace = folder / "trace.jsonl", params = folder / "params.bin";
  const auto refuse = [](const fs::path& path) {
    throw std::runtime_error(path.u8string() + " is not part of a dump, and would be overwritten");
  };
  // In this order: another process may be creating both, the trace first.
  if (fs::exists(params) && !fs::exists(trace) && !fs::exists(folder / "saver_output.c"))
    refuse(params);
  const std::string start = first_bytes(trace, kTraceSignature.size());
  if (start != kTraceSignature.substr(0, start.size())) refuse(trace);
}

std::optional<Folder> try_claim(const fs::path& path, bool keep_existing) {
  fs::create_directories(path);
  refuse_foreign_files(path);
  auto trace = std::make_unique<platform::File>((path / "trace.jsonl").u8string());
  if (!trace->try_lock()) return {};
  if (keep_existing && fs::file_size(path / "trace.jsonl") > 0) return {};
  remove_all_but_trace(path);
  trace->clear();
  return Folder{path, std::move(trace),
                std::make_unique<platform::File>((path / "params.bin").u8string())};
}

}  // namespace

Folder claim_folder(const fs::path& wanted, bool keep_existing) {
  const fs::path root = fs::absolute(wanted);
  const std::string own = "process-" + std::to_string(platform::process_id());
  std::optional<Folder> folder = try_claim(root, keep_existing);
  for (int attempt = 1; !folder; ++attempt) {
    folder = try_claim(root / (attempt == 1 ? own : own + "-" + std::to_string(attempt)), true);
  }
  return std::move(*folder);
}

void remove_dump(const fs::path& folder) {
  remove_all_but_trace(folder);
  remove_file(folder / "trace.jsonl");
}

}  // namespace qnn_ep::recorder
