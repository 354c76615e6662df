"""What bench measures and prints. How fast anything is belongs in benchmarks/."""

import json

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


@pytest.mark.parametrize("arguments", [{"rounds": 0}, {"contexts": [0]}, {"threads": -1}])
def test_impossible_sizes(models, arguments):
    with pytest.raises(UsageError):
        gqa_fuser.bench(models, **arguments)
