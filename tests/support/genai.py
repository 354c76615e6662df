"""Writing folders for onnxruntime-genai, and editing their configs."""

import json
import shutil

import numpy as np

import gqa_fuser
from support import fixture, require_modules

PROMPTS = [[5, 17, 33, 9, 80, 41], [23, 7]]
NO_END = (127,)  # an end-of-sequence token that these generations never reach


def config_of(folder):
    return json.loads((folder / "genai_config.json").read_text())


def packaged(model, folder, **options):
    """The report and the config. Verification has tests of its own, so it is off unless asked for."""
    options = {"layout": "genai", "verify": False} | options
    return gqa_fuser.fuse(model, folder, gqa_fuser.Options(**options)).report, config_of(folder)


def copy_of(name, folder, **files):
    """A fixture's folder, with more JSON files by their stems."""
    shutil.copytree(fixture(name).parent, folder)
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


def edited(folder, entries):
    """Set entries of genai_config.json, each by its dotted path."""
    config = config_of(folder)
    for path, value in entries.items():
        *sections, key = path.split(".")
        section = config
        for name in sections:
            section = section[name]
        section[key] = value
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


def warned(report, words):
    return any(words in warning for warning in report.warnings)


def generator(folder, prompt, **search):
    """One that has taken the prompt, and otherwise has the folder's own search settings."""
    require_modules("onnxruntime_genai")
    import onnxruntime_genai as og

    model = og.Model(str(folder))
    params = og.GeneratorParams(model)
    params.set_search_options(**search)
    made = og.Generator(model, params)
    made.append_tokens(np.array(prompt, np.int32))
    return made


def generated(folder, prompt, count):
    made = generator(folder, prompt, max_length=len(prompt) + count)
    while not made.is_done():
        made.generate_next_token()
    return made.get_sequence(0)[len(prompt) :].tolist()


def served(folder, prompts, count):
    """Each prompt's continuation from the Engine, which takes them all at once. None if it fails."""
    require_modules("onnxruntime_genai")
    import onnxruntime_genai as og

    engine = og.Engine(og.Model(str(folder)))
    requests = []
    for prompt in prompts:
        options = og.RequestOptions()
        options.set_max_session_tokens(len(prompt) + count)
        requests.append(engine.create_request(options=options))
        requests[-1].begin_turn(np.array(prompt, np.int32))
    tokens = [[] for _ in prompts]
    buffer = engine.create_event_buffer(len(prompts))
    while engine.has_pending_requests():
        for event in engine.run(buffer):
            if event.finish_reason == og.FinishReason.FAILED:
                return None
            if event.token is not None:
                tokens[requests.index(event.request)].append(int(event.token))
    return tokens
