#include "run/guard.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "run/convert.h"

#if defined(__x86_64__) && defined(__linux__)
#define QNN_EP_MAY_HAVE_AVX
#include <immintrin.h>
#endif

namespace qnn_ep {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <class T>
T element(const View& tensor, size_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(tensor.data) + index * sizeof(T), sizeof(T));
  return value;
}

double from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  double value = std::ldexp(exponent ? fraction + 1024 : 2 * fraction, exponent - 25);
  if (exponent == 31) value = fraction ? std::nan("") : kInfinity;
  return bits >> 15 ? -value : value;
}

// For any elements, one at a time.
template <class At>
Reading read_slowly(size_t count, At at) {
  Reading found{0, kInfinity, -kInfinity, 0};
  for (size_t i = 0; i < count; ++i) {
    const double x = at(i);
    if (!std::isfinite(x)) {
      found.flags |= x < 0 ? Reading::kMinusInfinity : Reading::kNoNumber;
      continue;
    }
    found.least = std::min(found.least, x);
    found.most = std::max(found.most, x);
    found.fingerprint += x;
  }
  if (found.least > found.most) found.least = found.most = 0;
  return found;
}

template <class T>
Reading read_integers(const View& tensor, size_t count) {
  T least = element<T>(tensor, 0), most = least;
  std::make_unsigned_t<T> sum = 0;
  for (size_t i = 0; i < count; ++i) {
    const T x = element<T>(tensor, i);
    least = x < least ? x : least;
    most = x > most ? x : most;
    sum = static_cast<decltype(sum)>(sum + static_cast<decltype(sum)>(x));
  }
  return {0, static_cast<double>(least), static_cast<double>(most), static_cast<double>(sum)};
}

// Several running results, so that no step waits for the one before. The sums show NaN.
struct Lanes {
  static constexpr size_t kCount = 32;
  float least[kCount], most[kCount], sum[kCount];

  // For ARM64, where compilers vectorise fmin and fmax.
  void take(size_t lane, float x) {
    least[lane] = std::fmin(least[lane], x);
    most[lane] = std::fmax(most[lane], x);
    sum[lane] += x;
  }

#ifdef QNN_EP_MAY_HAVE_AVX
  // For x86-64, where they do not. Gives the number of elements that it has taken.
  __attribute__((target("avx"))) size_t take_with_avx(const float* data, size_t count) {
    __m256 low[4], high[4], total[4];
    for (size_t j = 0; j < 4; ++j) {
      low[j] = high[j] = _mm256_set1_ps(least[0]);
      total[j] = _mm256_setzero_ps();
    }
    size_t done = 0;
    for (; done + kCount <= count; done += kCount) {
      for (size_t j = 0; j < 4; ++j) {
        const __m256 x = _mm256_loadu_ps(data + done + 8 * j);
        low[j] = _mm256_min_ps(low[j], x);
        high[j] = _mm256_max_ps(high[j], x);
        total[j] = _mm256_add_ps(total[j], x);
      }
    }
    for (size_t j = 0; j < 4; ++j) {
      _mm256_storeu_ps(least + 8 * j, low[j]);
      _mm256_storeu_ps(most + 8 * j, high[j]);
      _mm256_storeu_ps(sum + 8 * j, total[j]);
    }
    return done;
  }
#endif
};

Reading read_floats(const View& tensor, size_t count) {
  constexpr size_t kLanes = Lanes::kCount;
  const auto at = [&](size_t i) { return element<float>(tensor, i); };
  if (count < kLanes) return read_slowly(count, at);
  Lanes lanes{};
  std::fill_n(lanes.least, kLanes, at(0));
  std::fill_n(lanes.most, kLanes, at(0));
  size_t done = 0;
#ifdef QNN_EP_MAY_HAVE_AVX
  if (__builtin_cpu_supports("avx")) {
    done = lanes.take_with_avx(static_cast<const float*>(tensor.data), count);
  }
#endif
  for (; done + kLanes <= count; done += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) lanes.take(lane, at(done + lane));
  }
  for (; done < count; ++done) lanes.take(0, at(done));
  Reading found{0, *std::min_element(lanes.least, lanes.least + kLanes),
                *std::max_element(lanes.most, lanes.most + kLanes), 0};
  for (const float part : lanes.sum) found.fingerprint += part;
  return std::isfinite(found.fingerprint) ? found : read_slowly(count, at);
}

// With the other bits of a negative one flipped, halves are in the order of 16-bit integers.
Reading read_halves(const View& tensor, size_t count) {
  const auto ordered = [](int16_t x) { return static_cast<int16_t>(x ^ ((x >> 15) & 0x7FFF)); };
  int16_t least = INT16_MAX, most = INT16_MIN;
  uint16_t sum = 0;
  for (size_t i = 0; i < count; ++i) {
    const int16_t x = ordered(element<int16_t>(tensor, i));
    least = x < least ? x : least;
    most = x > most ? x : most;
    sum = static_cast<uint16_t>(sum + x);
  }
  const auto value = [&](int16_t x) { return from_half(static_cast<uint16_t>(ordered(x))); };
  const Reading found{0, value(least), value(most), static_cast<double>(sum)};
  if (std::isfinite(found.least + found.most)) return found;
  return read_slowly(count, [&](size_t i) { return from_half(element<uint16_t>(tensor, i)); });
}

