"""The user's own inputs in an .npz file, for `--calibration` and for `verify --prompts`."""

import io
import pickle
import shutil
import zipfile

import numpy as np
import pytest
from support import fixture, folder_fixture
from support.genai import copy_of
from support.partners import embedder, normal, text_encoder, tower, with_graphs, with_tokenizer

import gqa_fuser
from gqa_fuser import InputError, Options, UsageError
from gqa_fuser.analysis.derive import derive
from gqa_fuser.files.config import Config
from gqa_fuser.files.read import load
from gqa_fuser.verification.samples import given
from gqa_fuser.verification.samples.sampler import Sampler

LLAMA = fixture("optimum-llama")
IDS = np.arange(3, 83).reshape(8, 10)
PIXELS = normal(4, 3, 8, 8)


def npz(folder, **arrays):
    np.savez(path := folder / "inputs.npz", **arrays)
    return path


def sampler_of(model, path):
    return Sampler(derive(load(model)), Config.beside(model), path, lambda *progress: None)


@pytest.fixture
def captioner(tmp_path):
    """Whisper's decoders behind a tower."""
    shutil.copytree(folder_fixture("optimum-whisper"), folder := tmp_path / "in")
    facts = derive(load(folder / "decoder_model.onnx"))
    return with_graphs(folder, encoder_model=tower(facts[facts.index.main.tensors["encoder_hidden_states"]].dims[2]))


def test_the_last_quarter_of_the_rows_is_for_the_loss_and_padding_is_left_out(tmp_path):
    mask = np.ones_like(IDS)
    mask[0, :4] = mask[7, 7:] = 0
    sampler = sampler_of(LLAMA, npz(tmp_path, input_ids=IDS.astype(np.uint16), attention_mask=mask.astype(bool)))
    rows = [batch.tokens[0].tolist() for batch in sampler.calibration().batches]
    assert rows == [IDS[0, 4:].tolist(), *IDS[1:6].tolist()]
    assert [batch.tokens[0].tolist() for batch in sampler.reference().samples.batches] == [
        IDS[6].tolist(),
        IDS[7, :7].tolist(),
    ]


def test_ids_calibrate_weights_and_a_cache_and_verify_takes_all(tmp_path):
    path = npz(tmp_path, input_ids=IDS, attention_mask=np.tril(np.ones_like(IDS), 3), position_ids=IDS % 10)
    options = Options(precision="int4", kv_cache="int8", calibration=path)
    loss = gqa_fuser.fuse(LLAMA, out := tmp_path / "out.onnx", options).report.loss
    assert (loss.text, loss.tokens, loss.made_up) == ("given", 20, ())
    assert gqa_fuser.verify(LLAMA, out, lossy=True, prompts=path).loss.tokens == 59


def test_embeddings(tmp_path):
    model = fixture("dynamo-llama-embeds")
    facts = derive(load(model))
    embeddings = normal(1, 12, facts[facts.signature.tokens].dims[2])
    sampler = sampler_of(model, npz(tmp_path, inputs_embeds=embeddings))
    np.testing.assert_allclose(sampler.calibration().batches[0].tokens, embeddings, rtol=1e-6)
    assert sampler.reference().samples.made_up == ("noise",)  # the only row has served calibration
    assert gqa_fuser.verify(model, model, lossy=True, prompts=tmp_path / "inputs.npz").loss.tokens == 12


def test_an_encoders_inputs_reach_every_graph_of_the_folder(captioner, tmp_path):
    path = npz(tmp_path, pixel_values=PIXELS)
    (batch,) = sampler_of(captioner / "decoder_model.onnx", path).calibration().batches
    weight = normal(64, batch.given["encoder_hidden_states"].shape[2])
    np.testing.assert_allclose(batch.given["encoder_hidden_states"], PIXELS[:3].reshape(3, 3, 64) @ weight, atol=1e-4)
    report = gqa_fuser.fuse(captioner, tmp_path / "out", Options(precision="int8", calibration=path)).report
    losses = [graph.report.loss for graph in report.graphs]
    assert [(loss.text, loss.made_up) for loss in losses] == [("sampled", ())] * 3 + [("given", ())]


def test_ids_go_to_an_encoder_that_takes_them_and_otherwise_to_the_decoder(captioner, tmp_path):
    decoder = captioner / "decoder_model.onnx"
    (batch,) = sampler_of(decoder, npz(tmp_path, pixel_values=PIXELS, input_ids=IDS[:4])).calibration().batches
    assert (batch.tokens == IDS[:3]).all()
    with_graphs(captioner, encoder_model=text_encoder(batch.given["encoder_hidden_states"].shape[2]))
    samples = sampler_of(decoder, npz(tmp_path, input_ids=IDS)).calibration()
    assert samples.text == "sampled" and samples.batches[0].given["encoder_hidden_states"].shape[:2] == (6, 10)


