// How a fused node runs: a table of runners, each a list of steps.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "run/frame.h"

namespace qnn_ep {

// Any number of threads may run one step at a time.
class Step {
 public:
  virtual ~Step() = default;
  // False if this run is not one for the step's runner. No output has been written then.
  virtual bool run(Frame& frame) const = 0;
};
using Steps = std::vector<std::shared_ptr<Step>>;

// What a runner asks of one input.
struct Accepted {
  Slot slot;
  int element_type;
  std::vector<int64_t> least, most;  // The size of each axis.
  std::optional<std::string> bytes;  // If the runner is for one value only.

  bool matches(const View& given) const;
};

// It never changes. To change how a node runs, another is put in its place.
class Runner {
 public:
  // `key` is how Python knows it. `outputs` has the slot of each of the fused node's.
  Runner(size_t key, std::vector<Accepted> accepted, Steps steps, size_t slot_count,
         std::vector<Slot> outputs);

  bool accepts(const std::vector<View>& inputs) const;
  // The frame's first slots have the inputs. False if a step has turned the run down.
  bool run(Frame& frame, size_t input_count, Outputs& outputs) const;

  const size_t key;
  const bool is_exact;  // It takes one set of shapes.

 private:
  const std::vector<Accepted> accepted_;
  const Steps steps_;
  const std::vector<Slot> outputs_;
  std::vector<size_t> output_of_;
};

// Its lock is held for lookups alone. A run in progress keeps the runner that it has.
class RunnerTable {
 public:
  // One that accepts the inputs and whose key is not `declined`, or null. An exact one comes first.
  std::shared_ptr<Runner> find(const std::vector<View>& inputs,
                               const std::vector<size_t>& declined);
  void mark_used(size_t key);
  // In the place of the runner with the same key, or else as the most recently used.
  void put(std::shared_ptr<Runner> runner);
  void remove(size_t key);
  std::vector<size_t> keys();                    // The most recently used comes first.
  uint64_t version() const { return version_; }  // It grows with each `put`.

  std::unique_ptr<Frame> borrow_frame();
  void give_back(std::unique_ptr<Frame> frame);

 private:
  using Runners = std::vector<std::shared_ptr<Runner>>;
  Runners::iterator position_of(size_t key);

  std::mutex mutex_;
  Runners runners_;
  std::atomic<uint64_t> version_{0};
  std::vector<std::unique_ptr<Frame>> idle_frames_;
};

}  // namespace qnn_ep
