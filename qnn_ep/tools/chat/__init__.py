"""Chat models, as folders of onnxruntime-genai's. docs/chat.md describes both commands.

both:      config > plain_form > decoder
quantize:  text > calibration, with gptq and cache_encoding > qdq > quality
compile:   host_inputs and fixed_attention > stages
"""
