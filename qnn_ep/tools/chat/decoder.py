"""A decoder as a row of stretches: the embedding, the layers, the head, and what follows it.

They are found in the graph, and not by names: each ends where one tensor carries all the data.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import onnx_ir

from qnn_ep.errors import InputError
from qnn_ep.ir.source.cpu import ORT_ERRORS
from qnn_ep.ir.source.kinds import LAYERS, READS_ONLY_SHAPES
from qnn_ep.ir.source.slicing import computed_from
from qnn_ep.ir.tensor import Array
from qnn_ep.tools.chat.config import Config
from qnn_ep.tools.chat.plain_form import ATTENTION, LAST_POSITION, PAST, ROTARY, make_plain
from qnn_ep.tools.measure.piece import Piece
from qnn_ep.tools.model.editing import forget_shapes, tidied
from qnn_ep.tools.model.graph import OnnxGraph, OnnxNode
from qnn_ep.tools.model.inputs import Feed, read_outline


class Stretch(NamedTuple):
    input: str
    output: str
    nodes: Sequence[OnnxNode]  # Those that depend on the tokens.

    def having(self, *ops: str) -> list[OnnxNode]:
        return [node for node in self.nodes if node.op in ops]


class Decoder:
    """`graph` is in the plain form."""

    def __init__(self, config: Config, graph: OnnxGraph) -> None:
        self.config, self.graph = config, graph
        self.ids, self.logits = config.name_of("input_ids"), config.name_of("logits")
        self.embedding, *self.layers, self.head, self.tail = self._stretches()
        self.attention = [node for layer in self.layers for node in layer.having(ATTENTION)]
        self.rotary = [node for layer in self.layers for node in layer.having(ROTARY)]

    @classmethod
    def load(cls, config: Config) -> Decoder:
        read_outline(config.model_path)  # It names what is wrong with a file that is no model.
        source = OnnxGraph.load(config.model_path)
        for name in (config.name_of("input_ids"), config.name_of("logits")):
            if name not in source.values:
                raise InputError(f"'{config.model_path}' has no '{name}'")
        if not any(node.op == ATTENTION for node in source.nodes):
            raise _unsuitable(config, "it has none")
        model = source.model.clone()
        ids = next(x for x in model.graph.inputs if x.name == config.name_of("input_ids"))
        widths: dict[str, int] = {}

        def width(table: onnx_ir.Value) -> int:
            if (name := str(table.name)) not in widths:
                widths[name] = _table(config, source, name, 1).shape[1]
            return widths[name]

        forget_shapes(model)
        make_plain(model.graph, ids, config.head_size, width)
        return cls(config, tidied(model, source.folder))

    def feed(self, tokens: Sequence[int] | Array) -> Feed:
        """The model's inputs for a first prompt."""
        return _feed(self.config, self.graph, np.asarray(tokens))

    def table(self, name: str, length: int) -> Array:
        """The rotary table that the model takes for a sequence of this length."""
        return _table(self.config, self.graph, name, length)

    def chosen_tables(self, length: int) -> Feed:
        """The rotary tables that depend on a sequence's length, as Phi's do."""
        names = {x for node in self.rotary for x in node.reads[2:]} - self.graph.initializers.keys()
        return {name: self.table(name, length) for name in names}

    def through(
        self, stretch: Stretch, prompts: Array, inputs: Sequence[Array], tables: Feed | None = None
    ) -> list[Array]:
        """The stretch's output for each prompt, from its input."""
        piece, pairs = Piece(self.graph, [stretch.output]), zip(prompts, inputs, strict=True)
        feeds = (self.feed(p) | (tables or {}) | {stretch.input: x} for p, x in pairs)
        return [piece.run(feed)[stretch.output] for feed in feeds]

    def embedded(self, prompts: Array) -> list[Array]:
        """In one run, since a table that is shared with the head is transposed in each."""
        (rows,) = self.through(self.embedding, prompts.reshape(1, -1), [self._ids(prompts)])
        return np.split(rows, len(prompts), 1)

    def before_head(self, prompts: Array, tables: Feed | None = None) -> list[Array]:
        hidden = self.embedded(prompts)
        for layer in self.layers:
            hidden = self.through(layer, prompts, hidden, tables)
        return hidden

    def _ids(self, prompts: Array) -> Array:
        return self.feed(prompts.ravel())[self.ids]

    def _stretches(self) -> list[Stretch]:
        nodes = computed_from(
            [self.ids], (node for node in self.graph.nodes if node.op not in READS_ONLY_SHAPES)
        )
        ends = dict(self._narrows(nodes))
        products = [n for n, node in enumerate(nodes) if node.op in LAYERS]
        attention = [n for n in products if nodes[n].op == ATTENTION]
        firsts = [products[0], *attention[1:], products[-1]]
        cuts = [max(end for end in ends if end <= first) for first in firsts]
        if cuts[-1] <= attention[-1] or (len(products) > 1 and cuts[-1] <= products[-2]):
            raise InputError(f"'{self.config.model_path}' does not end in one product, the head")
        cuts = [0, *dict.fromkeys(cuts), min(end for end in ends if end > products[-1]), len(nodes)]
        return [Stretch(ends[a], ends[b], nodes[a:b]) for a, b in pairwise(cuts)]

    def _narrows(self, nodes: Sequence[OnnxNode]) -> Iterator[tuple[int, str]]:
        """Each count of nodes after which one tensor is left to be read, and that tensor.

        Of a quantized one, only its integers count.
        """
        unread = Counter(name for node in nodes for name in node.reads)
        alive = {self.ids}
        yield 0, self.ids
        for count, node in enumerate(nodes[:-1], 1):
            unread.subtract(node.reads)
            alive = {name for name in (*alive, *node.outputs) if unread[name]}
            if len(alive) == 1 and node.op != "DequantizeLinear":
                (name,) = alive
                if nodes[count].op != "QuantizeLinear":
                    yield count, name
        yield len(nodes), self.logits


