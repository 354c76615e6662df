"""Shared, window-sized and hybrid caches, and LongRoPE's tables, in onnxruntime-genai."""

import numpy as np
import pytest
from support import fixture
from support.consumers import genai_tokens, plain_tokens
from support.decoder import Step, open_session
from support.genai import NO_END, PROMPTS, config_of, generated, packaged, warned
from support.recent import RECENT, Driver, recent

PROMPT = PROMPTS[0]


def own_tokens(name, count):
    driver, tokens = Driver(open_session(recent(name)), RECENT[name]), list(PROMPT)
    driver.reset(1)
    for _ in range(count):
        positions = np.arange(driver.seen, len(tokens))[None]
        step = Step(np.array([tokens[driver.seen :]]), np.ones((1, len(tokens))), positions)
        tokens.append(int(driver.run(step)[0, -1].argmax()))
    return tokens[len(PROMPT) :]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("dynamo-gemma4", "decoder"),
        ("hf-gemma4", "decoder"),
        ("dynamo-lfm2", "lfm2"),
        ("hf-granitemoehybrid", "decoder"),
    ],
)
def test_genai_generates_the_exports_tokens(name, kind, tmp_path):
    report, config = packaged(recent(name), tmp_path, eos_token_id=NO_END)
    assert config["model"]["type"] == kind and config["search"]["past_present_share_buffer"]
    assert warned(report, "so that is left out") == name.startswith("hf")
    assert genai_tokens(tmp_path, [PROMPT], 14) == [own_tokens(name, 14)]


@pytest.mark.parametrize("name", ["windowed-cache", "conv-state"])
def test_a_builders_folder_gives_its_own_tokens(name, tmp_path):
    built = fixture(f"interfaces/{name}").parent
    _, config = packaged(built, tmp_path, layout=None, verify=True)
    assert config["model"]["decoder"].get("sliding_window") == config_of(built)["model"]["decoder"].get(
        "sliding_window"
    )
    assert generated(tmp_path, PROMPT, 40) == generated(built, PROMPT, 40)


@pytest.mark.parametrize("padding", ["any", "right"])
def test_window_cache_writes_the_config_and_saves_memory(padding, tmp_path):
    export = fixture("dynamo-gemma2")
    full, _ = packaged(export, tmp_path / "full", eos_token_id=NO_END)
    report, config = packaged(export, tmp_path / "out", eos_token_id=NO_END, window_cache=True, padding=padding)
    window = config["model"]["decoder"]["sliding_window"]
    assert (window["window_size"], window["layers"]) == (8, [0])
    assert report.cache_bytes == full.cache_bytes // 2 * (256 + 8 + 16) // 256
    assert genai_tokens(tmp_path / "out", [PROMPT], 40) == [plain_tokens(export, PROMPT, 40)]
