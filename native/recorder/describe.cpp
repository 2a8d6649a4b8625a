#include "recorder/describe.h"

#include <algorithm>
#include <cstring>

namespace qnn_ep::recorder {
namespace {

constexpr uint32_t kStringFamily = 6;

template <class Element>
void add_array(Dump& dump, Object& out, const char* key, const Element* elements, uint64_t count) {
  if (elements) out.add(key, dump.store(elements, count * sizeof(Element)));
}

uint64_t count_blocks(const Qnn_TensorV1_t& tensor, const uint32_t* block_size) {
  if (!tensor.dimensions || !block_size) return 0;
  uint64_t count = 1;
  for (uint32_t axis = 0; axis < tensor.rank; ++axis) {
    if (block_size[axis] == 0) return 0;
    count *= (uint64_t{tensor.dimensions[axis]} + block_size[axis] - 1) / block_size[axis];
  }
  return count;
}

void add_expansion(Dump& dump, Object& out, const Qnn_TensorV1_t& tensor,
                   const Qnn_BlockwiseExpansion_t& expansion) {
  const auto axis = static_cast<uint32_t>(expansion.axis);
  const uint64_t channels = tensor.dimensions && axis < tensor.rank ? tensor.dimensions[axis] : 0;
  const uint64_t scale_bytes = expansion.blockScaleStorageType == 1 ? 2 : 1;
  out.add("axis", expansion.axis).add("bitwidth", expansion.blockScaleBitwidth);
  out.add("blocks", expansion.numBlocksPerAxis).add("storage", expansion.blockScaleStorageType);
  add_array(dump, out, "scales", expansion.scaleOffsets, channels);
  add_array(dump, out, "extra", expansion.blocksScale8,
            channels * expansion.numBlocksPerAxis * scale_bytes);
}

Object describe_quantization(Dump& dump, const Qnn_TensorV1_t& tensor) {
  const Qnn_QuantizeParams_t& q = tensor.quantizeParams;
  Object out;
  out.add("encoding", q.quantizationEncoding);
  switch (q.quantizationEncoding) {
    case QNN_QUANTIZATION_ENCODING_SCALE_OFFSET:
      return out.add("scale", q.scaleOffsetEncoding.scale)
          .add("offset", q.scaleOffsetEncoding.offset);
    case QNN_QUANTIZATION_ENCODING_BW_SCALE_OFFSET:
      out.add("scale", q.bwScaleOffsetEncoding.scale).add("offset", q.bwScaleOffsetEncoding.offset);
      return out.add("bitwidth", q.bwScaleOffsetEncoding.bitwidth);
    case QNN_QUANTIZATION_ENCODING_AXIS_SCALE_OFFSET: {
      const Qnn_AxisScaleOffset_t& e = q.axisScaleOffsetEncoding;
      add_array(dump, out, "scales", e.scaleOffset, e.numScaleOffsets);
      return out.add("axis", e.axis);
    }
    case QNN_QUANTIZATION_ENCODING_BW_AXIS_SCALE_OFFSET: {
      const Qnn_BwAxisScaleOffset_t& e = q.bwAxisScaleOffsetEncoding;
      add_array(dump, out, "scales", e.scales, e.numElements);
      add_array(dump, out, "extra", e.offsets, e.numElements);
      return out.add("axis", e.axis).add("bitwidth", e.bitwidth);
    }
    case QNN_QUANTIZATION_ENCODING_BLOCK: {
      const Qnn_BlockEncoding_t& e = q.blockEncoding;
      add_array(dump, out, "scales", e.scaleOffset, count_blocks(tensor, e.blockSize));
      add_array(dump, out, "extra", e.blockSize, tensor.rank);
      return out;
    }
    case QNN_QUANTIZATION_ENCODING_BW_FLOAT_BLOCK: {
      const Qnn_BwFloatBlockEncoding_t& e = q.bwFloatBlockEncoding;
      add_array(dump, out, "scales", e.floatScaleOffset, count_blocks(tensor, e.blockSize));
      add_array(dump, out, "extra", e.blockSize, tensor.rank);
      return out.add("bitwidth", e.bitwidth);
    }
    case QNN_QUANTIZATION_ENCODING_BLOCKWISE_EXPANSION:
      if (q.blockwiseExpansion) add_expansion(dump, out, tensor, *q.blockwiseExpansion);
      return out;
    case QNN_EP_UNDEFINED:
      return out;
    default:
      dump.gap("quantization encoding " + std::to_string(q.quantizationEncoding));
      return Object().add("encoding", uint32_t{QNN_EP_UNDEFINED});
  }
}

void add_scalar(Object& out, const Qnn_Scalar_t& scalar) {
  out.add("data_type", scalar.dataType);
  if (scalar.dataType >> 8 == kStringFamily) {
    out.add("text", scalar.stringValue);
    return;
  }
  // Only the type's own bytes: the rest of the union is whatever the client left there.
  const uint32_t width = (scalar.dataType >> 4 & 15) * 10 + (scalar.dataType & 15);
  uint64_t bits = 0;
  std::memcpy(&bits, &scalar.uint64Value, std::min<size_t>((width + 7) / 8, sizeof bits));
  out.add("bits", bits);
}

}  // namespace

const Qnn_ClientBuffer_t* client_buffer(const Qnn_Tensor_t& tensor) {
  const Qnn_TensorV1_t& body = tensor.v1;
  return body.memType == QNN_TENSORMEMTYPE_RAW && body.clientBuf.data ? &body.clientBuf : nullptr;
}

Object describe_tensor(Dump& dump, const Qnn_Tensor_t& tensor) {
  const Qnn_TensorV1_t& body = tensor.v1;
  Object out;
  out.add("name", body.name).add("version", tensor.version).add("type", body.type);
  out.add_nonzero("format", body.dataFormat).add("data_type", body.dataType);
  out.add("dims", array_of(body.dimensions, body.rank));
  if (body.quantizeParams.encodingDefinition == QNN_DEFINITION_DEFINED) {
    out.add("quantization", describe_quantization(dump, body));
  }
  if (tensor.version == 2) {
    if (tensor.v2.isDynamicDimensions)
      out.add("dynamic", array_of(tensor.v2.isDynamicDimensions, body.rank));
    if (body.dataFormat == 1) dump.gap("the parameters of a sparse tensor");
  }
  if (tensor.version > 2)
    dump.gap("the later fields of tensor version " + std::to_string(tensor.version));
  if (body.memType != QNN_TENSORMEMTYPE_RAW && body.memType != QNN_EP_UNDEFINED) {
    dump.gap("tensor data of memory type " + std::to_string(body.memType));
  }
  return out;
}

Object describe_op(Dump& dump, const Qnn_OpConfig_t& op, const DescribeOperand& operand) {
  if (op.version != 1) dump.gap("the later fields of op version " + std::to_string(op.version));
  const Qnn_OpConfigV1_t& body = op.v1;
  Array params, inputs, outputs;
  for (uint32_t i = 0; body.params && i < body.numOfParams; ++i) {
    const Qnn_Param_t& param = body.params[i];
    Object out;
    out.add("name", param.name);
    if (param.paramType == QNN_PARAMTYPE_TENSOR) {
      out.add("tensor", operand(param.tensorParam));
    } else {
      add_scalar(out, param.scalarParam);
    }
    params.add(out);
  }
  for (uint32_t i = 0; body.inputTensors && i < body.numOfInputs; ++i)
    inputs.add(operand(body.inputTensors[i]));
  for (uint32_t i = 0; body.outputTensors && i < body.numOfOutputs; ++i)
    outputs.add(operand(body.outputTensors[i]));
  Object out;
  out.add("name", body.name).add("package", body.packageName).add("type", body.typeName);
  return out.add("params", params).add("inputs", inputs).add("outputs", outputs);
}

}  // namespace qnn_ep::recorder
