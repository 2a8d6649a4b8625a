// A trace names a handle or a tensor by the number of the call that created it.
#pragma once

#include <map>
#include <vector>

#include "recorder/describe.h"

namespace qnn_ep::recorder {

enum class Kind { log, backend, device, context, graph, profile };

// Thrown for a handle that no recorded call created.
struct UnknownHandle {};

class Symbols {
 public:
  // `context` is the one that a graph belongs to.
  void add_handle(Kind kind, void* handle, uint32_t call, void* context = nullptr);
  // With a context go its graphs and their tensors.
  void remove_handle(Kind kind, void* handle, uint32_t call);
  // Zero for a null handle.
  uint32_t find_handle(Kind kind, void* handle) const;

  void add_tensor(Kind owner_kind, void* owner, uint32_t id, uint32_t call, Object description,
                  bool has_data);
  // The tensor as an operand in `graph`: a bare reference if it is as it was created. With
  // `with_data` it includes any data that the creating call did not have.
  Object describe_operand(Dump& dump, void* graph, const Qnn_Tensor_t& tensor,
                          bool with_data) const;

 private:
  struct Created {
    uint32_t call;
    Object description;
    bool has_data;
  };
  struct Handle {
    std::vector<uint32_t> calls;  // A backend may give out the same handle more than once.
    void* context = nullptr;
    std::map<uint32_t, Created> tensors;
  };

  const Created* find_tensor(Kind kind, void* owner, uint32_t id) const;

  std::map<std::pair<Kind, void*>, Handle> handles_;
};

}  // namespace qnn_ep::recorder
