"""The models that releases of gqa-fuser wrote, which fixtures/released stores without their originals' weights."""

import functools
import hashlib
import json
import lzma
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx

from support import FIXTURES, all_nodes, fixture

GENAI_CONFIG = "genai_config.json"
_SHARED_BYTES = 256  # a smaller tensor is not worth a reference
_REFERENCE = "sha256 in the original"


@dataclass(frozen=True)
class Released:
    """An entry of a release's models.json. `original` is a folder of fixtures/."""

    stored: Path
    original: str
    options: dict
    report: dict
    genai_config: dict | None = None

    @functools.cached_property
    def path(self):
        """The model as it was written, with its config files if it was written for onnxruntime-genai."""
        folder = Path(tempfile.mkdtemp(dir=_scratch().name))
        onnx.save(restore(self.stored, fixture(self.original)), folder / "model.onnx")
        if self.genai_config:
            shutil.copy(fixture(self.original).with_name("config.json"), folder)
            (folder / GENAI_CONFIG).write_text(json.dumps(self.genai_config))
        return folder / "model.onnx"


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


RELEASED = {
    f"{listing.parent.name}-{name}": Released(listing.with_name(f"{name}.onnx.xz"), **entry)
    for listing in sorted(FIXTURES.glob("released/*/models.json"))
    for name, entry in json.loads(listing.read_text()).items()
}


def store(written, original, stored):
    """Compress a model, with a hash in place of the data of each tensor that its original has too."""
    model = onnx.load(written)
    known = _data_by_hash(original)
    for tensor in _tensors(model):
        digest = hashlib.sha256(tensor.raw_data).hexdigest()
        if digest in known:
            tensor.ClearField("raw_data")
            tensor.external_data.add(key=_REFERENCE, value=digest)
    stored.write_bytes(lzma.compress(model.SerializeToString()))
    assert restore(stored, original) == onnx.load(written)


def restore(stored, original):
    model = onnx.load_from_string(lzma.decompress(stored.read_bytes()))
    known = _data_by_hash(original)
    for tensor in _tensors(model):
        if tensor.external_data:
            tensor.raw_data = known[tensor.external_data.pop().value]
    return model


def _data_by_hash(path):
    data = (tensor.raw_data for tensor in _tensors(onnx.load(path)))
    return {hashlib.sha256(each).hexdigest(): each for each in data if len(each) >= _SHARED_BYTES}


def _tensors(model):
    yield from model.graph.initializer
    for node in all_nodes(model.graph):
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.g.initializer)
