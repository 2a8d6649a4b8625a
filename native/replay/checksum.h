/* The checksum of data in params.bin: XXH64 with seed 0, on a little-endian machine. */
#ifndef QNN_EP_REPLAY_CHECKSUM_H
#define QNN_EP_REPLAY_CHECKSUM_H

#include <stdint.h>
#include <string.h>

static const uint64_t PRIME_1 = 0x9E3779B185EBCA87u, PRIME_2 = 0xC2B2AE3D27D4EB4Fu,
                      PRIME_3 = 0x165667B19E3779F9u, PRIME_4 = 0x85EBCA77C2B2AE63u,
                      PRIME_5 = 0x27D4EB2F165667C5u;

static inline uint64_t rotate_left(uint64_t value, int bits) {
  return value << bits | value >> (64 - bits);
}

static inline uint64_t mix_lane(uint64_t lane, uint64_t word) {
  return rotate_left(lane + word * PRIME_2, 31) * PRIME_1;
}

static inline uint64_t load_word(const uint8_t* bytes, size_t size) {
  uint64_t word = 0;
  memcpy(&word, bytes, size);
  return word;
}

static inline uint64_t checksum(const void* data, uint64_t size) {
  const uint8_t* next = (const uint8_t*)data;
  uint64_t left = size, sum = PRIME_5;
  if (size >= 32) {
    uint64_t a = PRIME_1 + PRIME_2, b = PRIME_2, c = 0, d = 0 - PRIME_1;
    for (; left >= 32; left -= 32, next += 32) {
      a = mix_lane(a, load_word(next, 8));
      b = mix_lane(b, load_word(next + 8, 8));
      c = mix_lane(c, load_word(next + 16, 8));
      d = mix_lane(d, load_word(next + 24, 8));
    }
    const uint64_t lanes[] = {a, b, c, d};
    sum = rotate_left(a, 1) + rotate_left(b, 7) + rotate_left(c, 12) + rotate_left(d, 18);
    for (int i = 0; i < 4; ++i) sum = (sum ^ mix_lane(0, lanes[i])) * PRIME_1 + PRIME_4;
  }
  sum += size;
  for (; left >= 8; left -= 8, next += 8)
    sum = rotate_left(sum ^ mix_lane(0, load_word(next, 8)), 27) * PRIME_1 + PRIME_4;
  for (; left >= 4; left -= 4, next += 4)
    sum = rotate_left(sum ^ load_word(next, 4) * PRIME_1, 23) * PRIME_2 + PRIME_3;
  for (; left >= 1; left -= 1, next += 1) sum = rotate_left(sum ^ *next * PRIME_5, 11) * PRIME_1;
  sum = (sum ^ sum >> 33) * PRIME_2;
  sum = (sum ^ sum >> 29) * PRIME_3;
  return sum ^ sum >> 32;
}

#endif
