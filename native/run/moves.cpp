#include "run/moves.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <tuple>

#include "run/convert.h"

namespace qnn_ep {
namespace {

void expect(bool holds, const char* what) {
  if (!holds) throw std::logic_error(std::string("the host's graph is at fault: ") + what);
}

const char* bytes_of(const View& tensor) { return static_cast<const char*>(tensor.data); }

// Of one element of the first `axes` axes.
size_t stride(const View& tensor, size_t axes) {
  return View{tensor.element_type, tensor.dimensions + axes, tensor.rank - axes, nullptr}.bytes();
}

const int64_t* indices_of(const View& tensor) {
  expect(tensor.element_type == static_cast<int>(ElementType::kInt64), "indices must be int64");
  return static_cast<const int64_t*>(tensor.data);
}

// A negative index counts from the end.
size_t checked_index(int64_t index, int64_t size) {
  if (index < -size || index >= size) {
    throw std::out_of_range("the index " + std::to_string(index) +
                            " is out of range for a size of " + std::to_string(size));
  }
  return static_cast<size_t>(index < 0 ? index + size : index);
}

// `like`, with dimensions that may be changed.
std::pair<View, int64_t*> reshapable(Frame& frame, const View& like) {
  int64_t* dimensions = frame.scratch<int64_t>(like.rank);
  std::copy_n(like.dimensions, like.rank, dimensions);
  return {{like.element_type, dimensions, like.rank, nullptr}, dimensions};
}

template <size_t kBytes>
void repeat_fixed(char* to, const char* from, size_t times) {
  char item[kBytes];
  std::memcpy(item, from, kBytes);
  for (size_t i = 0; i < times; ++i) std::memcpy(to + i * kBytes, item, kBytes);
}

void repeat(char* to, const char* from, size_t bytes, size_t times) {
  if (bytes == 1) return repeat_fixed<1>(to, from, times);
  if (bytes == 2) return repeat_fixed<2>(to, from, times);
  if (bytes == 4) return repeat_fixed<4>(to, from, times);
  if (bytes == 8) return repeat_fixed<8>(to, from, times);
  for (size_t i = 0; i < times; ++i) std::memcpy(to + i * bytes, from, bytes);
}

// `length` consecutive indices from `first`, and then the last of them `repeats` times more.
struct Stretch {
  size_t first, length, repeats;
};

struct AxisPicks {
  Stretch* stretches;
  size_t count, from_stride, to_stride;
};

size_t find_stretches(const View& indices, int64_t size, Stretch* found) {
  const int64_t* values = indices_of(indices);
  size_t count = 0;
  for (size_t i = 0, end = indices.count(); i < end;) {
    const size_t first = checked_index(values[i], size), start = i;
    const size_t most = std::min(end, start + static_cast<size_t>(size) - first);
    while (++i < most && values[i] == values[i - 1] + 1) continue;
    const size_t length = i - start;
    while (i < end && values[i] == values[i - 1]) ++i;
    found[count++] = {first, length, i - start - length};
  }
  return count;
}

// Along the innermost axis that has indices, a stretch is one copy.
inline void copy_stretches(const AxisPicks& axis, const char* from, char* to) {
  const size_t step = axis.to_stride;
  for (const Stretch* each = axis.stretches; each != axis.stretches + axis.count; ++each) {
    std::memcpy(to, from + each->first * step, each->length * step);
    to += each->length * step;
    if (each->repeats) repeat(to, to - step, step, each->repeats);
    to += each->repeats * step;
  }
}

// `last` is that axis.
void copy_picks(const AxisPicks* axis, const AxisPicks* last, const char* from, char* to) {
  if (axis == last) return copy_stretches(*last, from, to);
  const size_t step = axis->to_stride;
  for (const Stretch* each = axis->stretches; each != axis->stretches + axis->count; ++each) {
    for (size_t i = each->first; i < each->first + each->length; ++i, to += step) {
      if (axis + 1 == last) {
        copy_stretches(*last, from + i * axis->from_stride, to);
      } else {
        copy_picks(axis + 1, last, from + i * axis->from_stride, to);
      }
    }
    repeat(to, to - step, step, each->repeats);
    to += each->repeats * step;
  }
}

struct GatherStep : Step {
  Slot data, result;
  std::map<size_t, Slot> indices;

  bool run(Frame& frame) const override {
    const View from = frame.slots[data];
    expect(indices.empty() || indices.rbegin()->first < from.rank, "an axis does not exist");
    const auto [to, sizes] = reshapable(frame, from);
    AxisPicks *axes = frame.scratch<AxisPicks>(from.rank), *last = nullptr;
    for (size_t axis = 0; axis < from.rank; ++axis) {
      const auto given = indices.find(axis);
      const auto whole = static_cast<size_t>(from.dimensions[axis]);
      const size_t size = given == indices.end() ? whole : frame.slots[given->second].count();
      AxisPicks& picks = axes[axis];
      picks.stretches = frame.scratch<Stretch>(given == indices.end() ? 1 : size + 1);
      picks.stretches[0] = {0, whole, 0};
      picks.count = given == indices.end()
                        ? 1
                        : find_stretches(frame.slots[given->second], sizes[axis], picks.stretches);
      sizes[axis] = static_cast<int64_t>(size);
      if (size != whole || picks.count > 1 || picks.stretches[0].length != whole) last = &picks;
    }
    if (!last) {
      frame.assign(result, from);
      return true;
    }
    for (size_t axis = 0; axis < from.rank; ++axis) {
      axes[axis].from_stride = stride(from, axis + 1);
      axes[axis].to_stride = stride(to, axis + 1);
    }
    char* target = static_cast<char*>(frame.allocate(result, to));
    if (to.bytes()) copy_picks(axes, last, bytes_of(from), target);
    return true;
  }
};

struct ConcatStep : Step {
  std::vector<Slot> parts;
  int64_t given_axis;
  Slot result;

