"""The features that onnxruntime-genai makes of a recording, and the file that tells it how."""

from __future__ import annotations

from typing import Any

from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import Config, number

AUDIO_CONFIG = "audio_processor_config.json"
FRAMES = 3000  # genai takes no other number
STATES = FRAMES // 2  # and allocates this many for the encoder's output

_PREPROCESSOR = "preprocessor_config.json"
_EXTRACTOR = "WhisperFeatureExtractor"
_RATE, _SECONDS, _WINDOW, _HOP = 16000, 30, 400, 160


def audio_config(config: Config, mel_bins: int) -> dict[str, Any]:
    """Raises UsageError if the export's own features are made in another way."""
    _require_whisper_features(config.read(_PREPROCESSOR) or {}, mel_bins)
    frames = {"n_fft": _WINDOW, "hop_length": _HOP}
    operations = (
        {"name": "audio_decoder", "type": "AudioDecoder"},
        {"name": "STFT", "type": "STFTNorm", "attrs": {**frames, "frame_length": _WINDOW}},
        {
            "name": "log_mel_spectrogram",
            "type": "LogMelSpectrum",
            "attrs": {**frames, "chunk_size": _SECONDS, "n_mel": mel_bins},
        },
    )
    return {"feature_extraction": {"sequence": [{"operation": each} for each in operations]}}


def _require_whisper_features(stated: dict[str, Any], mel_bins: int) -> None:
    fixed = {
        "feature_extractor_type": _EXTRACTOR,
        "sampling_rate": _RATE,
        "chunk_length": _SECONDS,
        "n_fft": _WINDOW,
        "hop_length": _HOP,
        "feature_size": mel_bins,
    }
    for key, wanted in fixed.items():
        value = stated.get(key)
        if value is not None and wanted not in (value, number(value)):
            raise UsageError(
                f"{_PREPROCESSOR} has {value!r} as {key}, and onnxruntime-genai would make this encoder's features "
                f"with {wanted}. Leave --layout out."
            )
