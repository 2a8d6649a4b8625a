#include "backend/descriptors.h"

#include <cstring>
#include <stdexcept>

namespace qnn_ep {
namespace {

template <class Container>
uint32_t count(const Container& items) {
  return static_cast<uint32_t>(items.size());
}

}  // namespace

Tensor::Tensor(std::string name, Qnn_TensorType_t type, Qnn_DataType_t data_type,
               std::vector<uint32_t> dimensions, std::optional<Quantization> quantization,
               uint32_t id)
    : name_(std::move(name)),
      dimensions_(std::move(dimensions)),
      quantization_(std::move(quantization)) {
  std::memset(&descriptor, 0, sizeof descriptor);
  descriptor.version = 1;
  Qnn_TensorV1_t& tensor = descriptor.v1;
  tensor.id = id;
  tensor.name = name_.c_str();
  tensor.type = type;
  tensor.dataType = data_type;
  tensor.rank = count(dimensions_);
  tensor.dimensions = dimensions_.data();
  tensor.quantizeParams.encodingDefinition = QNN_EP_UNDEFINED;
  tensor.quantizeParams.quantizationEncoding = QNN_EP_UNDEFINED;
  if (quantization_) describe_quantization();
}

void Tensor::describe_quantization() {
  Quantization& q = *quantization_;
  if (q.scales.empty() || q.scales.size() != q.offsets.size()) {
    throw std::invalid_argument("tensor '" + name_ + "' needs one offset for each scale");
  }
  for (size_t i = 0; i < q.scales.size(); ++i) pairs_.push_back({q.scales[i], q.offsets[i]});

  Qnn_QuantizeParams_t& params = descriptor.v1.quantizeParams;
  params.encodingDefinition = QNN_DEFINITION_DEFINED;
  if (!q.block_size.empty()) {
    describe_blocks();
  } else if (q.axis && q.bits) {
    params.quantizationEncoding = QNN_QUANTIZATION_ENCODING_BW_AXIS_SCALE_OFFSET;
    params.bwAxisScaleOffsetEncoding = {q.bits, *q.axis, count(pairs_), q.scales.data(),
                                        q.offsets.data()};
  } else if (q.axis) {
    params.quantizationEncoding = QNN_QUANTIZATION_ENCODING_AXIS_SCALE_OFFSET;
    params.axisScaleOffsetEncoding = {*q.axis, count(pairs_), pairs_.data()};
  } else if (q.bits) {
    params.quantizationEncoding = QNN_QUANTIZATION_ENCODING_BW_SCALE_OFFSET;
    params.bwScaleOffsetEncoding = {q.bits, q.scales[0], q.offsets[0]};
  } else {
    params.quantizationEncoding = QNN_QUANTIZATION_ENCODING_SCALE_OFFSET;
    params.scaleOffsetEncoding = pairs_[0];
  }
}

void Tensor::describe_blocks() {
  Quantization& q = *quantization_;
  size_t blocks = q.block_size.size() == dimensions_.size();
  for (size_t axis = 0; blocks && axis < dimensions_.size(); ++axis) {
    blocks *= q.block_size[axis] ? dimensions_[axis] / q.block_size[axis] : 0;
  }
  if (!blocks || q.block_table.size() != blocks * (q.axis ? 1 : sizeof(Qnn_FloatScaleOffset_t))) {
    throw std::invalid_argument("tensor '" + name_ + "' needs one table entry for each block");
  }
  Qnn_QuantizeParams_t& params = descriptor.v1.quantizeParams;
  if (q.axis) {
    auto* multiples = reinterpret_cast<uint8_t*>(q.block_table.data());
    const auto blocks_in_channel = static_cast<uint32_t>(blocks / pairs_.size());
    expansion_ = {*q.axis, pairs_.data(), blocks_in_channel, q.bits, 0, {multiples}};
    params.quantizationEncoding = QNN_QUANTIZATION_ENCODING_BLOCKWISE_EXPANSION;
    params.blockwiseExpansion = &expansion_;
    return;
  }
  float_pairs_.resize(blocks);
  std::memcpy(float_pairs_.data(), q.block_table.data(), q.block_table.size());
  q.block_table = std::string();
  params.quantizationEncoding = QNN_QUANTIZATION_ENCODING_BW_FLOAT_BLOCK;
  params.bwFloatBlockEncoding = {q.bits, q.block_size.data(), float_pairs_.data()};
}

void Tensor::hold(std::string data) {
  data_ = std::move(data);
  descriptor.v1.clientBuf = {data_.data(), count(data_)};
}

std::vector<Qnn_Tensor_t> descriptors_of(const Tensors& tensors) {
  std::vector<Qnn_Tensor_t> descriptors;
  descriptors.reserve(tensors.size());
  for (const auto& tensor : tensors) {
    if (!tensor) throw std::invalid_argument("a tensor is missing");
    descriptors.push_back(tensor->descriptor);
  }
  return descriptors;
}

OpConfig::OpConfig(const std::string& name, const std::string& package, const std::string& type,
                   const Params& params, const Tensors& inputs, const Tensors& outputs)
    : params_(params.size()), inputs_(descriptors_of(inputs)), outputs_(descriptors_of(outputs)) {
  for (size_t i = 0; i < params.size(); ++i) {
    Qnn_Param_t& param = params_[i];
    param.name = params[i].first.c_str();
    if (const auto* scalar = std::get_if<Scalar>(&params[i].second)) {
      param.paramType = QNN_PARAMTYPE_SCALAR;
      param.scalarParam.dataType = scalar->first;
      param.scalarParam.uint64Value = scalar->second;
    } else {
      param.paramType = QNN_PARAMTYPE_TENSOR;
      param.tensorParam = descriptors_of({std::get<1>(params[i].second)})[0];
    }
  }
  descriptor.version = 1;
  descriptor.v1 = {name.c_str(),   package.c_str(), type.c_str(),    count(params_), params_.data(),
                   count(inputs_), inputs_.data(),  count(outputs_), outputs_.data()};
}

std::vector<uint64_t> padded_struct(const std::string& bytes) {
  constexpr size_t kSpareWords = 16;
  std::vector<uint64_t> words(bytes.size() / sizeof(uint64_t) + kSpareWords);
  std::memcpy(words.data(), bytes.data(), bytes.size());
  return words;
}

ConfigList::ConfigList(const std::vector<Config>& configs) : configs_(configs.size()) {
  for (size_t i = 0; i < configs.size(); ++i) {
    configs_[i].option = configs[i].first;
    if (const auto* bytes = std::get_if<std::string>(&configs[i].second)) {
      configs_[i].customConfig = payloads_.emplace_back(padded_struct(*bytes)).data();
    } else {
      configs_[i].payload = std::get<uint64_t>(configs[i].second);
    }
    pointers_.push_back(&configs_[i]);
  }
  pointers_.push_back(nullptr);
}

}  // namespace qnn_ep
