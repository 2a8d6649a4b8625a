// Lays weights out for the backend in one pass. numpy takes several times as long to transpose
// them or to narrow them to half precision.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "bindings/bindings.h"

namespace qnn_ep {
namespace {

using Index = py::ssize_t;

// This many rows of a transposed source are read side by side, so that all stay in the cache.
constexpr Index kBlock = 64;

struct Axis {
  Index size, source_stride, target_stride;
};

template <typename To, typename From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Compilers turn `?:` and std::min into a branch here, and then do not vectorise.
int32_t select(bool condition, int32_t chosen, int32_t other) {
  const int32_t mask = -static_cast<int32_t>(condition);
  return (chosen & mask) | (other & ~mask);
}

// Rounds to nearest even and saturates.
uint16_t to_half(uint32_t single) {
  constexpr int32_t kLargest = 0x477FE000, kLeastNormal = 0x38800000, kOneHalf = 0x3F000000;
  constexpr int32_t kExponentShift = (127 - 15) << 23;
  const auto given = static_cast<int32_t>(single & 0x7FFFFFFF);
  const int32_t size = select(given < kLargest, given, kLargest);
  const int32_t normal = (size - kExponentShift + 0xFFF + ((size >> 13) & 1)) >> 13;
  // Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the sum.
  const int32_t subnormal = bit_cast<int32_t>(bit_cast<float>(size) + 0.5F) - kOneHalf;
  const auto bits = static_cast<uint32_t>(select(size < kLeastNormal, subnormal, normal));
  return static_cast<uint16_t>(bits | ((single >> 16) & 0x8000));
}

template <typename From, typename To>
void copy_row(const char* __restrict source, Index stride, Index count, char* __restrict target) {
  for (Index i = 0; i < count; ++i) {
    From read;
    std::memcpy(&read, source + i * stride, sizeof read);
    To written;
    if constexpr (sizeof(From) == sizeof(To)) {
      written = read;
    } else {
      written = to_half(read);
    }
    std::memcpy(target + i * sizeof written, &written, sizeof written);
  }
}

template <typename From, typename To>
void walk(const Axis* axis, const Axis* end, Axis row, const char* source, char* target) {
  if (axis != end) {
    for (Index i = 0; i < axis->size; ++i) {
      walk<From, To>(axis + 1, end, row, source + i * axis->source_stride,
                     target + i * axis->target_stride);
    }
    return;
  }
  if (row.source_stride == sizeof(From)) {  // A constant stride allows vector loads.
    copy_row<From, To>(source, sizeof(From), row.size, target);
  } else {
    copy_row<From, To>(source, row.source_stride, row.size, target);
  }
}

template <typename From, typename To>
void copy(std::vector<Axis> axes, const char* source, char* target) {
  const Axis row = axes.back();
  axes.pop_back();
  std::sort(axes.begin(), axes.end(), [](const Axis& a, const Axis& b) {
    return std::abs(a.source_stride) > std::abs(b.source_stride);
  });
  const Index step = std::abs(row.source_stride) > kBlock ? kBlock : row.size;
  for (Index i = 0; i < row.size; i += step) {
    const Axis part{std::min(step, row.size - i), row.source_stride, row.target_stride};
    walk<From, To>(axes.data(), axes.data() + axes.size(), part, source + i * row.source_stride,
                   target + i * row.target_stride);
  }
}

void pack(const py::buffer& source, const py::buffer& target) {
  const py::buffer_info from = source.request(), to = target.request(true);
  if (from.shape != to.shape || from.ndim == 0 || to.strides.back() != to.itemsize) {
    throw std::invalid_argument("pack needs arrays of one shape, and a target with whole rows");
  }
  std::vector<Axis> axes;
  for (Index i = 0; i < from.ndim; ++i) {
    axes.push_back({from.shape[i], from.strides[i], to.strides[i]});
  }
  const bool narrows = from.format.back() == 'f' && to.format.back() == 'e';
  if (!narrows && (from.format.back() != to.format.back() || from.itemsize > 4)) {
    throw std::invalid_argument("pack copies up to 32 bits, or narrows float32 to float16");
  }
  const auto run = narrows              ? copy<uint32_t, uint16_t>
                   : from.itemsize == 4 ? copy<uint32_t, uint32_t>
                   : from.itemsize == 2 ? copy<uint16_t, uint16_t>
                                        : copy<uint8_t, uint8_t>;
  const py::gil_scoped_release no_gil;
  run(axes, static_cast<const char*>(from.ptr), static_cast<char*>(to.ptr));
}

}  // namespace

void bind_weights(py::module_& module) { module.def("pack", pack); }

}  // namespace qnn_ep
