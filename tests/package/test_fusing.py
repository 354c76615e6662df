"""A folder with several graphs goes in, and the same folder comes out, whole or not at all."""

import json
import resource
import shutil

import onnx
import pytest
from support import command, contents, fixture, folder_fixture, gqa_nodes, having, save_external, verdicts

import gqa_fuser
from gqa_fuser import InputError, Options, UsageError

QUICK = Options(verify=False)
DECODERS = ["decoder_model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx"]


def statuses(report):
    return {graph.name: graph.status for graph in report.graphs}


def changed(before, after):
    old, new = contents(before), contents(after)
    assert old.keys() == new.keys()
    return sorted(name for name in old if old[name] != new[name])


def test_whisper_takes_one_command(tmp_path):
    source = folder_fixture("optimum-whisper")
    done = command("fuse", source, "-o", tmp_path / "out")
    assert (done.returncode, done.stderr) == (0, "")
    assert changed(source, tmp_path / "out") == DECODERS
    assert [len(gqa_nodes(onnx.load(tmp_path / "out" / name))) for name in DECODERS] == [2, 4, 2]
    text = " ".join(done.stdout.split())
    assert "decoder_model_merged.onnx: fused 2 of 2 attention layers" in text
    assert "encoder_model.onnx: copied, since it is an encoder" in text and "Left unfused" not in text
    assert "encoder_model.onnx fuses with --ort-version 1.30." in text
    assert "decoder_sequence_length -> sequence_length" in text and "batch_size -> 0" not in text

    report = gqa_fuser.verify(source, tmp_path / "out")
    assert report.ok and statuses(report) == dict.fromkeys(DECODERS, "compared") | {"encoder_model.onnx": "copied"}


def test_names_subfolders_and_other_files_are_kept(published, tmp_path):
    before = contents(published)
    result = gqa_fuser.fuse(published, out := tmp_path / "out")
    assert changed(published, out) == ["onnx/model.onnx", "onnx/model.onnx_data", "onnx/model_q4.onnx"]
    assert contents(published) == before and not list(out.rglob(".*"))
    assert not having("WRONG", verdicts("optimum-llama", out / "onnx/model.onnx"))
    assert len(gqa_nodes(result.model)) == 2

    report = json.loads(json.dumps(result.report.to_dict()))
    assert (report["ok"], report["fused"], report["folder"]) == (True, 4, str(out))
    assert report["output"] == str(out / "onnx/model.onnx")
    assert [layer["graph"] for layer in report["layers"]] == ["onnx/model.onnx"] * 2 + ["onnx/model_q4.onnx"] * 2
    assert [(graph["status"], graph["report"]["fused"]) for graph in report["graphs"]] == [
        ("copied", 0),
        ("rewritten", 2),
        ("rewritten", 2),
    ]


@pytest.mark.parametrize("pattern", ["*_q4.onnx", "onnx/model_q4.onnx", "model_q?.onnx"])
def test_only_selects_and_the_rest_is_copied(pattern, published, tmp_path):
    report = gqa_fuser.fuse(published, tmp_path / "out", Options(only=(pattern,), verify=False)).report
    assert report.ok and changed(published, tmp_path / "out") == ["onnx/model_q4.onnx"]


def test_a_pattern_that_matches_nothing_lists_the_graphs(published, tmp_path):
    done = command("fuse", published, "-o", tmp_path / "out", "--only", "*q4*", "--only", "*q8*")
    assert (
        done.returncode == 2 and "--only *q8* matches no graph" in done.stderr and "onnx/model_q4.onnx" in done.stderr
    )


def test_a_file_as_the_output_needs_one_graph(published, tmp_path):
    with pytest.raises(UsageError, match=r"holds several models: onnx/encoder\.onnx, .*--only"):
        gqa_fuser.fuse(published, tmp_path / "out.onnx")
    assert gqa_fuser.fuse(published, tmp_path / "out.onnx", Options(only=("*q4*",), verify=False)).report.ok


def test_one_file_alone_names_what_it_leaves_behind(whisper, tmp_path):
    merged = whisper / "decoder_model_merged.onnx"
    (warning,) = gqa_fuser.fuse(merged, tmp_path / "out", QUICK).report.warnings
    assert "decoder_model.onnx, decoder_with_past_model.onnx, encoder_model.onnx" in warning
    assert sorted(contents(tmp_path / "out")) == ["config.json", "generation_config.json", "model.onnx"]
    assert not gqa_fuser.fuse(merged, whisper / "fused.onnx", QUICK).report.warnings


def test_a_data_file_that_two_graphs_share_stays_right_for_both(tmp_path):
    first = save_external(onnx.load(fixture("optimum-llama")), tmp_path / "in/a.onnx", "a.onnx_data")
    shutil.copy(first, tmp_path / "in/b.onnx")
    gqa_fuser.fuse(tmp_path / "in", out := tmp_path / "out", Options(only=("a.onnx",), verify=False))
    assert [len(gqa_nodes(onnx.load(out / name))) for name in ("a.onnx", "b.onnx")] == [2, 0]
    for name in ("a.onnx", "b.onnx"):
        assert not having("WRONG", verdicts("optimum-llama", out / name))


