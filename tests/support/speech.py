"""Made-up speech: a sentence from a synthesizer, and a buzz of gliding vowels in which Whisper hears words."""

import shutil
import tempfile
import wave
from pathlib import Path

import numpy as np

from support import require, run

RATE = 16000
SYLLABLE_SECONDS = 0.3
FORMANTS = {"a": (750, 1200, 2600), "e": (520, 1850, 2500), "i": (280, 2250, 3000), "o": (480, 850, 2500)}
BANDWIDTH = 70
FULL_SCALE, LOUDNESS = 32768, 16384  # of 16-bit samples


def speech(vowels="aiaiaoeo"):
    times = np.arange(int(len(vowels) * SYLLABLE_SECONDS * RATE)) / RATE
    centres = (np.arange(len(vowels)) + 0.5) * SYLLABLE_SECONDS
    formants = [np.interp(times, centres, track) for track in zip(*map(FORMANTS.get, vowels), strict=True)]
    pitch = np.linspace(140, 100, len(times))
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    sound = np.zeros_like(times)
    for harmonic in range(1, 30):
        gain = sum(1 / (1 + ((harmonic * pitch - formant) / BANDWIDTH) ** 2) for formant in formants)
        sound += gain / harmonic * np.sin(harmonic * phase)
    sound *= np.abs(np.sin(np.pi * times / SYLLABLE_SECONDS))
    return np.round(LOUDNESS * sound / np.abs(sound).max()) / FULL_SCALE


def spoken(sentence):
    """The samples of a sentence. This voice of flite has Whisper's rate."""
    require(shutil.which("flite"), "flite, a speech synthesizer")
    with tempfile.TemporaryDirectory() as folder:
        run("flite", "-voice", "rms", "-t", sentence, "-o", path := Path(folder, "speech.wav"))
        with wave.open(str(path)) as file:
            assert file.getframerate() == RATE
            return np.frombuffer(file.readframes(file.getnframes()), "<i2") / FULL_SCALE


def save_wave(samples, path):
    with wave.open(str(path), "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(RATE)
        file.writeframes((samples * FULL_SCALE).astype("<i2").tobytes())
