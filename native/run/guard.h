// Decides whether a run is like those that the self-check has passed.
#pragma once

#include <atomic>
#include <string>
#include <tuple>
#include <vector>

#include "run/frame.h"

namespace qnn_ep {

// What one pass over a tensor shows. The numbers are of its finite elements.
struct Reading {
  enum Flag : unsigned {
    kVaries = 1,
    kPositive = 2,
    kNegative = 4,
    kMinusInfinity = 8,
    kNoNumber = 16,  // NaN, or plus infinity.
  };
  unsigned flags = 0;
  double least = 0, most = 0;
  double fingerprint = 0;  // Other elements most likely give another.

  double magnitude() const { return most > -least ? most : -least; }
};

// With `rows`, the tensor holds indices into a table, and the reading is of the rows' magnitudes.
// Each byte of `rows` is 128 plus 4 times the binary logarithm of one.
Reading take_reading(const View& tensor, const std::string& rows);

class Guard {
 public:
  using Probe = std::pair<Slot, std::string>;          // An input, and `rows` for it.
  using Range = std::tuple<unsigned, double, double>;  // Allowed flags; least and most magnitude.
  using Limit = std::tuple<Slot, double, double>;      // For the least and the most element.
  using SpotCheck = std::tuple<uint64_t, double, double>;  // Runs, seconds, and a fingerprint.

  // Each of `trusted` has a range for each probe. A spot check is due after its runs and seconds,
  // on inputs with another fingerprint.
  Guard(std::vector<Probe> probes, std::vector<std::vector<Range>> trusted,
        std::vector<Limit> input_limits, std::vector<Limit> watches, SpotCheck spot_check);

  bool admits(Frame& frame);                          // Before the graph runs.
  bool approves(const Frame& frame, double seconds);  // After it has taken so long.

 private:
  const std::vector<Probe> probes_;
  const std::vector<std::vector<Range>> trusted_;
  const std::vector<Limit> input_limits_, watches_;
  const SpotCheck spot_check_;
  std::atomic<uint64_t> runs_{0}, nanoseconds_{0};
};

}  // namespace qnn_ep
