// What a session does around each run, without entering Python unless somebody listens.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backend/power.h"

namespace qnn_ep {

class Monitor {
 public:
  std::atomic<uint64_t> runs{0};
  std::atomic<bool> listening{false};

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
    if (vote_ && !found->second.empty()) vote_->set(found->second);
    return true;
  }

  void forget() {
    const std::lock_guard lock(mutex_);
    known_.clear();
    vote_.reset();
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<PowerVote> vote_;
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> known_;
};

}  // namespace qnn_ep
