// Keeps HTP's clocks high while runs follow each other, and lets them fall when they stop.
#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "backend/power.h"

namespace qnn_ep {

class Boost {
 public:
  using Configs = std::vector<std::string>;

  // The vote for `high` has been cast already.
  Boost(std::shared_ptr<PowerVote> vote, Configs high, Configs idle)
      : vote_(std::move(vote)), high_(std::move(high)), idle_(std::move(idle)) {}
  Boost(const Boost&) = delete;
  Boost& operator=(const Boost&) = delete;

  ~Boost() {
    {
      const std::lock_guard lock(mutex_);
      is_stopping_ = true;
    }
    changed_.notify_one();
    timer_.join();
  }

  void begin_run() {
    const std::lock_guard lock(mutex_);
    if (!is_high_) vote_->set(high_);
    is_high_ = true;
    ++running_;
  }

  void end_run() {
    const std::lock_guard lock(mutex_);
    running_ -= running_ > 0;
    last_run_ = Clock::now();
    if (is_asleep_) changed_.notify_one();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kLinger{300};  // As in Qualcomm's provider.

  void release_when_idle() noexcept {
    std::unique_lock lock(mutex_);
    while (!is_stopping_) {
      is_asleep_ = !is_high_ || running_;
      if (is_asleep_) {
        changed_.wait(lock);
      } else if (Clock::now() < last_run_ + kLinger) {
        changed_.wait_until(lock, last_run_ + kLinger);
      } else {
        is_high_ = false;
        try {
          vote_->set(idle_);
        } catch (const std::exception&) {
          // The clocks stay high, which harms no run.
        }
      }
    }
  }

  const std::shared_ptr<PowerVote> vote_;
  const Configs high_, idle_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Clock::time_point last_run_ = Clock::now();
  int running_ = 0;
  bool is_high_ = true, is_asleep_ = false, is_stopping_ = false;
  std::thread timer_{[this] { release_when_idle(); }};  // Last, since it reads the others.
};

}  // namespace qnn_ep
