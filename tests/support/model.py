"""Small ONNX models, with their inputs."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper


def normal(*shape, seed=0, scale=1.0):
    """Seeded float32 values that half precision holds exactly."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) * scale
    return np.asarray(values, np.float16).astype(np.float32)


class Model:
    """`m.Relu(m.input(x))` adds a node and returns its output's name.

    An operand is a name, None for an absent one, or anything else for a constant. Every value
    that nothing reads is an output, unless `output` has been called.
    """

    def __init__(self, opset=21):
        self.opset, self.feed = opset, {}
        self._nodes, self._inputs, self._constants, self._outputs = [], [], [], []
        self._numbers = itertools.count()

    def input(self, array, name=None, shape=None):
        """`shape` may have symbols."""
        array, name = np.asarray(array), name or f"x{len(self._inputs)}"
        self.feed[name] = array
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        self._inputs.append(helper.make_tensor_value_info(name, kind, shape or array.shape))
        return name

    def constant(self, value):
        """Python floats become float32, and Python integers int64."""
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        self._constants.append(numpy_helper.from_array(array, f"c{next(self._numbers)}"))
        return self._constants[-1].name

    def node(self, op, *operands, outputs=1, name=None, domain="", **attributes):
        """`outputs` is their number, or their names."""
        inputs = [x or "" if isinstance(x, str | None) else self.constant(x) for x in operands]
        name = f"{op}_{next(self._numbers)}" if name is None else name
        if isinstance(outputs, int):
            outputs = [f"{name}_out{index}" for index in range(outputs)]
        self._nodes.append(helper.make_node(op, inputs, outputs, name, domain=domain, **attributes))
        return outputs[0] if len(outputs) == 1 else outputs

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *operands, **attributes: self.node(op, *operands, **attributes)

    def qdq(self, x, scale, zero_point):
        """`zero_point` is a numpy scalar, whose type is the quantized one."""
        return self.DequantizeLinear(self.QuantizeLinear(x, scale, zero_point), scale, zero_point)

    def output(self, *names):
        self._outputs += names
        return self

    def proto(self):
        read = {name for node in self._nodes for name in node.input}
        unread = [name for node in self._nodes for name in node.output if name and name not in read]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self._outputs or unread]
        graph = helper.make_graph(self._nodes, "test", self._inputs, outputs, self._constants)
        domains = {node.domain: 1 for node in self._nodes} | {"": self.opset}
        opsets = [helper.make_opsetid(*pair) for pair in domains.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def bytes(self):
        return self.proto().SerializeToString()

    def save(self, path):
        onnx.save(self.proto(), path)
        return path


def single(op, *operands, inputs=1, opset=21, **attributes):
    """A model of one node, whose first `inputs` operands are fed and whose others are constant."""
    m = Model(opset)
    names = [m.input(x) if i < inputs and x is not None else x for i, x in enumerate(operands)]
    m.node(op, *names, **attributes)
    return m
