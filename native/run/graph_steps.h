// The steps that run QNN graphs.
#pragma once

#include <algorithm>
#include <stdexcept>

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

// Runs `steps`. If one of them doubts its result, `in_doubt` makes the same values again.
class GuardedStep : public Step {
 public:
  GuardedStep(Steps steps, std::shared_ptr<Step> in_doubt)
      : steps_(std::move(steps)), in_doubt_(std::move(in_doubt)) {}

  bool run(Frame& frame) const override {
    try {
      return std::all_of(steps_.begin(), steps_.end(),
                         [&](const auto& step) { return step->run(frame); });
    } catch (const std::overflow_error&) {
      return in_doubt_->run(frame);
    }
  }

 private:
  const Steps steps_;
  const std::shared_ptr<Step> in_doubt_;
};

}  // namespace qnn_ep
