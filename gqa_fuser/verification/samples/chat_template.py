"""An export's chat template, rendered in jinja2's sandbox, since it is a program that comes with the model."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Mapping
from typing import Any

from gqa_fuser.errors import InputError
from gqa_fuser.files.config import Config
from gqa_fuser.files.json_file import entry
from gqa_fuser.graph.limits import MAX_CONFIG_BYTES

_FILE = "chat_template.jinja"
_HOLDERS = ("tokenizer_config.json", "chat_template.json")
_LONGEST = 2**16  # characters of a prompt
_GENERATION = re.compile(r"(?P<open>\{%[-+]?\s*)(?P<end>end)?generation(?P<close>\s*[-+]?%})")
_TODAY = datetime.date(2026, 1, 1)  # some templates print the date, and samples are not to change with it


def find_chat_template(config: Config) -> str | None:
    """The template's text. Raises InputError if its file cannot be read."""
    if config.folder and (path := config.folder / _FILE).is_file():
        try:
            if path.stat().st_size > MAX_CONFIG_BYTES:
                raise InputError(f"{path} is too large.")
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"{path} is not readable UTF-8 text ({error}).") from error
    for name in _HOLDERS:
        found = entry(config.read(name), "chat_template")
        if isinstance(found, list):  # several, each with a name
            found = next((entry(each, "template") for each in found if entry(each, "name") == "default"), None)
        if isinstance(found, str):
            return found
    return None


def chat_prompt(template: str, question: str, tokens: Mapping[str, str], with_image: bool = False) -> str:
    """The text that asks the model this question. `tokens` has the special ones, such as bos_token. Raises InputError.

    A template takes a message either as a string or, that of a vision-language model, as a list of parts.
    """
    parts = [{"type": "image"}] * with_image + [{"type": "text", "text": question}]
    problem = "it leaves the user's message out"
    for content in (parts, question) if with_image else (question, parts):
        try:
            prompt = _rendered(template, {**tokens, "messages": [{"role": "user", "content": content}]})
        except Exception as error:  # a template can raise anything that Python can
            problem = str(error) or type(error).__name__
            continue
        if question in prompt and str(parts) not in prompt:
            return prompt
    raise InputError(f"The chat template fails: {problem}.")


def _rendered(template: str, variables: Mapping[str, object]) -> str:
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # late, since only lossy options need it

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _as_json
    environment.globals.update(raise_exception=_raise, strftime_now=_TODAY.strftime)
    # transformers adds a tag that marks the assistant's words for training, and prints its body.
    source = _GENERATION.sub(lambda tag: f"{tag['open']}{'endif' if tag['end'] else 'if true'}{tag['close']}", template)
    prompt = ""
    for piece in environment.from_string(source).generate(**variables, add_generation_prompt=True):
        prompt += piece
        if len(prompt) > _LONGEST:
            raise ValueError(f"it gives over {_LONGEST:,} characters")
    return prompt


def _as_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: object) -> None:
    raise ValueError(message)
