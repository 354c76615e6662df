"""Greedy generation in each consumer, and with none."""

import json
import os
import shutil
from pathlib import Path

import numpy as np

from support import require, require_modules, run
from support.decoder import Decoder, Step, open_session


def plain_tokens(path, prompt, count, head_dim=None):
    """The continuation of one prompt, from onnxruntime alone."""
    return greedy_tokens(open_session(path), prompt, count, head_dim)


def greedy_tokens(session, prompt, count, head_dim=None):
    decoder, tokens = Decoder(session, head_dim), list(prompt)
    decoder.reset(1)
    for _ in range(count):
        positions = np.arange(decoder.seen, len(tokens))[None]
        step = Step(np.array([tokens[decoder.seen :]]), np.ones((1, len(tokens))), positions)
        tokens.append(int(decoder.run(step)[0, -1].argmax()))
    return tokens[len(prompt) :]


def genai_tokens(folder, prompts, count):
    """Each prompt's continuation. A batch is padded on the right, as genai's tokenizer does."""
    require_modules("onnxruntime_genai")
    import onnxruntime_genai as og

    pad = json.loads((folder / "genai_config.json").read_text())["model"]["pad_token_id"]
    model, width = og.Model(str(folder)), max(map(len, prompts))
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=width + count, batch_size=len(prompts))
    generator = og.Generator(model, params)
    generator.append_tokens(np.array([[*prompt, *[pad] * (width - len(prompt))] for prompt in prompts], np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(row)[width:].tolist() for row in range(len(prompts))]


def optimum_model(folder, **options):
    require_modules("optimum")
    from optimum.onnxruntime import ORTModelForCausalLM

    return ORTModelForCausalLM.from_pretrained(folder, **options)


def optimum_tokens(model, prompts, count, **options):
    """Each prompt's continuation. A batch is padded on the left."""
    import torch

    ids, mask = (torch.tensor(each) for each in left_padded(prompts))
    tokens = model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False, pad_token_id=0, **options)
    return tokens[:, ids.shape[1] :].tolist()


def optimum_seq2seq(kind, folder, **options):
    """`kind` ends the name of the class. Two threads would mostly wait for each other, on a busy machine."""
    require_modules("optimum")
    import onnxruntime
    import optimum.onnxruntime

    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    loader = getattr(optimum.onnxruntime, f"ORTModelFor{kind}")
    return loader.from_pretrained(folder, session_options=session_options, **options)


def left_padded(prompts):
    width = max(map(len, prompts))
    ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    return ids, [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]


def transformers_js(folder, prompts, count, dtype="fp32"):
    """The continuation of texts through its pipeline, or of lists of tokens through its model class."""
    if isinstance(prompts[0], str):
        return transformers_js_task(folder, "texts", prompts, count, dtype)
    return transformers_js_task(folder, "tokens", left_padded(prompts), count, dtype)


def transformers_js_task(folder, task, given, count=0, dtype="fp32", **options):
    """What one of the tasks in web/tasks.mjs makes of `given`, in Node. With a `dtype` of None, the folder chooses."""
    request = {"packages": node_packages(), "parent": str(folder.parent), "name": folder.name, "task": task}
    request |= {"options": {"dtype": dtype, **options}, "given": given, "count": count}
    printed = run("node", Path(__file__).with_name("web") / "node.mjs", input=json.dumps(request))
    return json.loads(printed.splitlines()[-1])


def node_packages():
    packages = os.environ.get("GQA_FUSER_TRANSFORMERS_JS")
    require(packages and shutil.which("node"), "Node, and GQA_FUSER_TRANSFORMERS_JS: a folder with transformers.js")
    return packages


def arranged_for_transformers_js(export, folder):
    """An export as it is, with its graphs in onnx/."""
    shutil.copytree(export, folder, ignore=shutil.ignore_patterns("*.onnx"))
    (folder / "onnx").mkdir()
    for path in export.glob("*.onnx"):
        (folder / "onnx" / path.name).symlink_to(path)
    return folder
