// Calling ONNX Runtime, and being called by it.
#pragma once

#include <exception>
#include <memory>
#include <vector>

#include "abi/ort_abi.h"

namespace qnn_ep {

struct OrtFunctions {
#define ORT_FUNCTION(table, slot, result, name, args) result(*name) args = nullptr;
#include "abi/ort_functions.def"
#undef ORT_FUNCTION
};

extern OrtFunctions ort;

// Returns an error status if the runtime is too old.
OrtStatus* load_ort_functions(const OrtApiBase& base) noexcept;

// Turns a status into an exception.
void check(OrtStatus* status);

// Turns an exception into a status. Not EP_FAIL: Python would retry on the CPU, without a word.
template <class Body>
OrtStatus* guarded(Body&& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return ort.CreateStatus(ORT_FAIL, error.what());
  } catch (...) {
    return ort.CreateStatus(ORT_FAIL, "qnn_ep: unknown C++ exception");
  }
}

// Calls a function whose result is its last parameter.
template <class Owner, class Result>
Result get(OrtStatus* (*function)(const Owner*, Result*), const Owner* owner) {
  Result result{};
  check(function(owner, &result));
  return result;
}

template <class Owner, class Item>
std::vector<const Item*> get_all(OrtStatus* (*count)(const Owner*, size_t*),
                                 OrtStatus* (*fill)(const Owner*, const Item**, size_t),
                                 const Owner* owner) {
  std::vector<const Item*> items(get(count, owner));
  if (!items.empty()) check(fill(owner, items.data(), items.size()));
  return items;
}

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

}  // namespace qnn_ep
