// The steps that run QNN graphs.
#pragma once

#include <chrono>
#include <stdexcept>

#include "run/guard.h"
#include "run/program.h"
#include "run/runner.h"

namespace qnn_ep {

class GraphStep : public Step {
 public:
  // The slots are in the order of the ports' indices. An output that the caller has bound to an
  // input is written at once only if `may_overwrite_inputs`, and else when the run ends.
  GraphStep(std::shared_ptr<Program> program, std::vector<Slot> inputs, std::vector<Slot> outputs,
            bool may_overwrite_inputs)
      : program_(std::move(program)),
        inputs_(std::move(inputs)),
        outputs_(std::move(outputs)),
        may_overwrite_inputs_(may_overwrite_inputs) {}

  bool run(Frame& frame) const override {
    const void** arguments = frame.scratch<const void*>(inputs_.size());
    for (const Port& port : program_->inputs()) {
      const View& given = frame.slots[inputs_.at(port.index)];
      if (!port.fits(given)) throw std::runtime_error(port.label + " has another shape or type");
      arguments[port.index] = given.data;
    }
    void** results = frame.scratch<void*>(outputs_.size());
    for (const Port& port : program_->outputs()) {
      results[port.index] =
          frame.allocate(outputs_.at(port.index), port.view(), may_overwrite_inputs_);
    }
    program_->run(arguments, results);
    return true;
  }

 private:
  const std::shared_ptr<Program> program_;
  const std::vector<Slot> inputs_, outputs_;
  const bool may_overwrite_inputs_;
};

// Runs `steps`. If the guard or one of them has a doubt, `in_doubt` makes the same values instead.
class GuardedStep : public Step {
 public:
  // `guard` may be null.
  GuardedStep(Steps steps, std::shared_ptr<Guard> guard, std::shared_ptr<Step> in_doubt)
      : steps_(std::move(steps)), guard_(std::move(guard)), in_doubt_(std::move(in_doubt)) {}

  bool run(Frame& frame) const override { return is_sure(frame) || in_doubt_->run(frame); }

 private:
  bool is_sure(Frame& frame) const {
    if (guard_ && !guard_->admits(frame)) return false;
    const auto start = std::chrono::steady_clock::now();
    try {
      for (const auto& step : steps_) step->run(frame);
    } catch (const std::overflow_error&) {
      return false;
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    return !guard_ || guard_->approves(frame, taken.count());
  }

  const Steps steps_;
  const std::shared_ptr<Guard> guard_;
  const std::shared_ptr<Step> in_doubt_;
};

}  // namespace qnn_ep
