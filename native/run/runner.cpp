#include "run/runner.h"

#include <algorithm>
#include <cstring>

namespace qnn_ep {

bool Accepted::matches(const View& given) const {
  if (given.element_type != element_type || given.rank != least.size()) return false;
  for (size_t axis = 0; axis < given.rank; ++axis) {
    if (given.dimensions[axis] < least[axis] || given.dimensions[axis] > most[axis]) return false;
  }
  return !bytes || bytes->empty() ||
         (bytes->size() == given.bytes() && !std::memcmp(bytes->data(), given.data, bytes->size()));
}

Runner::Runner(size_t its_key, std::vector<Accepted> accepted, Steps steps, size_t slot_count,
               std::vector<Slot> outputs)
    : key(its_key),
      is_exact(std::all_of(accepted.begin(), accepted.end(),
                           [](const Accepted& input) { return input.least == input.most; })),
      accepted_(std::move(accepted)),
      steps_(std::move(steps)),
      outputs_(std::move(outputs)),
      output_of_(slot_count, Frame::kNoOutput) {
  for (size_t i = 0; i < outputs_.size(); ++i) output_of_.at(outputs_[i]) = i;
}

bool Runner::accepts(const std::vector<View>& inputs) const {
  return std::all_of(accepted_.begin(), accepted_.end(),
                     [&](const Accepted& input) { return input.matches(inputs.at(input.slot)); });
}

bool Runner::run(Frame& frame, size_t input_count, Outputs& outputs) const {
  frame.start(input_count, output_of_, outputs);
  for (const auto& step : steps_) {
    if (!step->run(frame)) return false;
  }
  for (size_t i = 0; i < outputs_.size(); ++i) frame.hand_out(i, frame.slots[outputs_[i]]);
  return true;
}

std::shared_ptr<Runner> RunnerTable::find(const std::vector<View>& inputs,
                                          const std::vector<size_t>& declined) {
  const std::lock_guard lock(mutex_);
  for (const bool wants_exact : {true, false}) {
    for (const auto& runner : runners_) {
      if (runner->is_exact == wants_exact && runner->accepts(inputs) &&
          !std::count(declined.begin(), declined.end(), runner->key)) {
        return runner;
      }
    }
  }
  return nullptr;
}

RunnerTable::Runners::iterator RunnerTable::position_of(size_t key) {
  return std::find_if(runners_.begin(), runners_.end(),
                      [&](const auto& runner) { return runner->key == key; });
}

void RunnerTable::mark_used(size_t key) {
  const std::lock_guard lock(mutex_);
  const auto found = position_of(key);
  if (found != runners_.end()) std::rotate(runners_.begin(), found, found + 1);
}

// Here and in `remove`, the old runner is freed after the lock: that may wait for the GIL.
void RunnerTable::put(std::shared_ptr<Runner> runner) {
  const std::lock_guard lock(mutex_);
  ++version_;
  if (const auto found = position_of(runner->key); found != runners_.end()) {
    found->swap(runner);
  } else {
    runners_.insert(runners_.begin(), std::move(runner));
  }
}

void RunnerTable::remove(size_t key) {
  std::shared_ptr<Runner> old;
  const std::lock_guard lock(mutex_);
  if (const auto found = position_of(key); found != runners_.end()) {
    old = std::move(*found);
    runners_.erase(found);
  }
}

std::vector<size_t> RunnerTable::keys() {
  const std::lock_guard lock(mutex_);
  std::vector<size_t> found;
  for (const auto& runner : runners_) found.push_back(runner->key);
  return found;
}

std::unique_ptr<Frame> RunnerTable::borrow_frame() {
  const std::lock_guard lock(mutex_);
  if (idle_frames_.empty()) return std::make_unique<Frame>();
  auto frame = std::move(idle_frames_.back());
  idle_frames_.pop_back();
  return frame;
}

void RunnerTable::give_back(std::unique_ptr<Frame> frame) {
  frame->release();
  const std::lock_guard lock(mutex_);
  idle_frames_.push_back(std::move(frame));
}

}  // namespace qnn_ep
