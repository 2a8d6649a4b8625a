// What a session does around each run, without entering Python unless somebody listens.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backend/power.h"
#include "platform.h"
#include "run/boost.h"

namespace qnn_ep {

class Monitor {
 public:
  std::atomic<uint64_t> runs{0};
  std::atomic<bool> listening{false};

  ~Monitor() {
    if (platform::is_forked_child()) (void)boost_.release();  // Its thread is the parent's.
  }

  void release_when_idle(std::shared_ptr<PowerVote> vote, Boost::Configs high,
                         Boost::Configs idle) {
    const std::lock_guard lock(mutex_);
    boost_ = std::make_unique<Boost>(std::move(vote), std::move(high), std::move(idle));
    is_boosted_ = true;
  }

  void begin_run() {
    runs.fetch_add(1, std::memory_order_relaxed);
    with_boost(&Boost::begin_run);
  }

  void end_run() { with_boost(&Boost::end_run); }

  // Remembers what a run option's value stands for. `vote` is null where there is none to cast.
  void register_value(const std::string& key, const std::string& value,
                      std::shared_ptr<PowerVote> vote, std::vector<std::string> configs) {
    const std::lock_guard lock(mutex_);
    vote_ = std::move(vote);
    known_[{key, value}] = std::move(configs);
  }

  // False if the value has not been registered.
  bool apply(const std::string& key, const std::string& value) {
    const std::lock_guard lock(mutex_);
    const auto found = known_.find({key, value});
    if (found == known_.end()) return false;
    if (found->second.empty()) return true;
    // An application that sets the mode for its runs decides from then on when the clocks fall.
    if (key != "qnn.rpc_control_latency") boost_.reset();
    if (vote_) vote_->set(found->second);
    return true;
  }

  void forget() {
    const std::lock_guard lock(mutex_);
    known_.clear();
    boost_.reset();
    vote_.reset();
  }

 private:
  void with_boost(void (Boost::*step)()) {
    if (!is_boosted_ || platform::is_forked_child()) return;
    const std::lock_guard lock(mutex_);
    if (boost_) (*boost_.*step)();
  }

  std::atomic<bool> is_boosted_{false};  // Spares other sessions the lock.
  std::unique_ptr<Boost> boost_;
  std::mutex mutex_;
  std::shared_ptr<PowerVote> vote_;
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> known_;
};

}  // namespace qnn_ep