def test_a_decoder_that_is_left_is_a_finding(published, tmp_path):
    shutil.copy(fixture("optimum-llama-head12"), published / "onnx/model_odd.onnx")
    done = command("fuse", published, "-o", tmp_path / "out", "--no-verify")
    assert done.returncode == 3 and "Fused 2 of 3 decoders" in done.stdout and "[head_size]" in done.stdout
    assert "onnx/model_odd.onnx" not in changed(published, tmp_path / "out")


def test_a_precision_that_the_target_lacks_is_left(published, tmp_path):
    with pytest.raises(UsageError, match=r"onnx/model\.onnx: .*float16"):
        gqa_fuser.fuse(published, tmp_path / "out", Options(target="cuda"))
    shutil.copy(fixture("optimum-llama-fp16"), published / "onnx/model_fp16.onnx")
    report = gqa_fuser.fuse(published, tmp_path / "out", Options(target="cuda", verify=False)).report
    assert changed(published, tmp_path / "out") == ["onnx/model_fp16.onnx"]
    assert not report.ok and statuses(report)["onnx/model.onnx"] == "left"


def test_nothing_is_written_if_nothing_fuses(published, tmp_path):
    report = gqa_fuser.fuse(published, tmp_path / "out", Options(only=("encoder*",))).report
    assert not report.ok and report.folder is None and [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_broken_last_graph_leaves_the_old_output(published, tmp_path):
    gqa_fuser.fuse(published, out := tmp_path / "out", QUICK)
    (published / "onnx/z.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    old = contents(tmp_path)
    with pytest.raises(InputError, match=r"onnx/z\.onnx: .*Git LFS.*--only"):
        gqa_fuser.fuse(published, out, Options(padding="right", verify=False), force=True)
    assert contents(tmp_path) == old and not list(tmp_path.rglob(".gqa-fuser*"))
    assert gqa_fuser.fuse(published, out, Options(only=("model*",), verify=False), force=True).report.ok


def test_a_copy_that_runs_out_of_room_leaves_nothing(published, tmp_path):
    (published / "z.bin").write_bytes(bytes(3 * 10**6))
    words = ["fuse", published, "-o", tmp_path / "out", "--no-verify"]
    done = command(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2 * 10**6,) * 2))
    assert done.returncode == 1 and "Check the free space" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_the_input_is_never_the_output_and_may_hold_it(published):
    before = contents(published)
    with pytest.raises(UsageError, match="part of the input"):
        gqa_fuser.fuse(published, published, force=True)
    for _ in range(2):
        gqa_fuser.fuse(published, published / "fused", QUICK, force=True)
    assert contents(published / "fused").keys() == before.keys() and contents(published).items() > before.items()


def test_a_snapshot_of_links_comes_out_as_files(pair, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in pair.iterdir():
        (snapshot / path.name).symlink_to(path)
    (snapshot / "loop").symlink_to(snapshot)
    gqa_fuser.fuse(snapshot, out := tmp_path / "out", QUICK)
    assert changed(pair, out) == ["decode.onnx", "prefill.onnx"] and not any(p.is_symlink() for p in out.iterdir())


def test_a_role_is_for_the_graphs_that_have_the_input(published):
    assert gqa_fuser.inspect(published, Options(roles={"position_ids": "positions"})).ok
    with pytest.raises(UsageError, match="no input of any graph"):
        gqa_fuser.inspect(published, Options(roles={"places": "positions"}))


def test_an_output_folder_that_holds_the_inputs_data_is_refused(tmp_path):
    (tmp_path / "in/weights").mkdir(parents=True)
    save_external(onnx.load(fixture("optimum-llama")), tmp_path / "in/a.onnx", "weights/a.onnx_data")
    shutil.copy(tmp_path / "in/a.onnx", tmp_path / "in/b.onnx")
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="part of the input"):
        gqa_fuser.fuse(tmp_path / "in", tmp_path / "in/weights", QUICK, force=True)
    assert contents(tmp_path) == before


def test_a_renamed_graph_does_not_take_the_data_file_of_another(tmp_path):
    save_external(onnx.load(fixture("optimum-llama")), tmp_path / "in/base.onnx", "model.onnx_data")
    model = onnx.load(fixture("optimum-mistral"))
    onnx.save(model, tmp_path / "in/model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    gqa_fuser.fuse(tmp_path / "in", tmp_path / "out", QUICK)
    assert gqa_fuser.verify(tmp_path / "in", tmp_path / "out").ok


def test_a_link_to_nothing_is_named(pair, tmp_path):
    (pair / "tokenizer.json").symlink_to("missing")
    with pytest.raises(InputError, match=r"tokenizer\.json is a link to a file that does not exist"):
        gqa_fuser.fuse(pair, tmp_path / "out", QUICK)
