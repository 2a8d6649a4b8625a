#include "run/frame.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include "run/convert.h"

namespace qnn_ep {
namespace {

constexpr size_t kAlignment = 64;  // As the CPU provider's kernels expect of a tensor.

void* aligned(std::byte* block) {
  return block + (kAlignment - reinterpret_cast<uintptr_t>(block) % kAlignment) % kAlignment;
}

std::unique_ptr<std::byte[]> new_block(size_t bytes) {
  return std::unique_ptr<std::byte[]>(new std::byte[bytes + kAlignment]);  // Not zeroed.
}

}  // namespace

size_t View::count() const {
  return std::accumulate(dimensions, dimensions + rank, size_t{1}, std::multiplies<size_t>());
}

size_t View::bytes() const { return (count() * element_bits(element_type) + 7) / 8; }

void Frame::start(size_t input_count, const std::vector<size_t>& output_of, Outputs& outputs) {
  input_count_ = input_count;
  output_of_ = &output_of;
  outputs_ = &outputs;
  slots.resize(input_count);  // Nothing of another runner stays.
  slots.resize(output_of.size());
}

void* Frame::allocate(Slot slot, const View& like, bool may_overwrite_inputs) {
  int64_t* dimensions = scratch<int64_t>(like.rank);
  std::copy_n(like.dimensions, like.rank, dimensions);
  const size_t output = output_of_->at(slot), bytes = like.bytes();
  void* data = output == kNoOutput ? nullptr : outputs_->buffer(output, dimensions, like.rank);
  if (!data || (!may_overwrite_inputs && overlaps_an_input(data, bytes))) data = reserve(bytes);
  slots[slot] = {like.element_type, dimensions, like.rank, data};
  return data;
}

void Frame::assign(Slot slot, const View& value) {
  if (output_of_->at(slot) == kNoOutput || is_bound_to(slot, value)) {
    slots[slot] = value;
  } else if (void* data = allocate(slot, value); value.bytes()) {
    std::memcpy(data, value.data, value.bytes());
  }
}

bool Frame::is_bound_to(Slot slot, const View& input) {
  const size_t output = output_of_->at(slot);
  return output != kNoOutput && input.bytes() &&
         outputs_->buffer(output, input.dimensions, input.rank) == input.data;
}

void Frame::hand_out(size_t output, const View& value) {
  void* data = outputs_->buffer(output, value.dimensions, value.rank);
  if (data != value.data && value.bytes()) std::memmove(data, value.data, value.bytes());
}

bool Frame::overlaps_an_input(const void* data, size_t bytes) const {
  const auto start = reinterpret_cast<uintptr_t>(data);
  return std::any_of(slots.data(), slots.data() + input_count_, [&](const View& input) {
    const auto other = reinterpret_cast<uintptr_t>(input.data);
    return other < start + bytes && start < other + input.bytes();
  });
}

void* Frame::reserve(size_t bytes) {
  if (!block_) {
    block_ = new_block(wanted_size_);
    block_size_ = wanted_size_;
  }
  const size_t offset = used_;
  used_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  if (used_ <= block_size_) return static_cast<std::byte*>(aligned(block_.get())) + offset;
  return aligned(extra_blocks_.emplace_back(new_block(bytes)).get());
}

void Frame::release() noexcept {
  kept_.clear();
  extra_blocks_.clear();
  if (used_ > block_size_) block_.reset();
  wanted_size_ = used_;
  used_ = 0;
}

}  // namespace qnn_ep
