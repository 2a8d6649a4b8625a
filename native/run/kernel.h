// What runs a fused node: one program for each set of input shapes that has been compiled.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

#include "run/program.h"

namespace qnn_ep {

class Kernel {
 public:
  using Programs = std::vector<std::shared_ptr<Program>>;

  // Null if no program fits.
  std::shared_ptr<Program> find(const std::vector<Argument>& arguments) {
    refuse_forked_child();
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(programs_.begin(), programs_.end(),
                                    [&](const auto& p) { return p->accepts(arguments); });
    if (found == programs_.end()) return nullptr;
    std::rotate(programs_.begin(), found, found + 1);
    return programs_.front();
  }

  // The most recently used comes first.
  Programs programs() {
    const std::lock_guard lock(mutex_);
    return programs_;
  }

  // A run in progress keeps the program that it has.
  void set_programs(Programs programs) {
    const std::lock_guard lock(mutex_);
    programs_.swap(programs);
  }

 private:
  std::mutex mutex_;
  Programs programs_;
};

}  // namespace qnn_ep