def test_the_features_of_the_given_image_take_the_place_of_its_tokens(tmp_path):
    folder = copy_of("dynamo-llama-embeds", tmp_path / "in", config={"image_token_id": 4})
    facts = derive(load(folder / "model.onnx"))
    width = facts[facts.signature.tokens].dims[2]
    with_graphs(folder, embed_tokens=embedder(width), vision_encoder=tower(width))
    path = npz(tmp_path, input_ids=[[9, 4, 4, 4, 10, 11]] * 2, pixel_values=PIXELS[:2])
    sampler = sampler_of(folder / "model.onnx", path)
    (embeddings,) = sampler.calibration().batches[0].tokens
    np.testing.assert_allclose(embeddings[1:4], PIXELS[0].reshape(3, 64) @ normal(64, width), atol=1e-4)
    np.testing.assert_allclose(embeddings[4:], normal(128, width, spread=0.1)[10:12], atol=1e-6)
    loss = sampler.reference().loss(facts)
    assert (loss.tokens, loss.made_up) == (3, ())


def test_text_is_an_error_if_no_graph_takes_any(captioner, tmp_path):
    (text := tmp_path / "text.txt").write_text("Some words. " * 20)
    for name in ("encoder_model.onnx", "decoder_model.onnx"):
        with pytest.raises(UsageError, match="the model takes no text"):
            sampler_of(with_tokenizer(captioner) / name, text).calibration()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(tmp_path):
    trap = Trap(tmp_path / "sprung")
    path = npz(tmp_path, input_ids=np.array([trap]))
    with pytest.raises(InputError, match=r"'input_ids' in .* holds pickled Python objects"):
        sampler_of(LLAMA, path).calibration()
    path.write_bytes(pickle.dumps(trap))
    with pytest.raises(InputError, match=r"is not an \.npz file"):
        sampler_of(LLAMA, path).calibration()
    assert not trap.path.exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "holds no arrays"),
        ({"arr_0": IDS}, "'arr_0' in .* is no input of the model, .* input_ids"),
        ({"input_ids": IDS[0]}, r"has the shape \[10\], and the model takes \[any, any\]"),
        ({"input_ids": IDS[:0]}, r"is empty: its shape is \[0, 10\]"),
        ({"input_ids": IDS / 1}, "the model takes integers"),
        ({"input_ids": IDS.astype(str)}, "not real numbers"),
        ({"input_ids": IDS + 100}, "has the token 182, and the model takes 0 to 127"),
        ({"input_ids": -IDS}, "has the token -82"),
        ({"attention_mask": IDS > 0}, "but not 'input_ids'"),
        ({"input_ids": IDS, "attention_mask": IDS[:3]}, "differ in their number of rows"),
        ({"input_ids": IDS, "attention_mask": IDS[:, :3]}, r"and the tokens have \[8, 10\]"),
        ({"input_ids": IDS, "attention_mask": IDS > 20}, "a row that is all padding"),
        ({"input_ids": IDS, "past_key_values.0.key": normal(8, 2, 1, 16)}, "follows from the others"),
        ({"pixel_values": PIXELS[..., :4]}, r"has the shape \[4, 3, 8, 4\], and the model takes \[any, 3, 8, 8\]"),
        ({"pixel_values": PIXELS.astype(np.uint8)}, "has the type uint8, and the model takes floats"),
        ({"pixel_values": PIXELS * np.nan}, "NaN or infinity"),
        ({"pixel_values": PIXELS * 1e300}, "too large for float32"),
    ],
)
def test_arrays_that_the_model_cannot_take(arrays, message, tmp_path):
    model = with_graphs(tmp_path, model=tower(32)) / "model.onnx" if "pixel_values" in arrays else LLAMA
    with pytest.raises(InputError, match=message):
        sampler_of(model, npz(tmp_path, **arrays)).calibration()


def as_npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


NPY = as_npy(IDS)
FILES = {
    "empty": (b"", r"not an \.npz file"),
    "one array": (NPY, r"not an \.npz file.*numpy\.savez"),
    "cut off": (zipped("input_ids.npy", NPY)[:-30], r"not an \.npz file"),
    "a checkpoint": (zipped("archive/data.pkl", b"."), "is not a NumPy array"),
    "short data": (zipped("input_ids.npy", NPY[:-8]), "is damaged"),
    "no header": (zipped("input_ids.npy", b"1,2,3"), "is damaged"),
    "a false shape": (
        zipped("input_ids.npy", NPY.replace(b"(8, 10), }" + b" " * 12, b"(8, 10" + b"0" * 12 + b"), }")),
        "is damaged",
    ),
    "too large": (zipped("input_ids.npy", bytes(2**21)), "holds over 1 MiB"),
}


@pytest.mark.parametrize(("content", "message"), FILES.values(), ids=FILES)
def test_malformed_files(content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(given, "_MOST_ARRAY_BYTES", 2**20)
    (path := tmp_path / "inputs.npz").write_bytes(content)
    with pytest.raises(InputError, match=message):
        sampler_of(LLAMA, path).calibration()


@pytest.mark.parametrize("precision", ["int4", "fp16"])
def test_the_message_reaches_the_user_and_nothing_is_written(precision, tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent\.npz"):
        gqa_fuser.fuse(LLAMA, tmp_path / "out", Options(precision=precision, calibration=tmp_path / "absent.npz"))
    assert not list(tmp_path.iterdir())
