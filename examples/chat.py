"""Hold a chat of two turns with onnxruntime-genai.

The argument is a folder from its model builder or from `qnn-ep quantize`, which runs on this
provider, or one from `qnn-ep compile`, which runs on Qualcomm's.
"""

import json
import sys
from pathlib import Path

import onnxruntime_genai as genai
import onnxruntime_qnn

import qnn_ep

QUESTIONS = "What is the capital of France?", "And that of Spain?"
CHAT_TOKENS, ANSWER_TOKENS = 128, 12

is_compiled = Path(sys.argv[1], "token.onnx").exists()
provider = onnxruntime_qnn if is_compiled else qnn_ep
genai.register_execution_provider_library(provider.get_ep_name(), provider.get_library_path())
config = genai.Config(sys.argv[1])
if not is_compiled:  # A compiled folder names its provider.
    config.clear_providers()
    config.append_provider(provider.get_ep_name())
model = genai.Model(config)

tokenizer, settings = genai.Tokenizer(model), genai.GeneratorParams(model)
settings.set_search_options(max_length=CHAT_TOKENS)  # The cache is a buffer of this length.
generator, text = genai.Generator(model, settings), tokenizer.create_stream()
for question in QUESTIONS:
    messages = json.dumps([{"role": "user", "content": question}])
    generator.append_tokens(tokenizer.encode(tokenizer.apply_chat_template(messages)))
    for _ in range(ANSWER_TOKENS):
        generator.generate_next_token()
        if generator.is_done():
            break
        print(text.decode(generator.get_next_tokens()[0]), end="", flush=True)
    print()
