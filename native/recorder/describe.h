// QNN's structures as trace records. Bulk data goes to the dump, and so does word of any gap.
#pragma once

#include <functional>

#include "abi/qnn_abi.h"
#include "recorder/dump.h"

namespace qnn_ep::recorder {

// All of a tensor but its id and its data.
Object describe_tensor(Dump& dump, const Qnn_Tensor_t& tensor);

// Null if the tensor has no data in the client's own memory.
const Qnn_ClientBuffer_t* client_buffer(const Qnn_Tensor_t& tensor);

using DescribeOperand = std::function<Json(const Qnn_Tensor_t&)>;
Object describe_op(Dump& dump, const Qnn_OpConfig_t& op, const DescribeOperand& operand);

enum class ConfigOwner { backend, context, device, graph, profile };
Array describe_configs(Dump& dump, const QnnInterface_t& provider, ConfigOwner owner,
                       const QnnEp_Config_t* const* configs);

}  // namespace qnn_ep::recorder