Reading read_elements(const View& tensor, size_t count) {
  switch (static_cast<ElementType>(tensor.element_type)) {
    case ElementType::kFloat32:
      return read_floats(tensor, count);
    case ElementType::kFloat16:
      return read_halves(tensor, count);
    case ElementType::kFloat64:
      return read_slowly(count, [&](size_t i) { return element<double>(tensor, i); });
    case ElementType::kBool:
    case ElementType::kUint8:
      return read_integers<uint8_t>(tensor, count);
    case ElementType::kInt8:
      return read_integers<int8_t>(tensor, count);
    case ElementType::kUint16:
      return read_integers<uint16_t>(tensor, count);
    case ElementType::kInt16:
      return read_integers<int16_t>(tensor, count);
    case ElementType::kUint32:
      return read_integers<uint32_t>(tensor, count);
    case ElementType::kInt32:
      return read_integers<int32_t>(tensor, count);
    case ElementType::kUint64:
      return read_integers<uint64_t>(tensor, count);
    case ElementType::kInt64:
      return read_integers<int64_t>(tensor, count);
  }
  return {};
}

Reading read_rows(const View& indices, size_t count, const std::string& rows) {
  const bool is_wide = indices.element_type == static_cast<int>(ElementType::kInt64);
  if (!is_wide && indices.element_type != static_cast<int>(ElementType::kInt32)) return {};
  const auto size = static_cast<int64_t>(rows.size());
  uint8_t largest = 0;
  for (size_t i = 0; i < count; ++i) {
    const int64_t row = is_wide ? element<int64_t>(indices, i) : element<int32_t>(indices, i);
    if (row < -size || row >= size) continue;  // That is for the limits to see.
    largest = std::max(largest, static_cast<uint8_t>(rows[row < 0 ? row + size : row]));
  }
  const double magnitude = std::exp2((largest - 128) / 4.0);
  return {0, magnitude, magnitude, 0};
}

bool are_within(const std::vector<Guard::Limit>& limits, const Frame& frame) {
  return std::all_of(limits.begin(), limits.end(), [&](const Guard::Limit& limit) {
    const auto& [slot, least, most] = limit;
    const Reading found = take_reading(frame.slots[slot], {});
    return found.least >= least && found.most <= most && found.flags < Reading::kMinusInfinity;
  });
}

}  // namespace

Reading take_reading(const View& tensor, const std::string& rows) {
  const size_t count = tensor.count();
  if (!count) return {};
  Reading found = rows.empty() ? read_elements(tensor, count) : read_rows(tensor, count, rows);
  if (found.least != found.most) found.flags |= Reading::kVaries;
  if (found.most > 0) found.flags |= Reading::kPositive;
  if (found.least < 0) found.flags |= Reading::kNegative;
  return found;
}

Guard::Guard(std::vector<Probe> probes, std::vector<std::vector<Range>> trusted,
             std::vector<Limit> input_limits, std::vector<Limit> watches, SpotCheck spot_check)
    : probes_(std::move(probes)),
      trusted_(std::move(trusted)),
      input_limits_(std::move(input_limits)),
      watches_(std::move(watches)),
      spot_check_(spot_check) {
  for (const auto& ranges : trusted_) {
    if (ranges.size() != probes_.size()) throw std::invalid_argument("each probe needs a range");
  }
}

bool Guard::admits(Frame& frame) {
  Reading* readings = frame.scratch<Reading>(probes_.size());
  double fingerprint = 0;
  for (size_t i = 0; i < probes_.size(); ++i) {
    readings[i] = take_reading(frame.slots[probes_[i].first], probes_[i].second);
    fingerprint += readings[i].fingerprint;
  }
  const auto fits = [](const Range& range, const Reading& found) {
    const auto& [flags, least, most] = range;
    return !(found.flags & ~flags) && found.magnitude() >= least && found.magnitude() <= most;
  };
  const auto all_fit = [&](const auto& ranges) {
    return std::equal(ranges.begin(), ranges.end(), readings, fits);
  };
  if (std::none_of(trusted_.begin(), trusted_.end(), all_fit)) return false;
  if (!are_within(input_limits_, frame)) return false;
  const auto& [runs, seconds, checked] = spot_check_;
  const bool is_due = ++runs_ >= runs && static_cast<double>(nanoseconds_) >= seconds * 1e9;
  // Of the threads that find it due, only the one that resets the count makes it.
  return !is_due || fingerprint == checked || runs_.exchange(0) < runs;
}

bool Guard::approves(const Frame& frame, double seconds) {
  nanoseconds_ += static_cast<uint64_t>(seconds * 1e9);
  return are_within(watches_, frame);
}

}  // namespace qnn_ep
