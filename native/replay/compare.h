/* How far an output is from the recorded or the expected one. */
#ifndef QNN_EP_REPLAY_COMPARE_H
#define QNN_EP_REPLAY_COMPARE_H

#include <math.h>

#include "replay/data.h"

enum {
  FAMILY_SIGNED,
  FAMILY_UNSIGNED,
  FAMILY_FLOATING,
  FAMILY_SIGNED_FIXED,
  FAMILY_UNSIGNED_FIXED,
  FAMILY_BOOLEAN,
  FAMILY_STRING
};

/* How to read a buffer as real numbers. */
typedef struct {
  uint32_t family, bytes;
  double scale, offset;
} Format;

static const Format DOUBLES = {FAMILY_FLOATING, 8, 1, 0};

static Format format_of(const Tensor* tensor) {
  const uint32_t bits = (tensor->data_type >> 4 & 15) * 10 + (tensor->data_type & 15);
  Format format = {tensor->data_type >> 8, bits / 8, 1, 0};
  if (bits != 16 && bits != 32 && bits != 64) format.bytes = 1;
  const Quantization* q = tensor->quantization;
  if (q && q->scale != 0 &&
      (format.family == FAMILY_SIGNED_FIXED || format.family == FAMILY_UNSIGNED_FIXED)) {
    format.scale = q->scale;
    format.offset = q->offset;
  }
  return format;
}

static double from_half(uint64_t bits) {
  const unsigned exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = exponent ? (1024.0 + fraction) * (1u << (exponent - 1)) : fraction;
  size = exponent == 31 ? (fraction ? NAN : INFINITY) : size / (1 << 24);
  return bits >> 15 ? -size : size;
}

static double value_at(const void* bytes, Format format, uint64_t index) {
  const uint64_t bits = load_word((const uint8_t*)bytes + index * format.bytes, format.bytes);
  if (format.family == FAMILY_FLOATING) {
    float single;
    double wide;
    memcpy(&single, &bits, sizeof single);
    memcpy(&wide, &bits, sizeof wide);
    return format.bytes == 8 ? wide : format.bytes == 4 ? single : from_half(bits);
  }
  const uint64_t sign = (uint64_t)1 << (8 * format.bytes - 1);
  const int is_signed = format.family == FAMILY_SIGNED || format.family == FAMILY_SIGNED_FIXED;
  return ((is_signed ? (double)(int64_t)((bits ^ sign) - sign) : (double)bits) + format.offset) *
         format.scale;
}

static double magnitude(double value) { return value < 0 ? -value : value; }

/* An element is right within `atol + rtol * |reference|`. Negative means not chosen. */
typedef struct {
  int same_bits;
  double rtol, atol;
} Tolerance;

/* Room for half precision, for two steps of quantization, and none for plain integers. */
static Tolerance with_defaults(Tolerance chosen, Format format, Data reference,
                               Format reference_format) {
  const int is_fixed =
      format.family == FAMILY_SIGNED_FIXED || format.family == FAMILY_UNSIGNED_FIXED;
  const double share = is_fixed || format.family == FAMILY_FLOATING ? 0.01 : 0;
  if (chosen.rtol < 0) chosen.rtol = share;
  if (chosen.atol >= 0) return chosen;
  chosen.atol = is_fixed ? 2.001 * format.scale : 0;
  for (uint64_t i = 0; i < reference.size / reference_format.bytes; ++i) {
    const double room = share * magnitude(value_at(reference.bytes, reference_format, i));
    if (isfinite(room) && room > chosen.atol) chosen.atol = room;
  }
  return chosen;
}

typedef struct {
  unsigned long long elements, wrong, first;
  double first_actual, first_reference, largest;
} Difference;

static Difference compare(Data actual, Format format, Data reference, Format reference_format,
                          Tolerance tolerance) {
  Difference found = {actual.size / format.bytes, 0, 0, 0, 0, 0};
  const uint64_t available = reference.size / reference_format.bytes;
  if (!tolerance.same_bits)
    tolerance = with_defaults(tolerance, format, reference, reference_format);
  for (uint64_t i = 0, size = format.bytes; i < found.elements; ++i) {
    const double got = value_at(actual.bytes, format, i);
    const double wanted = i < available ? value_at(reference.bytes, reference_format, i) : NAN;
    const int equal = got == wanted || (isnan(got) && isnan(wanted));
    const double error = equal ? 0 : isnan(got - wanted) ? INFINITY : magnitude(got - wanted);
    int right =
        equal || (isfinite(error) && error <= tolerance.atol + tolerance.rtol * magnitude(wanted));
    if (tolerance.same_bits) {
      right = i < available &&
              !memcmp((char*)actual.bytes + i * size, (char*)reference.bytes + i * size, size);
    }
    if (error > found.largest) found.largest = error;
    if (!right && found.wrong++ == 0) {
      found.first = i;
      found.first_actual = got;
      found.first_reference = wanted;
    }
  }
  return found;
}

#endif
