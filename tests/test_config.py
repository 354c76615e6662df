"""config.json gives a default bound and reasons to warn, and never decides what is fused."""

import json
import shutil

import pytest
from support import fixture

import gqa_fuser
from gqa_fuser import Options

RIGHT = Options(padding="right")
TEXT = json.dumps({"name": "modèle", "max_position_embeddings": 777}, indent=1, ensure_ascii=False)


def beside(content, folder, name="optimum-llama"):
    shutil.copy(fixture(name), folder)
    if content is not None:
        (folder / "config.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return gqa_fuser.inspect(folder, RIGHT)


@pytest.mark.parametrize(
    ("content", "bound"),
    [
        (TEXT.encode("utf-8-sig"), 777),
        (TEXT.encode("utf-16"), 777),
        (TEXT.replace("\n", "\r\n").encode(), 777),
        ({"max_position_embeddings": 5, "text_config": {"max_position_embeddings": 777}}, 777),
        ({"n_positions": "777"}, 777),
        ({"max_position_embeddings": 777.0}, 777),
        ({"max_position_embeddings": 100, "rope_scaling": {"type": "yarn", "factor": 4}}, 400),
        ({"max_position_embeddings": None}, 32768),
        ({"max_position_embeddings": -1}, 32768),
        (None, 32768),
    ],
)
def test_the_bound_is_read_however_the_file_was_saved(content, bound, tmp_path):
    report = beside(content, tmp_path)
    assert (report.ok, report.max_positions, report.warnings) == (True, bound, ())


@pytest.mark.parametrize("content", [b"", b"{", b"[1]", b"[" * 100_000])
def test_no_context_length_is_guessed_for_an_unreadable_config(content, tmp_path):
    with pytest.raises(gqa_fuser.InputError, match=r"config\.json.*--max-positions"):
        beside(content, tmp_path)
    for options in (Options(), Options(padding="right", max_positions=64)):
        report = gqa_fuser.inspect(tmp_path / "model.onnx", options)
        assert report.ok and "It was not needed" in report.warnings[0]


def test_a_config_in_a_code_page_is_named_with_its_cause(tmp_path):
    with pytest.raises(gqa_fuser.InputError, match=r"config\.json is not Unicode text \(.*0xe8.*Save it as UTF-8"):
        beside(TEXT.encode("cp1252"), tmp_path)


@pytest.mark.parametrize("call", [gqa_fuser.fuse, gqa_fuser.unfuse])
def test_provider_options_in_a_code_page_are_not_passed_over(call, tmp_path):
    folder = shutil.copytree(fixture("interfaces/stacked-longrope").parent, tmp_path / "in")
    config = folder / "genai_config.json"
    config.write_bytes(config.read_text().replace("onnxruntime-genai", "modèle").encode("cp1252"))
    with pytest.raises(gqa_fuser.InputError, match=r"genai_config\.json is not Unicode text"):
        call(folder)


@pytest.mark.parametrize(
    ("name", "lost"), [("optimum-gemma2", "softcap"), ("optimum-phi3-longrope", "LongRoPE's switch")]
)
def test_a_feature_that_the_exporter_lost(name, lost):
    (warning,) = gqa_fuser.inspect(fixture(name)).warnings
    assert lost in warning and "The graph was followed" in warning


@pytest.mark.parametrize("name", ["dynamo-gemma2", "dynamo-phi3-longrope", "optimum-mistral", "optimum-gpt_oss"])
def test_a_feature_that_the_exporter_kept(name):
    assert gqa_fuser.inspect(fixture(name)).warnings == ()


def test_the_graph_is_followed(tmp_path):
    report = beside(
        {"sliding_window": "8", "attn_logit_softcapping": "2.5", "num_key_value_heads": 4, "head_dim": 80}, tmp_path
    )
    assert {(a.window, a.kv_heads, a.head_size) for a in (layer.attention for layer in report.layers)} == {
        (None, 2, 16)
    }
    assert len(report.warnings) == 4 and "sliding window of 8, but the graph has none" in report.warnings[1]
