"""Sounds, pictures and files, made here so that none has to be fetched."""

from __future__ import annotations

import gzip
import io
import json
import subprocess
import wave
from typing import Any

import numpy as np

SPEECH_RATE, MUSIC_RATE = 16_000, 22_050


def as_samples(sound: np.ndarray, peak: float, hiss: float) -> np.ndarray:
    """In 16 bits. `peak` is a share of full scale, and `hiss` a share of the peak."""
    noise = np.random.default_rng(sound.size).normal(0, hiss, sound.size)
    return np.rint(32_000 * peak * (sound / np.abs(sound).max() + noise)).astype(np.int16)


def spoken(words: str, peak: float, hiss: float = 0.003, margin: float = 0.2) -> np.ndarray:
    """With `margin` seconds of quiet on either side."""
    made = subprocess.run(
        ["espeak-ng", "--stdout", "-v", "en-us", words], capture_output=True, check=True
    )
    with wave.open(io.BytesIO(made.stdout)) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        length = sound.size * SPEECH_RATE // file.getframerate()
    sound = np.fft.irfft(np.fft.rfft(sound), length)
    return as_samples(np.pad(sound, int(margin * SPEECH_RATE)), peak, hiss)


def plucked(notes: list[int], length: int, peak: float) -> np.ndarray:
    """MIDI notes, one after another, each ringing on under the next."""
    sound, seconds = np.zeros(length), np.arange(length) / MUSIC_RATE
    for start, note in zip(np.linspace(0.1, 1.4, len(notes)), notes, strict=True):
        age = (seconds - start).clip(0)
        turns = 2 * np.pi * 440 * 2 ** (note / 12 - 5.75) * age
        sound += np.exp(-5 * age) * (np.sin(turns) + np.sin(2 * turns) / 3 + np.sin(3 * turns) / 7)
    return as_samples(sound, peak, 0.001)


def printed(text: str, width: int, height: int, ink: int = 0, paper: int = 255) -> Any:
    """A grey image of Pillow's, which only the applications that need it install."""
    from PIL import Image, ImageDraw, ImageFont

    page = Image.new("L", (width, height), paper)
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(24)
    pen.text((width / 2, height / 2), text, ink, font, "mm")
    return page.convert("RGB")


def files() -> list[bytes]:
    """Long and short ones, since a short one is mostly padding."""
    table = json.dumps([{"id": i, "square": i * i} for i in range(200)], indent=1).encode()
    script = b"#!/bin/bash\ncd /srv/site && git pull\nsystemctl restart web\n"
    return [table, script, gzip.compress(table, mtime=0), b"name,age\nAda,36\nAlan,41\nMary,83\n"]
