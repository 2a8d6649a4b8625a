// Owners of the memory that QNN's tensor, op and config descriptors point into.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "abi/qnn_abi.h"

namespace qnn_ep {

struct Quantization {
  std::vector<float> scales;
  std::vector<int32_t> offsets;
  std::optional<int32_t> axis;       // Per axis, if set.
  uint32_t bits = 0;                 // Fewer than the data type's, if not 0.
  std::vector<uint32_t> block_size;  // Per block, if not empty.
  // For each block: with an axis, a byte that multiplies its scale; else a float scale and offset.
  std::string block_table;
};

class Tensor {
 public:
  Tensor(std::string name, Qnn_TensorType_t type, Qnn_DataType_t data_type,
         std::vector<uint32_t> dimensions, std::optional<Quantization> quantization,
         uint32_t id = 0);
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;

  // Keeps a copy. For the small tensors whose values the backend reads in every op config.
  void hold(std::string data);

  Qnn_Tensor_t descriptor{};

 private:
  void describe_quantization();
  void describe_blocks();

  std::string name_, data_;
  std::vector<uint32_t> dimensions_;
  std::optional<Quantization> quantization_;
  std::vector<Qnn_ScaleOffset_t> pairs_;
  std::vector<Qnn_FloatScaleOffset_t> float_pairs_;
  Qnn_BlockwiseExpansion_t expansion_{};
};

using Tensors = std::vector<std::shared_ptr<Tensor>>;
std::vector<Qnn_Tensor_t> descriptors_of(const Tensors& tensors);

// A data type and the value's bits.
using Scalar = std::pair<Qnn_DataType_t, uint64_t>;
using Params = std::vector<std::pair<std::string, std::variant<Scalar, std::shared_ptr<Tensor>>>>;

// Points into its arguments, which must outlive it.
class OpConfig {
 public:
  OpConfig(const std::string& name, const std::string& package, const std::string& type,
           const Params& params, const Tensors& inputs, const Tensors& outputs);
  OpConfig(const OpConfig&) = delete;
  OpConfig& operator=(const OpConfig&) = delete;

  Qnn_OpConfig_t descriptor{};

 private:
  std::vector<Qnn_Param_t> params_;
  std::vector<Qnn_Tensor_t> inputs_, outputs_;
};

// An option and its payload: a number, or the bytes of a backend's custom config.
using Config = std::pair<uint32_t, std::variant<uint64_t, std::string>>;

class ConfigList {
 public:
  explicit ConfigList(const std::vector<Config>& configs);
  ConfigList(const ConfigList&) = delete;
  ConfigList& operator=(const ConfigList&) = delete;

  const QnnEp_Config_t** get() { return configs_.empty() ? nullptr : pointers_.data(); }

 private:
  std::vector<std::vector<uint64_t>> payloads_;
  std::vector<QnnEp_Config_t> configs_;
  std::vector<const QnnEp_Config_t*> pointers_;
};

// An aligned copy, padded with zeros: a backend may read its whole union, which grows over time.
std::vector<uint64_t> padded_struct(const std::string& bytes);

}  // namespace qnn_ep
