"""Small folders as onnxruntime-genai's model builder writes them, and chats with them."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import helper
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from tokenizers import Tokenizer, models, pre_tokenizers

from support.model import Model, normal

WORDS, WIDTH, HEADS, SHARED, HEAD = 96, 64, 4, 2, 32
MICROSOFT = "com.microsoft"


class Builder(Model):
    """Each trait is that of some architecture."""

    def __init__(self, traits):
        super().__init__()
        self.traits, self.presents = traits, []
        self.ids = self.input(np.zeros((1, 1), "i8"), "input_ids", ["batch", "tokens"])
        if "lengths_as_inputs" in traits:
            last = self.Reshape(self.input(np.int32([[0]]), "past_seq_len"), [1])
            total = self.Reshape(self.input(np.int32([1]), "total_seq_len"), np.int64([]))
        else:
            mask = self.input(np.zeros((1, 1), "i8"), "attention_mask", ["batch", "total"])
            last = self.Cast(self.Sub(self.ReduceSum(mask, [1], keepdims=0), 1), to=6)
            total = self.Cast(self.Gather(self.Shape(mask), 1), to=6)
        self.lengths, self.tables = (last, total), self.rotary_tables(total)

    def matrix(self, rows, columns, gain=1.0):
        return normal(rows, columns, seed=next(self._numbers), scale=gain * rows**-0.5)

    def gain(self, size=WIDTH):
        return 1 + normal(size, seed=next(self._numbers), scale=0.2)

    def rotary_tables(self, total):
        def tables(base):
            pairs = HEAD // (4 if "partial" in self.traits else 2)
            angles = np.outer(np.arange(256), base ** -np.linspace(0, 1, pairs, endpoint=False))
            return np.cos(angles, dtype="f4"), np.sin(angles, dtype="f4")

        def branch(name, base):
            m = Model()
            names = [f"{name}_cos", f"{name}_sin"]
            for y, table in zip(names, tables(base), strict=True):
                m.Constant(value=onnx.numpy_helper.from_array(table), outputs=[y])
            return m.proto().graph

        if "two_tables" not in self.traits:
            return list(map(self.constant, tables(1e4)))
        branches = {"then_branch": branch("long", 50), "else_branch": branch("short", 1e4)}
        return self.If(self.Greater(total, np.int32(32)), outputs=2, **branches)

    def add_and_norm(self, x, skip):
        if "layer_norm" in self.traits:
            op, parameters = "SkipLayerNormalization", (self.gain(), self.gain() - 1)
        else:
            op, parameters = "SkipSimplifiedLayerNormalization", (self.gain(),)
        names = [f"normed{(n := next(self._numbers))}", "", "", f"sum{n}"]
        return self.node(op, x, skip, *parameters, outputs=names, domain=MICROSOFT)[::3]

    def attention(self, x, layer):
        widths = [count * HEAD for count in (HEADS, SHARED, SHARED)]
        operands = [self.MatMul(x, self.matrix(WIDTH, sum(widths))), None, None]
        if "key_bias" in self.traits:  # On channels that hardly turn, as in Qwen2.5.
            bias = np.zeros(sum(widths), "f4")
            bias[widths[0] + HEAD // 2 - 1 :: HEAD][:SHARED] = 150
            operands[0] = self.Add(operands[0], bias)
        if "head_norms" in self.traits:
            operands = self.Split(operands[0], widths, axis=2, outputs=3)
            for place in (0, 1):
                heads = self.Reshape(operands[place], [0, -1, HEAD])
                normed = self.SimplifiedLayerNormalization(heads, self.gain(HEAD))
                operands[place] = self.Reshape(normed, [0, -1, widths[place]])
        past = [
            self.input(np.float32(0), f"past_key_values.{layer}.{x}", ["batch", SHARED, "p", HEAD])
            for x in ("key", "value")
        ]
        self.presents += (presents := [f"present.{layer}.{x}" for x in ("key", "value")])
        more = {"softcap": 2.0, "local_window_size": 5} if "window" in self.traits else {}
        y, *_ = self.GroupQueryAttention(
            *operands, *past, *self.lengths, *self.tables, domain=MICROSOFT, num_heads=HEADS,
            kv_num_heads=SHARED, do_rotary=1, rotary_interleaved=int("interleaved" in self.traits),
            outputs=[f"attended{layer}", *presents], **more,
        )  # fmt: skip
        return self.MatMul(y, self.matrix(widths[0], WIDTH))

    def feed_forward(self, x):
        gate, up = (self.MatMul(x, self.matrix(WIDTH, 128)) for _ in range(2))
        return self.MatMul(
            self.Mul(self.Mul(gate, self.Sigmoid(gate)), up), self.matrix(128, WIDTH)
        )

    def whole(self, layers, words):
        table = normal(words, WIDTH)
        if "massive" in self.traits:  # A few tokens have one huge channel.
            table[::16, 3] = 30_000
        x = self.Gather(table, self.ids)
        normed = self.SimplifiedLayerNormalization(x, self.gain())
        for layer in range(layers):
            normed, x = self.add_and_norm(x, self.attention(normed, layer))
            normed, x = self.add_and_norm(x, self.feed_forward(normed))
        self.MatMul(normed, self.matrix(WIDTH, words, 2), outputs=["logits"])
        model = self.output("logits", *self.presents).proto()
        for y in model.graph.output:
            shape = (
                ["batch", "tokens", words] if y.name == "logits" else ["batch", SHARED, "t", HEAD]
            )
            y.CopyFrom(helper.make_tensor_value_info(y.name, onnx.TensorProto.FLOAT, shape))
        return model


def chat_folder(path, *traits, layers=2, words=WORDS):
    """`text.txt` lies beside it."""
    model = Builder(traits).whole(layers, words)
    if "int4" in traits:
        (quantizer := MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)).process()
        model = quantizer.model.model
    path.mkdir()
    onnx.save(model, path / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    decoder = {"filename": "model.onnx", "head_size": HEAD, "num_hidden_layers": layers}
    decoder |= {"num_attention_heads": HEADS, "num_key_value_heads": SHARED, "hidden_size": WIDTH}
    decoder |= {"inputs": {"input_ids": "input_ids"}, "session_options": {"provider_options": []}}
    tokens = {"bos_token_id": 1, "eos_token_id": words - 1, "pad_token_id": words - 1}
    model = {"type": "llama", "vocab_size": words, "context_length": 256, "decoder": decoder}
    config = {"model": model | tokens, "search": {"past_present_share_buffer": True}}
    (path / "genai_config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(path / "tokenizer.json"))
    numbers = np.random.default_rng(0).integers(WORDS, size=1500)
    path.with_name("text.txt").write_text(" ".join(f"w{n}" for n in numbers))
    return path


def compare_chats(first, second, chats):
    """Prints the SQNR after each step. A list is appended, and a number generates so many tokens.

    Call it in a process of its own, since onnxruntime-genai opens Qualcomm's provider.
    """
    import onnxruntime_genai as genai
    import onnxruntime_qnn

    from qnn_ep.ir.sqnr import sqnr

    provider = onnxruntime_qnn.get_ep_name(), onnxruntime_qnn.get_library_path()
    genai.register_execution_provider_library(*provider)
    loaded, figures = [genai.Model(str(Path(folder))) for folder in (first, second)], []
    for steps in chats:
        generators = []
        for model in loaded:
            (settings := genai.GeneratorParams(model)).set_search_options(max_length=32)
            generators.append(genai.Generator(model, settings))
        expected, actual = generators
        for step in steps:
            for _ in range(0 if isinstance(step, list) else step):
                actual.get_logits()  # It takes none before it has its own.
                actual.set_logits(expected.get_logits())  # So that a near tie cannot part them.
                expected.generate_next_token()
                actual.generate_next_token()
            for generator in generators if isinstance(step, list) else ():
                generator.append_tokens(np.array(step, np.int32))
            if isinstance(step, list) or step is steps[-1]:
                figures.append(float(sqnr(expected.get_logits(), actual.get_logits())))
        assert list(expected.get_sequence(0)) == list(actual.get_sequence(0))
    print(json.dumps(figures))
