#include "backend/power.h"

namespace qnn_ep {

PowerVote::PowerVote(std::shared_ptr<Device> device, uint32_t device_id)
    : device_(std::move(device)) {
  QnnDevice_Infrastructure_t infrastructure = nullptr;
  QNN_CALL(device_->backend->api, deviceGetInfrastructure, &infrastructure);
  if (!infrastructure) {
    throw CallError("deviceGetInfrastructure", QNN_COMMON_ERROR_NOT_SUPPORTED, {});
  }
  infrastructure_ = static_cast<const abi::HtpInfrastructure*>(infrastructure);
  QNN_CALL(*infrastructure_, createPowerConfigId, device_id, 0U, &id);
}

PowerVote::~PowerVote() { free_handle(infrastructure_->destroyPowerConfigId, id); }

void PowerVote::set(const std::vector<std::string>& configs) {
  std::vector<std::vector<uint64_t>> structs;
  std::vector<const void*> pointers;
  for (const auto& config : configs) {
    pointers.push_back(structs.emplace_back(padded_struct(config)).data());
  }
  pointers.push_back(nullptr);
  QNN_CALL(*infrastructure_, setPowerConfig, id, pointers.data());
}

}  // namespace qnn_ep
