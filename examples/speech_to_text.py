"""Transcribe a recording with Whisper, as Optimum exports it. The argument is a sound file."""

import sys

import soundfile
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from scipy.signal import resample_poly
from transformers import AutoProcessor

import qnn_ep

MODEL, RATE = "openai/whisper-tiny", 16_000

qnn_ep.register()
processor = AutoProcessor.from_pretrained(MODEL)
model = ORTModelForSpeechSeq2Seq.from_pretrained(MODEL, export=True, provider=qnn_ep.get_ep_name())

sound, rate = soundfile.read(sys.argv[1], always_2d=True)
features = processor(
    resample_poly(sound.mean(1), RATE, rate), sampling_rate=RATE, return_tensors="pt"
)
tokens = model.generate(**features, language="en", max_new_tokens=40)
print(processor.batch_decode(tokens, skip_special_tokens=True)[0])
