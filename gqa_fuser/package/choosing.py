"""Which graphs of a folder are its decoders, and what the user's options mean for each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gqa_fuser.analysis.derive import derive
from gqa_fuser.analysis.signature import Signature
from gqa_fuser.errors import GqaFuserError, InputError, UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.folder import Folder, listing
from gqa_fuser.files.locate import top_models
from gqa_fuser.files.read import load
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts.genai.files import is_named_decoder

Rank = tuple[bool, ...]


@contextmanager
def naming(graph: str) -> Iterator[None]:
    """An error says which graph it is about."""
    try:
        yield
    except GqaFuserError as error:
        advice = " To go on without this graph, choose the others with --only." if type(error) is InputError else ""
        raise type(error)(f"{graph}: {error}{advice}") from error


def rank(signature: Signature, path: Path) -> Rank:
    """How well a graph stands for its folder: a decoder that takes a whole generation is best."""
    return is_named_decoder(Config.beside(path), path), bool(signature.caches), signature.branch is not None


def decoders_of(folder: Folder) -> list[Path]:
    """Those of the best rank, such as one decoder in each precision."""
    ranks = {}
    for name in folder.selected:
        with naming(name):
            signature = derive(load(folder.root / name)).signature
        if signature.tokens:
            ranks[folder.root / name] = rank(signature, folder.root / name)
    if not ranks:
        raise InputError(f"No graph of {folder.root} takes a batch of tokens or embeddings. Give a decoder.")
    return [path for path, own in ranks.items() if own == max(ranks.values())]


def one_for_genai(folder: Folder) -> Folder | Path:
    """A new genai folder has one graph. The model builder's folders say themselves which is the decoder."""
    paths = [folder.root / name for name in folder.selected]
    if any(is_named_decoder(Config.beside(path), path) for path in paths):
        return folder
    top = top_models(folder.root)
    if len(top) == 1 and top[0] in paths:
        return top[0]
    if len(paths) > 1:
        raise UsageError(
            f"--layout genai writes one decoder, and {folder.root} holds several graphs: {listing(folder.selected)}. "
            "Choose one with --only, or leave --layout out."
        )
    return paths[0]


class Roles:
    """Each stated role is for the graphs that have that input."""

    def __init__(self, stated: Mapping[str, str]) -> None:
        self._stated = stated
        self._used: set[str] = set()

    def of(self, model: Model) -> dict[str, str]:
        inputs = {value.name for value in model.proto.graph.input}
        own = {name: role for name, role in self._stated.items() if name in inputs}
        self._used.update(own)
        return own

    def require_all_used(self) -> None:
        for name in sorted(self._stated.keys() - self._used):
            raise UsageError(f"--role names '{name}', which is no input of any graph. `inspect` shows the inputs.")
