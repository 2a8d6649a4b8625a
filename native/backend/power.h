// One client's vote on HTP's clocks and latencies.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "abi/qnn_extensions.h"
#include "backend/objects.h"

namespace qnn_ep {

class PowerVote {
 public:
  PowerVote(std::shared_ptr<Device> device, uint32_t device_id);
  ~PowerVote();
  PowerVote(const PowerVote&) = delete;
  PowerVote& operator=(const PowerVote&) = delete;

  // Each string holds the bytes of one power config.
  void set(const std::vector<std::string>& configs);

  uint32_t id = 0;

 private:
  const std::shared_ptr<Device> device_;
  const abi::HtpInfrastructure* infrastructure_ = nullptr;
};

}  // namespace qnn_ep
