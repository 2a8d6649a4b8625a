#include "backend/binary_info.h"

#include <algorithm>

#include "abi/qnn_extensions.h"
#include "backend/objects.h"

namespace qnn_ep {
namespace {

constexpr uint32_t kNewestInfoVersion = 3;

std::string text(const char* value) { return value ? value : ""; }

void require_known_version(uint32_t version) {
  if (version < 1 || version > kNewestInfoVersion) {
    throw std::runtime_error("the System library describes the binary in an unknown format, " +
                             std::to_string(version));
  }
}

std::optional<Quantization> copy_quantization(const Qnn_QuantizeParams_t& params) {
  if (params.quantizationEncoding != QNN_QUANTIZATION_ENCODING_SCALE_OFFSET) return std::nullopt;
  if (params.encodingDefinition != QNN_DEFINITION_DEFINED) return std::nullopt;
  Quantization quantization;
  quantization.scales = {params.scaleOffsetEncoding.scale};
  quantization.offsets = {params.scaleOffsetEncoding.offset};
  return quantization;
}

Tensors copy_tensors(const Qnn_Tensor_t* tensors, uint32_t count) {
  Tensors copies;
  for (uint32_t i = 0; i < count; ++i) {
    const Qnn_TensorV1_t& tensor = tensors[i].v1;
    copies.push_back(std::make_shared<Tensor>(
        text(tensor.name), tensor.type, tensor.dataType,
        std::vector<uint32_t>(tensor.dimensions, tensor.dimensions + tensor.rank),
        copy_quantization(tensor.quantizeParams), tensor.id));
  }
  return copies;
}

const abi::SystemProvider& load_system(const std::string& path) {
  auto* get_providers = reinterpret_cast<abi::GetSystemProviders*>(
      platform::find_symbol(platform::load_library(path), "QnnSystemInterface_getProviders"));
  const abi::SystemProvider** providers = nullptr;
  uint32_t count = 0;
  checked_call("QnnSystemInterface_getProviders", get_providers, &providers, &count);
  if (count == 0) throw std::runtime_error(path + " has no QNN System provider");
  return *providers[0];
}

}  // namespace

BinaryInfo read_binary_info(const std::string& system_library, std::string_view binary) {
  const abi::SystemProvider& system = load_system(system_library);
  Handle reader(system.systemContextFree);
  QNN_CALL(system, systemContextCreate, &reader.value);
  const abi::BinaryInfo* info = nullptr;
  uint64_t info_size = 0;
  QNN_CALL(system, systemContextGetBinaryInfo, reader.value, binary.data(), binary.size(), &info,
           &info_size);
  require_known_version(info ? info->version : 0);

  BinaryInfo result{info->backend_id, text(info->build_id), {}, 0};
  const abi::GraphList& list = info->version == 3 ? info->v3.list : info->v1.list;
  for (uint32_t i = 0; i < list.count; ++i) {
    const abi::GraphInfo& graph = list.graphs[i];
    require_known_version(graph.version);
    result.graphs.push_back({text(graph.name), copy_tensors(graph.inputs, graph.input_count),
                             copy_tensors(graph.outputs, graph.output_count)});
    if (info->backend_id == QNN_BACKEND_ID_HTP && graph.version >= 3 && graph.htp) {
      result.spill_fill_bytes = std::max(result.spill_fill_bytes, graph.htp->spill_fill_bytes);
    }
  }
  return result;
}

}  // namespace qnn_ep
