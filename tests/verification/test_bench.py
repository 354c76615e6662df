"""What bench measures and prints. How fast anything is belongs in benchmarks/."""

import json
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import onnx
import pytest
from support import command, fixture, folder_fixture, require_modules
from support.partners import embedder, text_encoder, tower, with_graphs

import gqa_fuser
from gqa_fuser import Options, UsageError
from gqa_fuser.verification.whole_generation import WholeGeneration

WHISPER = folder_fixture("optimum-whisper")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    fused = tmp_path_factory.mktemp("bench") / "fused.onnx"
    gqa_fuser.fuse(fixture("optimum-llama"), fused, Options(max_positions=64))
    return [str(fixture("optimum-llama")), str(fused)]


def test_each_model_runs_each_workload_with_the_caches_that_it_allows(models):
    report = gqa_fuser.bench(models, contexts=[8, 100], prompts=[5], rounds=3)
    entries = [(models[0], "growing"), (models[1], "growing"), (models[1], "shared")]
    assert [(t.past, t.new, t.model, t.cache) for t in report.timings] == [
        (*workload, *entry) for workload in ((8, 1), (100, 1), (0, 5)) for entry in entries
    ]
    for timing in report.timings:
        if (timing.model, timing.past) == (models[1], 100):
            assert timing.median_ms is None and "max_positions" in timing.detail
        else:
            assert 0 < timing.low_ms <= timing.median_ms <= timing.high_ms


def test_the_command_prints_a_table_or_json_and_draws_a_plot(models, tmp_path):
    require_modules("matplotlib")
    words = ["bench", *models, "--context", 8, "--context", 16, "--rounds", 2]
    done = command(*words, "--plot", plot := tmp_path / "plot.png")
    assert done.returncode == 0 and "decode after 16" in done.stdout and "1.00x" in done.stdout
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert command(*words, "--plot", plot).returncode == 2
    assert len(json.loads(command(*words, "--json").stdout)["timings"]) == 9


@pytest.mark.parametrize(
    "arguments",
    [
        {"rounds": 0},
        {"tokens": 0},
        {"contexts": [0]},
        {"threads": -1},
        {"batch": [3, 0]},
        {"batch": 10**9},
        {"pad": "up"},
    ],
)
def test_impossible_sizes(models, arguments):
    with pytest.raises(UsageError):
        gqa_fuser.bench(models, **arguments)


def test_a_ragged_batch_counts_its_unpadded_tokens(models):
    report = gqa_fuser.bench(models, contexts=(), prompts=(), batch=[9, 2, 4], pad="left", rounds=1)
    assert {timing.lengths for timing in report.timings} == {(9, 2, 4)}
    assert all(timing.tokens_per_second == pytest.approx(15_000 / timing.median_ms) for timing in report.timings)
    assert report.file_bytes == {model: Path(model).stat().st_size for model in models}
    assert sys.platform != "linux" or all(report.peak_bytes[model] > report.file_bytes[model] for model in models)


def test_fuse_ends_with_before_and_after_inside_the_models_context(tmp_path):
    words = ["fuse", fixture("optimum-llama"), "-o", tmp_path / "out", "--max-positions", 40, "--skip-padding"]
    timings = json.loads(command(*words, "--no-verify", "--bench", "--json").stdout)["bench"]["timings"]
    assert all(timing["median_ms"] for timing in timings) and len({timing["model"] for timing in timings}) == 2
    assert {(each["past"], each["new"], len(each["lengths"])) for each in timings} == {
        (39, 1, 1),
        (0, 40, 1),
        (0, 40, 8),
    }


def test_a_batch_that_is_no_list_of_numbers(models):
    done = command("bench", *models, "--batch", "3,many")
    assert done.returncode == 2 and "--batch 512,40,300" in done.stderr


@pytest.fixture
def calls(monkeypatch):
    """For each graph of a whole generation, the shapes of the inputs of each of its runs."""
    seen = defaultdict(list)
    timed = WholeGeneration._timed

    def spy(self, facts, feeds):
        seen[facts.index.model.path.name].append({name: array.shape for name, array in feeds.items()})
        return timed(self, facts, feeds)

    monkeypatch.setattr(WholeGeneration, "_timed", spy)
    return seen


def generations(*folders, **arguments):
    return gqa_fuser.bench(
        folders, **{"contexts": (), "prompts": [5], "rounds": 1, "tokens": 3, **arguments}
    ).generations


