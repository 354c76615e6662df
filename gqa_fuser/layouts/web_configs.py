"""The config files of a folder that transformers.js loads, once the folder's models are known.

transformers.js fetches only the data files that config.json counts, opens the dtype that it names, and reads a
tokenizer's chat template only from tokenizer_config.json.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx import TensorProto

from gqa_fuser.errors import InputError
from gqa_fuser.files.config import Config
from gqa_fuser.files.folder import listing
from gqa_fuser.files.json_file import read_json
from gqa_fuser.files.read import data_locations
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts import default_dtypes
from gqa_fuser.layouts.transformers_js import CONFIG_NAME, MODEL_FOLDER
from gqa_fuser.report import Dtypes

SECTION = "transformers.js_config"
_COUNTS = "use_external_data_format"
_CACHE_TYPES = "kv_cache_dtype"  # transformers.js 3 goes by this, and 4 by the graph
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATE = "chat_template"
_IDENTITY = ("model_type", "vocab_size", "hidden_size", "d_model", "num_hidden_layers", "num_attention_heads")

Content = dict[str, Any]


@dataclass(frozen=True)
class WebModel:
    """A model file that is about to be written."""

    name: str  # its path from the config files
    data_files: int
    has_half_caches: bool = False


@dataclass(frozen=True)
class WebConfigs:
    """What completes a folder. Each name is a path from the config files."""

    files: dict[str, bytes]
    stale: list[str]  # the data files of replaced models, which nothing would read any more
    dtypes: Dtypes | None
    warnings: list[str]


def has_half_caches(model: Model) -> bool:
    return any(name.startswith("past_key_values.") and dtype == TensorProto.FLOAT16 for name, dtype in model.interface)


def configs_for(models: Collection[WebModel], given: Config, output: Path) -> WebConfigs:
    """The configs for these models beside those that `output` already holds, from the input's and the output's own."""
    earlier = {path.name: data_locations(path) for path in sorted(output.glob(f"{MODEL_FOLDER}/*.onnx"))}
    new = [Path(model.name).name for model in models if Path(model.name).parent.name == MODEL_FOLDER]
    staying = [name for name in earlier if name not in new]
    content = given.read(CONFIG_NAME) or {}
    before = _earlier_config(output)
    warnings = list(_tokenizer_warnings(given)) if new else []
    tokenizer = _tokenizer_config(given) if new else {}
    if _is_of_one_model(content, before):
        content = _joined(content, before, earlier, adds=bool(staying))
        new += staying
    elif staying:
        warnings.append(f"{output} also holds {listing(staying)}, of another model. Delete them before you publish it.")
    section = _section(content)
    counts = {name: len(data) for name, data in earlier.items()}
    _count(content, counts | {Path(model.name).name: model.data_files for model in models})
    if any(model.has_half_caches for model in models):
        stated = section.get(_CACHE_TYPES)
        section[_CACHE_TYPES] = (stated if isinstance(stated, dict) else {}) | {"fp16": "float16", "q4f16": "float16"}
    dtypes = default_dtypes.name_defaults(section, new)
    return WebConfigs({CONFIG_NAME: _encoded(content), **tokenizer}, _stale(earlier, staying), dtypes, warnings)


def _earlier_config(output: Path) -> Content:
    with suppress(InputError):  # one that cannot be read has nothing to keep
        return read_json(output / CONFIG_NAME) or {}
    return {}


def _is_of_one_model(content: Content, other: Content) -> bool:
    return all(content[key] == other[key] for key in _IDENTITY if key in content and key in other)


def _joined(content: Content, before: Content, models: Collection[str], adds: bool) -> Content:
    """The input's config with the output's section. If the run `adds` to the output, its other entries stay too."""
    section = _section(before)
    default_dtypes.forget_defaults(section, models)
    further = {key: value for key, value in before.items() if adds and key not in content}
    return content | further | {SECTION: _section(content) | section}


def _section(content: Content) -> Content:
    if not isinstance(content.get(SECTION), dict):
        content[SECTION] = {}
    section: Content = content[SECTION]
    return section


def _count(content: Content, counts: Mapping[str, int]) -> None:
    """Set the counts in the section, and in whatever else has some: a device's entries, or a part's own section."""
    _section(content)[_COUNTS] = {}
    pending = [content]
    while pending:
        entries = pending.pop()
        pending += [value for value in entries.values() if isinstance(value, dict)]
        if _COUNTS in entries:
            entries[_COUNTS] = dict(counts)


def _stale(earlier: Mapping[str, set[str]], staying: Collection[str]) -> list[str]:
    """Only data files that are named after their model count, since any other may serve a model elsewhere."""
    needed = {name for model in staying for name in earlier[model]}
    own = {name for model, data in earlier.items() for name in data if name.startswith(model) and "/" not in name}
    return [f"{MODEL_FOLDER}/{name}" for name in sorted(own - needed - set(earlier))]


def _tokenizer_config(given: Config) -> dict[str, bytes]:
    """The tokenizer's config with the chat template, if the export has that in a file of its own."""
    content = given.read(_TOKENIZER_CONFIG)
    if content is None or given.folder is None:
        return {}
    # transformers prefers the template files to the tokenizer's entry. chat_template.json is a processor's.
    template = _template_files(given.folder) or content.get(_TEMPLATE)
    template = template or (given.read(f"{_TEMPLATE}.json") or {}).get(_TEMPLATE)
    return {} if template == content.get(_TEMPLATE) else {_TOKENIZER_CONFIG: _encoded(content | {_TEMPLATE: template})}


def _template_files(folder: Path) -> str | list[dict[str, str]] | None:
    """The one template, or a list of them by name."""
    paths = {"default": folder / f"{_TEMPLATE}.jinja"}
    paths |= {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    templates = {name: _text(path) for name, path in paths.items() if path.is_file()}
    if templates.keys() <= {"default"}:
        return templates.get("default")
    return [{"name": name, "template": text} for name, text in templates.items()]


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def _tokenizer_warnings(given: Config) -> Iterator[str]:
    folder = given.folder
    if folder and (folder / _TOKENIZER_CONFIG).exists() and not (folder / "tokenizer.json").exists():
        yield "transformers.js reads a tokenizer only from tokenizer.json, which the input lacks. Add that file."


def _encoded(content: Content) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
