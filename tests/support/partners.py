"""Graphs of a few nodes that stand beside a fixture: an encoder, an embedding graph, a tower, and a tokenizer."""

import json

import numpy as np
import onnx
from onnx import numpy_helper, parser

VOCABULARY = 128
START, END, TURN = 1, 2, 3
SPECIALS = {"<unk>": 0, "<s>": START, "</s>": END, "<turn>": TURN, "<image>": 4}
CHARACTERS = {chr(code): code for code in range(32, 127)}  # a character's token is its ASCII code


def graph(text, **weights):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    arrays = {name: np.asarray(values, np.float32) for name, values in weights.items()}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def normal(*shape, spread=1.0):
    return np.random.default_rng(sum(shape)).normal(0, spread, shape)


def text_encoder(width, spread=0.1):
    """Its states have about that deviation."""
    text = f"""encoder (int64[batch, tokens] input_ids) => (float[batch, tokens, {width}] last_hidden_state) {{
        rows = Gather(table, input_ids)
        last_hidden_state = MatMul(rows, weight)
    }}"""
    return graph(text, table=normal(VOCABULARY, 64), weight=normal(64, width, spread=spread / 8))


def embedder(width):
    text = f"""embedder (int64[batch, tokens] input_ids) => (float[batch, tokens, {width}] inputs_embeds) {{
        inputs_embeds = Gather(table, input_ids)
    }}"""
    return graph(text, table=normal(VOCABULARY, width, spread=0.1))


def tower(width):
    """It gives three features for an image, one for each colour."""
    text = f"""tower (float[batch, 3, 8, 8] pixel_values) => (float[batch, 3, {width}] image_features) {{
        shape = Constant<value_ints = [0, 3, 64]>()
        planes = Reshape(pixel_values, shape)
        image_features = MatMul(planes, weight)
    }}"""
    return graph(text, weight=normal(64, width))


def with_graphs(folder, **models):
    folder.mkdir(exist_ok=True)
    for stem, model in models.items():
        onnx.save(model, folder / f"{stem}.onnx")
    return folder


def with_tokenizer(folder, adds=("", ""), **config):
    """A tokenizer of single characters, which `adds` these tokens before and after a text."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    before, after = ([{"SpecialToken": {"id": token, "type_id": 0}}] if token else [] for token in adds)
    first, second = ({"Sequence": {"id": name, "type_id": number}} for number, name in enumerate("AB"))
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": text, "special": True, **flags} for text, id in SPECIALS.items()],
        "model": {"type": "BPE", "vocab": SPECIALS | CHARACTERS, "merges": [], "unk_token": "<unk>"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [*before, first, *after],
            "pair": [*before, first, *after, second],
            "special_tokens": {text: {"id": text, "ids": [id], "tokens": [text]} for text, id in SPECIALS.items()},
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>", **config}))
    return folder


def text_of(ids):
    names = {id: text for text, id in (SPECIALS | CHARACTERS).items()}
    return "".join(names.get(int(id), "?") for id in ids)
