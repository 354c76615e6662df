"""What bench measures and prints. How fast anything is belongs in benchmarks/."""

import json
import sys
from pathlib import Path

import pytest
from support import command, fixture, require_modules

import gqa_fuser
from gqa_fuser import Options, UsageError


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
    "arguments", [{"rounds": 0}, {"contexts": [0]}, {"threads": -1}, {"batch": [3, 0]}, {"batch": 10**9}, {"pad": "up"}]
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
