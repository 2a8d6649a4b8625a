/* From the program's tables to QNN's structures. */
#ifndef QNN_EP_REPLAY_MARSHAL_H
#define QNN_EP_REPLAY_MARSHAL_H

#include "replay/compare.h"

static const Program* program;
static Data* blobs;
static void** handles;       /* By the number of the call that created each. */
static uint32_t* tensor_ids; /* The same. */

static Qnn_QuantizeParams_t make_quantization(const Quantization* q) {
  Qnn_QuantizeParams_t out;
  memset(&out, 0, sizeof out);
  out.encodingDefinition = q ? (uint32_t)QNN_DEFINITION_DEFINED : (uint32_t)QNN_EP_UNDEFINED;
  out.quantizationEncoding = q ? q->encoding : (uint32_t)QNN_EP_UNDEFINED;
  if (!q) return out;
  const Data scales = blobs[q->scales], extra = blobs[q->extra];
  Qnn_ScaleOffset_t* pairs = (Qnn_ScaleOffset_t*)scales.bytes;
  if (q->encoding == QNN_QUANTIZATION_ENCODING_SCALE_OFFSET) {
    const Qnn_ScaleOffset_t encoding = {q->scale, q->offset};
    out.scaleOffsetEncoding = encoding;
  } else if (q->encoding == QNN_QUANTIZATION_ENCODING_AXIS_SCALE_OFFSET) {
    const Qnn_AxisScaleOffset_t encoding = {q->axis, (uint32_t)(scales.size / sizeof *pairs),
                                            pairs};
    out.axisScaleOffsetEncoding = encoding;
  } else if (q->encoding == QNN_QUANTIZATION_ENCODING_BW_SCALE_OFFSET) {
    const Qnn_BwScaleOffset_t encoding = {q->bitwidth, q->scale, q->offset};
    out.bwScaleOffsetEncoding = encoding;
  } else if (q->encoding == QNN_QUANTIZATION_ENCODING_BW_AXIS_SCALE_OFFSET) {
    const Qnn_BwAxisScaleOffset_t encoding = {q->bitwidth, q->axis,
                                              (uint32_t)(scales.size / sizeof(float)),
                                              (float*)scales.bytes, (int32_t*)extra.bytes};
    out.bwAxisScaleOffsetEncoding = encoding;
  } else if (q->encoding == QNN_QUANTIZATION_ENCODING_BLOCK) {
    const Qnn_BlockEncoding_t encoding = {(uint32_t*)extra.bytes, pairs};
    out.blockEncoding = encoding;
  } else if (q->encoding == QNN_QUANTIZATION_ENCODING_BW_FLOAT_BLOCK) {
    const Qnn_BwFloatBlockEncoding_t encoding = {q->bitwidth, (uint32_t*)extra.bytes,
                                                 (Qnn_FloatScaleOffset_t*)scales.bytes};
    out.bwFloatBlockEncoding = encoding;
  } else if (q->encoding == QNN_QUANTIZATION_ENCODING_BLOCKWISE_EXPANSION) {
    const Qnn_BlockwiseExpansion_t encoding = {q->axis,     pairs,      q->blocks,
                                               q->bitwidth, q->storage, {(uint8_t*)extra.bytes}};
    out.blockwiseExpansion = NEW(lasting_memory, Qnn_BlockwiseExpansion_t, 1);
    *out.blockwiseExpansion = encoding;
  }
  return out;
}

static Qnn_Tensor_t make_tensor(uint32_t index) {
  const Tensor* tensor = &program->tensors.items[index];
  Qnn_Tensor_t out;
  memset(&out, 0, sizeof out);
  out.version = tensor->version;
  Qnn_TensorV2_t* body = &out.v2;
  body->id = tensor->of ? tensor_ids[tensor->of] : tensor->id;
  body->name = tensor->name;
  body->type = tensor->type;
  body->dataFormat = tensor->format;
  body->dataType = tensor->data_type;
  body->quantizeParams = make_quantization(tensor->quantization);
  body->rank = (uint32_t)tensor->dims.count;
  body->dimensions = (uint32_t*)tensor->dims.items;
  body->memType = QNN_TENSORMEMTYPE_RAW;
  body->clientBuf.data = blobs[tensor->data].bytes;
  body->clientBuf.dataSize = (uint32_t)blobs[tensor->data].size;
  body->isDynamicDimensions = (uint8_t*)tensor->dynamic.items;
  body->sparseParams.type = QNN_EP_UNDEFINED;
  if (tensor->dynamic.count) { /* The backend writes the dimensions that it found. */
    body->dimensions = NEW(lasting_memory, uint32_t, body->rank);
    for (uint32_t axis = 0; axis < body->rank; ++axis)
      body->dimensions[axis] = tensor->dims.items[axis];
  }
  return out;
}

static Qnn_Tensor_t* make_tensors(const uint32_t* indices, size_t count) {
  Qnn_Tensor_t* out = count ? NEW(lasting_memory, Qnn_Tensor_t, count) : NULL;
  for (size_t i = 0; i < count; ++i) out[i] = make_tensor(indices[i]);
  return out;
}

static Qnn_OpConfig_t make_op(const Op* op) {
  Qnn_Param_t* params =
      op->params.count ? NEW(lasting_memory, Qnn_Param_t, op->params.count) : NULL;
  for (size_t i = 0; i < op->params.count; ++i) {
    const Param* param = &op->params.items[i];
    params[i].name = param->name;
    if (param->tensor) {
      params[i].paramType = QNN_PARAMTYPE_TENSOR;
      params[i].tensorParam = make_tensor(param->tensor);
    } else {
      params[i].scalarParam.dataType = param->data_type;
      params[i].scalarParam.uint64Value = param->bits;
      if (param->data_type >> 8 == FAMILY_STRING)
        params[i].scalarParam.stringValue = param->text ? param->text : "";
    }
  }
  const Qnn_OpConfigV1_t body = {op->name,
                                 op->package,
                                 op->type,
                                 (uint32_t)op->params.count,
                                 params,
                                 (uint32_t)op->inputs.count,
                                 make_tensors(op->inputs.items, op->inputs.count),
                                 (uint32_t)op->outputs.count,
                                 make_tensors(op->outputs.items, op->outputs.count)};
  const Qnn_OpConfig_t out = {1, {body}};
  return out;
}

static const QnnEp_Config_t** make_configs(const Call* call) {
  enum { SPARE_WORDS = 32 }; /* The backend may copy the whole of a union that we know in part. */
  if (!call->configs.count) return NULL;
  const QnnEp_Config_t** list = NEW(lasting_memory, const QnnEp_Config_t*, call->configs.count + 1);
  for (size_t i = 0; i < call->configs.count; ++i) {
    const Config* config = &call->configs.items[i];
    QnnEp_Config_t* out = NEW(lasting_memory, QnnEp_Config_t, 1);
    out->option = config->option;
    out->payload = config->value;
    if (config->option == QNN_EP_CONFIG_OPTION_CUSTOM) {
      uint32_t* words = NEW(lasting_memory, uint32_t, config->custom.count + SPARE_WORDS);
      for (size_t word = 0; word < config->custom.count; ++word)
        words[word] = config->custom.items[word];
      out->customConfig = words;
    }
    list[i] = out;
  }
  return list;
}

#endif
