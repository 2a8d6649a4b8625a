// The objects of one type that are alive, for a last visit when the process ends.
#pragma once

#include <mutex>
#include <set>

#include "platform.h"

namespace qnn_ep {

// Keeps its owner in the registry for as long as it lives itself.
template <class Owner>
class Registered {
 public:
  explicit Registered(Owner* owner) : owner_(owner) {
    if (!platform::kMustFreeHandlesAtExit) return;
    const std::lock_guard lock(registry().mutex);
    registry().owners.insert(owner_);
  }
  ~Registered() {
    if (!platform::kMustFreeHandlesAtExit) return;
    const std::lock_guard lock(registry().mutex);
    registry().owners.erase(owner_);
  }
  Registered(const Registered&) = delete;
  Registered& operator=(const Registered&) = delete;

  template <class Visit>
  static void for_each(Visit visit) {
    const std::lock_guard lock(registry().mutex);
    for (Owner* owner : registry().owners) visit(*owner);
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::set<Owner*> owners;
  };
  static Registry& registry() {
    static Registry& never_destroyed = *new Registry;
    return never_destroyed;
  }

  Owner* const owner_;
};

}  // namespace qnn_ep
