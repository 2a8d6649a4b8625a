#include "run/convert.h"

#include <cmath>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <type_traits>

namespace qnn_ep {
namespace {

// The loops below have no branch and access memory through memcpy, so that compilers vectorise
// them with unaligned loads and stores.
template <class T>
T load(const void* data, size_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(data) + index * sizeof(T), sizeof(T));
  return value;
}

template <class From, class To>
void convert(const void* __restrict from, void* __restrict to, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const To value = static_cast<To>(load<From>(from, i));
    std::memcpy(static_cast<char*>(to) + i * sizeof(To), &value, sizeof(To));
  }
}

template <class Host, class Carrier>
Converter converter(bool to_carrier) {
  return to_carrier ? convert<Host, Carrier> : convert<Carrier, Host>;
}

// `excess` is zero for a value that is in range.
template <class T, class Excess>
std::optional<std::string> find_first(const void* data, size_t count, Excess excess) {
  decltype(excess(T{})) any = 0;
  for (size_t i = 0; i < count; ++i) any |= excess(load<T>(data, i));
  for (size_t i = 0; any && i < count; ++i) {
    if (!excess(load<T>(data, i))) continue;
    std::ostringstream text;
    if constexpr (std::is_same_v<T, uint16_t>) {
      text << "NaN or infinity";
    } else {
      text << load<T>(data, i);
    }
    text << " at element " << i;
    return text.str();
  }
  return std::nullopt;
}

}  // namespace

size_t element_bits(int onnx_type) {
  // By ONNX's numbers. 21 and 22 have 4 bits, and 25 and 26 have 2.
  constexpr uint8_t kBits[] = {0, 32, 8, 8, 16, 16, 32, 64, 0, 8, 16, 64, 32, 64,
                               0, 0,  0, 0, 0,  0,  0,  4,  4, 0, 0,  2,  2};
  return static_cast<size_t>(onnx_type) < sizeof kBits ? kBits[onnx_type] : 0;
}

size_t element_size(ElementType type) {
  if (const size_t size = element_bits(static_cast<int>(type)) / 8) return size;
  throw std::invalid_argument("no size for element type " + std::to_string(static_cast<int>(type)));
}

Converter find_converter(ElementType from, ElementType to) {
  using E = ElementType;
  if (from == E::kFloat64 && to == E::kFloat32) return convert<double, float>;
  if (from == E::kFloat32 && to == E::kFloat64) return convert<float, double>;
  const bool narrowing = to == E::kInt32;
  if (narrowing || from == E::kInt32) {
    switch (narrowing ? from : to) {
      case E::kInt8:
        return converter<int8_t, int32_t>(narrowing);
      case E::kUint8:
        return converter<uint8_t, int32_t>(narrowing);
      case E::kInt16:
        return converter<int16_t, int32_t>(narrowing);
      case E::kUint16:
        return converter<uint16_t, int32_t>(narrowing);
      case E::kUint32:
        return converter<uint32_t, int32_t>(narrowing);
      case E::kInt64:
        return converter<int64_t, int32_t>(narrowing);
      case E::kUint64:
        return converter<uint64_t, int32_t>(narrowing);
      default:
        break;
    }
  }
  throw std::invalid_argument("no conversion from element type " +
                              std::to_string(static_cast<int>(from)) + " to " +
                              std::to_string(static_cast<int>(to)));
}

void mend_lowest_int32(ElementType type, void* data, size_t count) {
  if (type != ElementType::kInt64) return;
  constexpr int64_t kLowest = INT32_MIN, kUnsigned = -kLowest;
  auto* bytes = static_cast<char*>(data);
  for (char* at = bytes; at != bytes + count * sizeof kLowest; at += sizeof kLowest) {
    if (std::memcmp(at, &kUnsigned, sizeof kLowest) == 0) std::memcpy(at, &kLowest, sizeof kLowest);
  }
}

std::optional<std::string> find_beyond_int32(ElementType type, const void* data, size_t count) {
  switch (type) {
    case ElementType::kInt64:
      return find_first<int64_t>(
          data, count, [](int64_t v) { return (static_cast<uint64_t>(v) + (1ULL << 31)) >> 32; });
    case ElementType::kUint64:
      return find_first<uint64_t>(data, count, [](uint64_t v) { return v >> 31; });
    case ElementType::kUint32:
      return find_first<uint32_t>(data, count, [](uint32_t v) { return v >> 31; });
    default:
      return std::nullopt;
  }
}

std::optional<std::string> find_saturated(ElementType type, const void* data, size_t count) {
  switch (type) {
    case ElementType::kInt64:
      return find_first<int64_t>(data, count, [](int64_t v) {
        return static_cast<int>(v >= INT32_MAX) | static_cast<int>(v <= INT32_MIN);
      });
    // An unsigned one beyond that was negative in the graph.
    case ElementType::kUint64:
      return find_first<uint64_t>(data, count,
                                  [](uint64_t v) { return static_cast<int>(v >= INT32_MAX); });
    case ElementType::kUint32:
      return find_first<uint32_t>(data, count,
                                  [](uint32_t v) { return static_cast<int>(v >= INT32_MAX); });
    default:
      return std::nullopt;
  }
}

std::optional<std::string> find_beyond_half(ElementType type, const void* data, size_t count) {
  const auto excess = [](auto v) { return static_cast<int>(!(std::abs(v) <= 65504)); };
  switch (type) {
    case ElementType::kFloat32:
      return find_first<float>(data, count, excess);
    case ElementType::kFloat64:
      return find_first<double>(data, count, excess);
    case ElementType::kFloat16:
      return find_first<uint16_t>(
          data, count, [](uint16_t bits) { return static_cast<int>((bits & 0x7C00) == 0x7C00); });
    default:
      return std::nullopt;
  }
}

}  // namespace qnn_ep
