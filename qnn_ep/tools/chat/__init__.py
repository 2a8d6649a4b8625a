"""Chat models, as folders of onnxruntime-genai's. docs/chat.md describes both commands.

both:      config > plain_form > decoder
quantize:  text > rotation > calibration, with gptq and cache_encoding > qdq > quality
compile:   fixed_cache, with host_inputs > rehearsal > head > compile
"""
