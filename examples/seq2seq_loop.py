"""Runs an encoder and its decoders from `qnn-ep compile FOLDER` on Qualcomm's stock provider.

    seq2seq_loop.py FOLDER INPUTS.npz TOKEN...

INPUTS has the encoder's inputs, and the tokens start the decoder. It prints the tokens that follow.
Nothing of qnn_ep is used, so the same loop suits an app in any language.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import onnxruntime_qnn as qnn

MOST_TOKENS = 40
folder, inputs, *prompt = sys.argv[1:]
config = json.loads(Path(folder, "config.json").read_bytes())
ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.get_ep_name()]
# The emulator has to be told the chip.
options = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": os.environ.get("SOC", "60")}


def open_model(name: str) -> ort.InferenceSession:
    settings = ort.SessionOptions()
    settings.add_provider_for_devices(devices[:1], options)
    return ort.InferenceSession(Path(folder, f"{name}_model.onnx"), settings)


def run(session: ort.InferenceSession, known: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    results = session.run(None, {x.name: known[x.name] for x in session.get_inputs()})
    return {y.name: result for y, result in zip(session.get_outputs(), results, strict=True)}


known = dict(np.load(inputs))
known["encoder_hidden_states"] = run(open_model("encoder"), known)["last_hidden_state"]
known["encoder_attention_mask"] = known.get("attention_mask")
known["input_ids"] = np.array([prompt], np.int64)
decoder, later_steps, tokens = open_model("decoder"), open_model("decoder_with_past"), []
while len(tokens) < MOST_TOKENS and config["eos_token_id"] not in tokens:
    results = run(decoder, known)
    tokens.append(int(results["logits"][0, -1].argmax()))
    known |= {name.replace("present", "past_key_values"): y for name, y in results.items()}
    known["input_ids"], decoder = np.array([tokens[-1:]], np.int64), later_steps
print(*tokens)
