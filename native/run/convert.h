// Element conversions at the edge of a graph. Buffers may have any alignment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace qnn_ep {

// The values are ONNX's.
enum class ElementType : int {
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kUint16 = 4,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kUint32 = 12,
  kUint64 = 13,
};

size_t element_size(ElementType type);
// Also of the packed integers. 0 for any other type.
size_t element_bits(int onnx_type);

using Converter = void (*)(const void* from, void* to, size_t count);

// Between an integer type and int32, or between float64 and float32. Throws for other pairs.
Converter find_converter(ElementType from, ElementType to);

// HTP's Cast to int64 drops the sign of -2^31. No int32 is 2^31, so that can be put right.
void mend_lowest_int32(ElementType type, void* data, size_t count);

// Each describes the first offending value, if there is one.
std::optional<std::string> find_beyond_int32(ElementType type, const void* data, size_t count);
std::optional<std::string> find_saturated(ElementType type, const void* data, size_t count);
std::optional<std::string> find_beyond_half(ElementType type, const void* data, size_t count);

}  // namespace qnn_ep
