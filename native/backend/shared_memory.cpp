#include "backend/shared_memory.h"

#include <limits>
#include <map>
#include <mutex>
#include <tuple>

#include "abi/qnn_extensions.h"
#include "backend/library.h"

namespace qnn_ep::shared_memory {
namespace {

constexpr int kSystemHeap = 25, kDefaultFlags = 1;

struct Rpc {
  void* (*allocate)(int heap, uint32_t flags, int size) = nullptr;
  int (*descriptor_of)(void* data) = nullptr;
  void (*release)(void* data) = nullptr;
};

template <class Function>
void find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(platform::find_symbol(library, name));
}

Rpc load_rpc() noexcept {
  Rpc loaded;
  try {
    void* library = platform::load_library(platform::rpc_library());
    find(library, "rpcmem_alloc", loaded.allocate);
    find(library, "rpcmem_to_fd", loaded.descriptor_of);
    find(library, "rpcmem_free", loaded.release);
  } catch (const std::exception&) {
    // No driver, and so no such memory.
  }
  return loaded;
}

const Rpc& rpc() {
  static const Rpc loaded = load_rpc();
  return loaded;
}

struct Registration {
  const QnnEp_Functions_t* api;
  Qnn_MemHandle_t handle;

  void end() const noexcept { free_handle(api->memDeRegister, &handle, 1u); }
};

struct Block {
  size_t size;
  // By context, offset, type and shape: a handle is for one tensor.
  using Key = std::tuple<Qnn_ContextHandle_t, size_t, Qnn_DataType_t, std::vector<uint32_t>>;
  std::map<Key, Registration> registrations;
};

struct Blocks {
  std::mutex mutex;
  std::map<const char*, Block> by_address;
};

// Never destroyed: ONNX Runtime may free a tensor at exit.
Blocks& blocks() {
  static Blocks& all = *new Blocks;
  return all;
}

}  // namespace

bool is_available() noexcept { return rpc().allocate && rpc().descriptor_of && rpc().release; }

void* allocate(size_t size) noexcept {
  if (!is_available() || size > static_cast<size_t>(std::numeric_limits<int>::max()))
    return nullptr;
  void* data = rpc().allocate(kSystemHeap, kDefaultFlags, static_cast<int>(size));
  if (!data) return nullptr;
  try {
    const std::lock_guard lock(blocks().mutex);
    blocks().by_address[static_cast<const char*>(data)] = {size, {}};
    return data;
  } catch (const std::bad_alloc&) {
    rpc().release(data);
    return nullptr;
  }
}

void release(void* data) noexcept {
  const std::lock_guard lock(blocks().mutex);
  if (const auto block = blocks().by_address.extract(static_cast<const char*>(data))) {
    for (const auto& entry : block.mapped().registrations) entry.second.end();
    rpc().release(data);
  }
}

Qnn_MemHandle_t handle_for(const QnnEp_Functions_t& api, Qnn_ContextHandle_t context,
                           const Qnn_TensorV1_t& tensor) {
  const auto* data = static_cast<const char*>(tensor.clientBuf.data);
  const std::lock_guard lock(blocks().mutex);
  auto found = blocks().by_address.upper_bound(data);
  if (found == blocks().by_address.begin()) return nullptr;
  auto& [start, block] = *--found;
  const auto offset = static_cast<size_t>(data - start);
  if (offset >= block.size) return nullptr;

  const Block::Key key{context, offset, tensor.dataType,
                       std::vector<uint32_t>(tensor.dimensions, tensor.dimensions + tensor.rank)};
  if (!block.registrations.count(key)) {
    abi::HtpSharedBuffer buffer;
    buffer.total_size = block.size;
    buffer.file = rpc().descriptor_of(const_cast<char*>(start));
    buffer.offset = offset;
    abi::MemoryDescriptor descriptor;
    descriptor.rank = tensor.rank;
    descriptor.dimensions = tensor.dimensions;
    descriptor.data_type = tensor.dataType;
    descriptor.custom = &buffer;
    Qnn_MemHandle_t handle = nullptr;
    QNN_CALL(api, memRegister, context, &descriptor, 1u, &handle);
    block.registrations[key] = {&api, handle};
  }
  return block.registrations[key].handle;
}

void forget(Qnn_ContextHandle_t context) noexcept {
  if (platform::is_forked_child()) return;
  const std::lock_guard lock(blocks().mutex);
  for (auto& block : blocks().by_address) {
    auto& registrations = block.second.registrations;
    for (auto each = registrations.begin(); each != registrations.end();) {
      const bool is_its = std::get<0>(each->first) == context;
      if (is_its) each->second.end();
      each = is_its ? registrations.erase(each) : std::next(each);
    }
  }
}

}  // namespace qnn_ep::shared_memory
