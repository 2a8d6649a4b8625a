// The values of one run. Steps read and write them by slot.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace qnn_ep {

using Slot = size_t;

// A tensor that somebody else owns.
struct View {
  int element_type;  // By ONNX's numbers.
  const int64_t* dimensions;
  size_t rank;
  const void* data;

  size_t count() const;
  size_t bytes() const;  // 0 for a type that QNN has no counterpart of.
};

// The caller's buffers for the results. Asking for one again gives the same.
class Outputs {
 public:
  virtual void* buffer(size_t index, const int64_t* dimensions, size_t rank) = 0;

 protected:
  ~Outputs() = default;
};

// It is used again and again, so that a steady run allocates nothing.
class Frame {
 public:
  static constexpr size_t kNoOutput = SIZE_MAX;

  // The fused node's inputs come first.
  std::vector<View> slots;

  // For a runner. `output_of` has an entry for each of its slots, and outlives the run.
  void start(size_t input_count, const std::vector<size_t>& output_of, Outputs& outputs);
  // Room for the slot's value, which is to have the type and shape of `like`. That is the caller's
  // buffer if the value is an output, unless writing there would change an input.
  void* allocate(Slot slot, const View& like, bool may_overwrite_inputs = false);
  // Gives the slot a value that exists, and copies it only if it is an output.
  void assign(Slot slot, const View& value);
  // Whether the slot is an output that the caller has bound to the memory of `input`.
  bool is_bound_to(Slot slot, const View& input);
  // Copies the value to the caller, unless it is there already.
  void hand_out(size_t output, const View& value);

  // These two hold memory until `release`.
  template <class T>
  T* scratch(size_t count) {
    return static_cast<T*>(reserve(count * sizeof(T)));
  }
  void keep(std::shared_ptr<const void> owner) { kept_.push_back(std::move(owner)); }
  void release() noexcept;

 private:
  void* reserve(size_t bytes);
  bool overlaps_an_input(const void* data, size_t bytes) const;

  size_t input_count_ = 0;
  const std::vector<size_t>* output_of_ = nullptr;
  Outputs* outputs_ = nullptr;
  std::vector<std::shared_ptr<const void>> kept_;
  // Scratch memory is one block, as large as the largest run has needed. A larger run gets extra
  // blocks, and the run after it a larger block.
  std::unique_ptr<std::byte[]> block_;
  std::vector<std::unique_ptr<std::byte[]>> extra_blocks_;
  size_t block_size_ = 0, wanted_size_ = 0, used_ = 0;
};

}  // namespace qnn_ep
