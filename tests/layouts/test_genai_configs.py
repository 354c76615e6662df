"""Tokens and search settings, from the export's configs to what genai parses."""

import json

import pytest
from support import fixture
from support.consumers import plain_tokens
from support.genai import PROMPTS, copy_of, generated, packaged, warned

from gqa_fuser import InputError, UsageError

PROMPT = PROMPTS[0]
END = "<|end|>"
NAMED = {"eos_token": END}
SCORED = [[token, -1.0] for token in [*"abcde", END]]
TOKENIZERS = {
    "listed in the config": {"tokenizer_config": NAMED | {"added_tokens_decoder": {"5": {"content": END}}}},
    "added": {"tokenizer_config": NAMED, "tokenizer": {"added_tokens": [{"id": 5, "content": END}]}},
    "an object": {"tokenizer_config": {"eos_token": {"content": END}}, "tokenizer": {"model": {"vocab": {END: 5}}}},
    "unigram": {
        "special_tokens_map": NAMED,
        "tokenizer": {"model": {"vocab": SCORED}},
    },
}


def written(tmp_path, options=None, **files):
    export = copy_of("optimum-llama", tmp_path / "export", **files)
    return packaged(export, tmp_path / "out", **(options or {}))


@pytest.mark.parametrize("files", TOKENIZERS.values(), ids=TOKENIZERS)
def test_the_tokenizers_end_token_is_added(files, tmp_path):
    _, config = written(tmp_path, **files)
    assert config["model"]["eos_token_id"] == [5, 2]


def test_generation_stops_at_the_tokenizers_end_token(tmp_path):
    tokens = plain_tokens(fixture("optimum-llama"), PROMPT, 8)
    written(tmp_path, tokenizer_config=NAMED, tokenizer={"model": {"vocab": {END: tokens[3]}}})
    assert generated(tmp_path / "out", PROMPT, 8) in (tokens[:3], tokens[:4])


def test_the_option_replaces_every_other_end_token(tmp_path):
    _, config = written(tmp_path, {"eos_token_id": (9,)}, **TOKENIZERS["added"])
    assert config["model"]["eos_token_id"] == 9


def test_an_end_token_without_an_id_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"no id for its end token '<\|end\|>'. Pass --eos-token-id"):
        written(tmp_path, tokenizer_config=NAMED)


def test_an_unreadable_tokenizer_config_is_named(tmp_path):
    export = copy_of("optimum-llama", tmp_path / "export")
    (export / "tokenizer_config.json").write_text('{"eos_token": "<|end|>",}')
    with pytest.raises(InputError, match=r"tokenizer_config\.json is not readable JSON"):
        packaged(export, tmp_path / "out")


def test_ids_outside_the_vocabulary_are_left_out(tmp_path):
    report, config = written(tmp_path, generation_config={"eos_token_id": [500, 7], "pad_token_id": -1})
    assert (config["model"]["eos_token_id"], config["model"]["pad_token_id"]) == ([7], 7)
    assert warned(report, "eos_token_id 500 is outside") and warned(report, "pad_token_id -1 is outside")
    assert generated(tmp_path / "out", PROMPT, 2)


@pytest.mark.parametrize(
    ("given", "expected", "warning"),
    [
        ({"early_stopping": "never", "top_k": 40.0}, {"early_stopping": False, "top_k": 40}, None),
        ({"do_sample": "True", "temperature": "0.5", "top_p": None}, {"do_sample": True, "temperature": 0.5}, None),
        ({"do_sample": 1, "top_k": 1000}, {"do_sample": True, "top_k": 128}, None),
        ({"do_sample": True, "top_k": -1}, {"top_k": 0}, None),
        ({"do_sample": True, "top_p": 7}, {"top_p": 1.0}, "search.top_p"),
        ({"do_sample": True, "num_beams": 2}, {"do_sample": False, "num_beams": 2}, "cannot sample"),
        ({"num_return_sequences": 3}, {"num_return_sequences": 1}, "one sequence for each beam"),
    ],
    ids=str,
)
def test_search_settings_are_ones_that_genai_runs(given, expected, warning, tmp_path):
    report, config = written(tmp_path, generation_config=given)
    assert json.dumps({key: config["search"][key] for key in expected}) == json.dumps(expected)
    assert warned(report, warning) if warning else not warned(report, "search.")
    assert len(generated(tmp_path / "out", PROMPT, 3)) <= 3


@pytest.mark.parametrize(
    ("generation", "options", "error", "message"),
    [
        ({"top_k": "many"}, {}, InputError, "generation_config.json has 'many' as top_k"),
        ({"temperature": "0,7"}, {}, InputError, "'0,7' as temperature"),
        ({"do_sample": "perhaps"}, {}, InputError, "true or false"),
        ({"eos_token_id": 2.5}, {}, InputError, "2.5 as eos_token_id"),
        ({"eos_token_id": 128}, {}, UsageError, "outside the model's vocabulary of 128"),
        ({}, {"pad_token_id": 128}, UsageError, "--pad-token-id 128 is no token"),
    ],
    ids=str,
)
def test_a_value_that_cannot_be_used_is_named(generation, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        written(tmp_path, options, generation_config=generation)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_on_windows_give_the_same_folder(encoding, tmp_path):
    _, clean = written(tmp_path, generation_config={"top_k": 9}, **TOKENIZERS["added"])
    for path in (tmp_path / "export").glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert packaged(tmp_path / "export", tmp_path / "again")[1] == clean
    assert json.loads((tmp_path / "again/tokenizer_config.json").read_text("utf-8")) == NAMED


def test_an_unreadable_tokenizer_needs_the_end_token_as_an_option(tmp_path):
    odd = NAMED | {"model_max_length": float("inf"), "unk_token": "\ud83d"}
    export = copy_of("optimum-llama", tmp_path / "export", tokenizer_config=odd)
    (export / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match=r"tokenizer\.json is not readable.*--eos-token-id"):
        packaged(export, tmp_path / "out")
    assert packaged(export, tmp_path / "out", eos_token_id=(2,))[1]["model"]["eos_token_id"] == 2
    assert json.loads((tmp_path / "out/tokenizer_config.json").read_bytes()) == NAMED | {"unk_token": "\ud83d"}
