"""Answer a question with onnxruntime-genai. The argument is a folder from its model builder."""

import json
import sys

import onnxruntime_genai as genai

import qnn_ep

MAX_TOKENS = 64

genai.register_execution_provider_library(qnn_ep.get_ep_name(), qnn_ep.get_library_path())
config = genai.Config(sys.argv[1])
config.clear_providers()
config.append_provider(qnn_ep.get_ep_name())
model = genai.Model(config)

tokenizer = genai.Tokenizer(model)
messages = json.dumps([{"role": "user", "content": "What is the capital of France?"}])
settings = genai.GeneratorParams(model)
settings.set_search_options(max_length=MAX_TOKENS)  # The cache is a buffer of this length.
generator = genai.Generator(model, settings)
generator.append_tokens(tokenizer.encode(tokenizer.apply_chat_template(messages)))

text = tokenizer.create_stream()
while not generator.is_done():
    generator.generate_next_token()
    print(text.decode(generator.get_next_tokens()[0]), end="", flush=True)
print()
