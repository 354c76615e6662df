"""The tiny Whisper in onnxruntime-genai, beside its export in onnxruntime alone."""

import numpy as np
import onnxruntime as ort

from support import folder_fixture, require_modules

EXPORT = folder_fixture("optimum-whisper")
ENCODER, FIRST, LATER, MERGED = (
    f"{stem}.onnx" for stem in ("encoder_model", "decoder_model", "decoder_with_past_model", "decoder_model_merged")
)
PROMPTS = [[1, 5, 9, 7], [1, 30, 4, 77]]
LATER_TOKENS = 3


def features(rows, bins=80):
    """Each row has a level of its own, so that the random encoder tells them apart."""
    random = np.random.default_rng(1)
    return (random.normal(size=(rows, bins, 3000)) + 30 * random.normal(size=(rows, bins, 1))).astype(np.float32)


def exported_logits(export, audio, ids):
    (states,) = ort.InferenceSession(export / ENCODER).run(None, {"input_features": audio})
    feeds = {"input_ids": np.array(ids, np.int64), "encoder_hidden_states": states}
    return ort.InferenceSession(EXPORT / FIRST).run(["logits"], feeds)[0]


def started(folder, audio, prompts, **search):
    require_modules("onnxruntime_genai")
    import onnxruntime_genai as og

    model = og.Model(str(folder))
    params = og.GeneratorParams(model)
    params.set_search_options(batch_size=len(prompts), **search)
    generator, inputs = og.Generator(model, params), og.NamedTensors()
    inputs["audio_features"] = audio
    inputs["input_ids"] = np.array(prompts, np.int32)
    generator.set_inputs(inputs)
    return generator


def error_in_genai(folder, export=EXPORT, bins=80):
    """How far genai's logits for a batch are from the export's, after the prompt and after each token that it picks."""
    audio = features(len(PROMPTS), bins)
    generator = started(folder, audio, PROMPTS)
    found = []
    for _ in range(LATER_TOKENS):
        found.append(generator.get_logits()[:, 0].copy())
        generator.generate_next_token()
    ids = [generator.get_sequence(row)[:-1] for row in range(len(PROMPTS))]
    expected = exported_logits(export, audio, ids)[:, -LATER_TOKENS:]
    return np.abs(np.stack(found, axis=1) - expected).max() / np.abs(expected).max()
