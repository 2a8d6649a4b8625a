#include "recorder/symbols.h"

#include <algorithm>

namespace qnn_ep::recorder {

void Symbols::add_handle(Kind kind, void* handle, uint32_t call, void* context) {
  Handle& entry = handles_[{kind, handle}];
  entry.calls.push_back(call);
  entry.context = context;
}

void Symbols::remove_handle(Kind kind, void* handle, uint32_t call) {
  const auto found = handles_.find({kind, handle});
  if (found == handles_.end()) return;
  std::vector<uint32_t>& calls = found->second.calls;
  calls.erase(std::remove(calls.begin(), calls.end(), call), calls.end());
  if (!calls.empty()) return;
  handles_.erase(found);
  if (kind != Kind::context) return;
  for (auto entry = handles_.begin(); entry != handles_.end();) {
    entry = entry->second.context == handle ? handles_.erase(entry) : std::next(entry);
  }
}

uint32_t Symbols::find_handle(Kind kind, void* handle) const {
  if (!handle) return 0;
  const auto found = handles_.find({kind, handle});
  if (found == handles_.end()) throw UnknownHandle{};
  return found->second.calls.back();
}

void Symbols::add_tensor(Kind owner_kind, void* owner, uint32_t id, uint32_t call,
                         Object description, bool has_data) {
  const auto found = handles_.find({owner_kind, owner});
  if (found != handles_.end()) found->second.tensors[id] = {call, std::move(description), has_data};
}

const Symbols::Created* Symbols::find_tensor(Kind kind, void* owner, uint32_t id) const {
  const auto handle = handles_.find({kind, owner});
  if (handle == handles_.end()) return nullptr;
  const auto tensor = handle->second.tensors.find(id);
  if (tensor != handle->second.tensors.end()) return &tensor->second;
  return kind == Kind::graph ? find_tensor(Kind::context, handle->second.context, id) : nullptr;
}

Object Symbols::describe_operand(Dump& dump, void* graph, const Qnn_Tensor_t& tensor,
                                 bool with_data) const {
  const Created* created = find_tensor(Kind::graph, graph, tensor.v1.id);
  const Object description = describe_tensor(dump, tensor);
  Object out;
  if (created) {
    out.add("of", created->call);
  } else {
    out.add_nonzero("id", tensor.v1.id);  // The ids of a context binary are part of it.
  }
  if (!created || !(created->description == description)) out.extend(description);
  const Qnn_ClientBuffer_t* buffer = client_buffer(tensor);
  if (with_data && buffer && !(created && created->has_data)) {
    out.add("data", dump.store(buffer->data, buffer->dataSize));
  }
  return out;
}

}  // namespace qnn_ep::recorder