def _feed(config: Config, graph: OnnxGraph, tokens: Array) -> Feed:
    attention = [node.definition for node in graph.nodes if node.op == ATTENTION]
    caches = {x: node for node in attention for x in node.inputs[PAST]}
    last = str(attention[0].inputs[LAST_POSITION].name)  # type: ignore[union-attr]
    makers = graph.upstream(last, ()) if last in graph.producers else []
    count = len(tokens)
    known = {
        config.name_of("input_ids"): tokens[None],
        config.name_of("attention_mask"): np.ones((1, count)),
        config.name_of("position_ids"): np.arange(count)[None],
    }
    feed = {}
    for x in (x for x in graph.model.graph.inputs if x.const_value is None):
        name, dtype, shape = str(x.name), (x.dtype or onnx_ir.DataType.FLOAT).numpy(), x.shape or ()
        if x in caches:
            heads = caches[x].attributes["kv_num_heads"].as_int()
            value = np.zeros((1, heads, 0, config.head_size))
            x.shape = None  # It may have been declared as a buffer of one length.
        elif name in known:
            value = known[name]
        elif dtype == np.int32:  # One of GroupQueryAttention's two lengths.
            is_last = name == last or any(name in node.reads for node in makers)
            value = np.full([1] * len(shape), count - is_last)
        else:
            raise _unsuitable(config, f"it reads '{name}'")
        feed[name] = value.astype(dtype)
    return feed


def _table(config: Config, graph: OnnxGraph, name: str, length: int) -> Array:
    if (constant := graph.constant(name)) is not None:
        return constant
    try:
        return Piece(graph, [name]).run(_feed(config, graph, np.zeros(length)))[name]
    except ORT_ERRORS as error:
        raise InputError(f"cannot work out the rotary table '{name}': {error}") from None


def _unsuitable(config: Config, but: str) -> InputError:
    return InputError(
        f"'{config.model_path}' must take its positions and its mask through GroupQueryAttention "
        f"alone, as the builder writes it with `-e cpu`, but {but}"
    )