  bool run(Frame& frame) const override {
    const auto [to, sizes] = reshapable(frame, frame.slots[parts.at(0)]);
    const size_t axis = checked_index(given_axis, static_cast<int64_t>(to.rank));
    int64_t total = 0;
    for (const Slot slot : parts) {
      const View& part = frame.slots[slot];
      expect(part.rank == to.rank && part.element_type == to.element_type, "parts differ");
      total += sizes[axis] = part.dimensions[axis];
      expect(std::equal(sizes, sizes + to.rank, part.dimensions), "parts differ in shape");
    }
    sizes[axis] = total;
    char* target = static_cast<char*>(frame.allocate(result, to));
    const size_t blocks = View{0, sizes, axis, nullptr}.count();
    for (size_t block = 0; block < blocks; ++block) {
      for (const Slot slot : parts) {
        const size_t bytes = stride(frame.slots[slot], axis);
        if (bytes) std::memcpy(target, bytes_of(frame.slots[slot]) + block * bytes, bytes);
        target += bytes;
      }
    }
    return true;
  }
};

void copy_kept_rows(const View& from, const View& flags, const View& to, char* target) {
  const auto heads = static_cast<size_t>(to.dimensions[1]);
  const auto rows = static_cast<size_t>(to.dimensions[2]);
  const size_t row_bytes = stride(to, 3), present = static_cast<size_t>(from.dimensions[2]);
  for (size_t block = 0; block < static_cast<size_t>(to.dimensions[0]) * heads; ++block) {
    const char *source = bytes_of(from) + block * stride(from, 2),
               *is_kept = bytes_of(flags) + block / heads * rows;
    for (size_t row = 0, end = 0; row < rows; row = end) {
      const bool copies = row < present && is_kept[row];
      while (end < rows && (end < present && is_kept[end]) == copies) ++end;
      const size_t bytes = (end - row) * row_bytes;
      copies ? std::memcpy(target, source + row * row_bytes, bytes) : std::memset(target, 0, bytes);
      target += bytes;
    }
  }
}

struct ScatterStep : Step {
  Slot data, indices, updates, result;
  std::optional<Slot> kept;

  // The result, before the updates.
  char* prepared(Frame& frame) const {
    const View from = frame.slots[data];
    const auto [to, sizes] = reshapable(frame, from);
    if (kept) {
      const View& flags = frame.slots[*kept];
      expect(from.rank == 4 && flags.rank == 4, "a cache has four axes");
      sizes[2] = flags.dimensions[2];
      expect(flags.bytes() == static_cast<size_t>(sizes[0] * sizes[2]), "a row has one flag");
    }
    const bool is_in_place = to.count() == from.count() && frame.is_bound_to(result, from);
    char* target = static_cast<char*>(frame.allocate(result, to, is_in_place));
    if (is_in_place || !to.bytes()) return target;
    if (kept) {
      copy_kept_rows(from, frame.slots[*kept], to, target);
    } else {
      std::memcpy(target, from.data, to.bytes());
    }
    return target;
  }

  bool run(Frame& frame) const override {
    char* target = prepared(frame);
    const View &to = frame.slots[result], &places = frame.slots[indices];
    const auto depth = static_cast<size_t>(places.rank ? places.dimensions[places.rank - 1] : 0);
    expect(depth > 0 && depth <= to.rank, "the indices do not fit the data");
    const size_t count = places.count() / depth, bytes = stride(to, depth);
    expect(frame.slots[updates].bytes() == count * bytes, "the updates do not fit the indices");
    // All indices are checked first, so that an error leaves a bound cache as it was.
    size_t* offsets = frame.scratch<size_t>(count);
    const int64_t* index = indices_of(places);
    for (size_t i = 0; i < count; ++i) {
      offsets[i] = 0;
      for (const int64_t* size = to.dimensions; size != to.dimensions + depth; ++size) {
        offsets[i] = offsets[i] * static_cast<size_t>(*size) + checked_index(*index++, *size);
      }
    }
    for (size_t i = 0; bytes && i < count; ++i) {
      std::memmove(target + offsets[i] * bytes, bytes_of(frame.slots[updates]) + i * bytes, bytes);
    }
    return true;
  }
};

struct UnboundStep : Step {
  std::vector<std::pair<Slot, Slot>> pairs;

  bool run(Frame& frame) const override {
    return std::none_of(pairs.begin(), pairs.end(), [&](const auto& pair) {
      return frame.is_bound_to(pair.second, frame.slots[pair.first]);
    });
  }
};

}  // namespace

std::shared_ptr<Step> gather_step(Slot data, std::map<size_t, Slot> indices, Slot result) {
  auto step = std::make_shared<GatherStep>();
  std::tie(step->data, step->indices, step->result) = std::tie(data, indices, result);
  return step;
}

std::shared_ptr<Step> concat_step(std::vector<Slot> parts, int64_t axis, Slot result) {
  auto step = std::make_shared<ConcatStep>();
  std::tie(step->parts, step->given_axis, step->result) = std::tie(parts, axis, result);
  return step;
}

std::shared_ptr<Step> scatter_step(Slot data, Slot indices, Slot updates, std::optional<Slot> kept,
                                   Slot result) {
  auto step = std::make_shared<ScatterStep>();
  std::tie(step->data, step->indices, step->updates, step->kept, step->result) =
      std::tie(data, indices, updates, kept, result);
  return step;
}

std::shared_ptr<Step> unbound_step(std::vector<std::pair<Slot, Slot>> pairs) {
  auto step = std::make_shared<UnboundStep>();
  step->pairs = std::move(pairs);
  return step;
}

}  // namespace qnn_ep