def without(folder, tmp_path, *stems):
    return shutil.copytree(folder, tmp_path / "in", ignore=lambda *_: [f"{stem}.onnx" for stem in stems])


@pytest.mark.parametrize(
    ("left_out", "runs"),
    [
        ((), {"decoder_model_merged.onnx": 3}),
        (("decoder_model_merged",), {"decoder_model.onnx": 1, "decoder_with_past_model.onnx": 2}),
        (("decoder_model_merged", "decoder_with_past_model"), {"decoder_model.onnx": 3}),
    ],
)
def test_a_transcription_runs_the_encoder_once_and_a_decoder_for_each_token(left_out, runs, calls, tmp_path):
    (timing,) = generations(without(WHISPER, tmp_path, *left_out))
    assert (timing.prompt, timing.tokens) == (0, 3) and timing.median_ms == pytest.approx(sum(timing.graph_ms.values()))
    assert list(timing.graph_ms) == ["encoder_model.onnx", *runs]
    warm_up_and_round = {name: 2 * count for name, count in {"encoder_model.onnx": 1, **runs}.items()}
    assert {name: len(own) for name, own in calls.items()} == warm_up_and_round
    last = calls[list(runs)[-1]][-1]
    if len(left_out) < 2:
        assert (last["past_key_values.0.decoder.key"][2], last["past_key_values.0.encoder.key"][2]) == (2, 1500)
    else:
        assert (last["input_ids"], last["encoder_hidden_states"][1]) == ((1, 3), 1500)


def test_a_text_encoder_takes_each_prompt(calls, tmp_path):
    folder = without(WHISPER, tmp_path, "encoder_model")
    assert not generations(folder), "a decoder alone would seem to be the whole model"
    width = json.loads((folder / "config.json").read_text())["d_model"]
    timings = generations(with_graphs(folder, encoder=text_encoder(width)), prompts=[5, 9])
    assert [timing.prompt for timing in timings if timing.median_ms] == [5, 9]
    assert calls["decoder_model_merged.onnx"][-1]["past_key_values.0.encoder.key"][2] == 9


def test_a_prompts_graph_hands_its_cache_over(calls):
    (timing,) = generations(folder_fixture("hf-llama"))
    assert list(timing.graph_ms) == ["prefill.onnx", "decode.onnx"]
    assert {shape[2] for shape in calls["decode.onnx"][-1].values() if len(shape) == 4} >= {6}


def test_a_tower_and_an_embedding_graph_count_too(calls, tmp_path):
    decoder = onnx.load(fixture("dynamo-llama-embeds"))
    width = next(each for each in decoder.graph.input if "embeds" in each.name).type.tensor_type.shape.dim[2].dim_value
    (timing,) = generations(with_graphs(tmp_path, decoder=decoder, embedder=embedder(width), tower=tower(width)))
    assert list(timing.graph_ms) == ["tower.onnx", "embedder.onnx", "decoder.onnx"]
    assert [run["input_ids"][1] for run in calls["embedder.onnx"][:3]] == [5, 1, 1]


def test_each_precision_runs_with_its_own_encoder(tmp_path):
    folder = without(WHISPER, tmp_path, "decoder_model", "decoder_with_past_model")
    for stem in ("encoder_model", "decoder_model_merged"):
        shutil.copy(folder / f"{stem}.onnx", folder / f"{stem}_q4.onnx")
    assert [list(timing.graph_ms) for timing in generations(folder)] == [
        ["encoder_model.onnx", "decoder_model_merged.onnx"],
        ["encoder_model_q4.onnx", "decoder_model_merged_q4.onnx"],
    ]


def test_a_file_stands_alone_and_a_generation_past_the_context_has_no_time(models):
    assert not generations(WHISPER / "decoder_model_merged.onnx", *models)
    (timing,) = generations(WHISPER, tokens=500)
    assert timing.median_ms is None and timing.detail


def test_the_summary_leads_with_all_the_graphs(tmp_path):
    done = command("fuse", WHISPER, "-o", tmp_path / "out", "--no-verify", "--bench")
    assert "Speed-up: all graphs together " in done.stdout
    done = command("bench", WHISPER, tmp_path / "out", "--context", 4, "--prompt", 4, "--tokens", 2, "--rounds", 1)
    assert done.stdout.count("2 tokens ") == 2 and "encoder_model.onnx" in done.stdout
