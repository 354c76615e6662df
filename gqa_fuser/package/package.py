"""The graphs that a command works on: those of a folder, or a single model as a package of one."""

from __future__ import annotations

import gc
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import onnx

from gqa_fuser.analysis.derive import derive
from gqa_fuser.analysis.signature import Signature
from gqa_fuser.errors import GqaFuserError, InputError, UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.folder import Folder, has_other_parts, listing
from gqa_fuser.files.locate import find_model, is_model_name, top_models
from gqa_fuser.files.read import Source, load
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts.genai.existing_config import is_named_decoder
from gqa_fuser.layouts.genai.speech.export import SpeechExport, find_speech
from gqa_fuser.options import Progress

Rank = tuple[bool, ...]


@dataclass(frozen=True)
class Package:
    sources: Mapping[str, Source]  # the graphs to work on, by their names in a report
    folder: Folder | None = None  # None for a package of one, whose neighbours on disk are no part of it
    omitted: Mapping[str, str] = field(default_factory=dict)  # the folder's graphs that the output lacks, and why

    @staticmethod
    def of_one(source: Source) -> Package:
        return Package({"" if isinstance(source, onnx.ModelProto) else Path(source).name: source})

    @staticmethod
    def of_folder(folder: Folder, names: Sequence[str]) -> Package:
        return Package({name: folder.root / name for name in names}, folder)

    @property
    def first(self) -> Source:
        return next(iter(self.sources.values()))

    def load(self, name: str) -> Model:
        return load(self.sources[name])

    @contextmanager
    def working_on(self, name: str) -> Iterator[None]:
        """In a folder, free the last graph's analysis, and put this graph's name in front of any error."""
        if self.folder is None:
            yield
            return
        gc.collect()  # an analysis is full of cycles
        with naming(name):
            yield

    def progress_of(self, name: str, progress: Progress) -> Progress:
        if self.folder is None:
            return progress
        return lambda stage, done, total: progress(f"{name}: {stage}", done, total)

    def main_decoders(self) -> list[Source]:
        """The graphs of the best rank, such as one decoder in each precision."""
        if self.folder is None:
            return [self.first]
        ranks = {}
        for name in self.sources:
            with naming(name):
                signature = derive(self.load(name)).signature
            if signature.tokens:
                ranks[name] = rank(signature, self.folder.root / name)
        if not ranks:
            raise InputError(f"No graph of {self.folder.root} takes a batch of tokens or embeddings. Give a decoder.")
        return [self.sources[name] for name, own in ranks.items() if own == max(ranks.values())]

    def for_genai(self) -> Package | SpeechExport:
        """What `--layout genai` writes: one graph or a speech model, unless a genai config names the decoder."""
        if self.folder is None:
            return self
        paths = [self.folder.root / name for name in self.sources]
        if any(is_named_decoder(Config.beside(path), path) for path in paths):
            return self
        top = top_models(self.folder.root)
        if len(top) == 1 and top[0] in paths:
            return Package.of_one(top[0])
        if len(paths) > 1:
            if speech := find_speech(dict(zip(self.sources, paths, strict=True))):
                return speech
            raise UsageError(
                f"--layout genai writes one decoder, and {self.folder.root} holds several graphs: "
                f"{listing(list(self.sources))}. Choose one with --only, or leave --layout out."
            )
        return Package.of_one(self.first)


def open_package(source: Source, only: Sequence[str], output: Path | None = None) -> Package:
    """The package to write to `output`. An output that is a file takes a package of one."""
    is_file = output is not None and is_model_name(output)
    package = find_package(source, only, None if is_file else output, is_one_wanted=is_file)
    if package.folder is None or not is_file:
        return package
    if len(package.sources) > 1:
        raise UsageError(
            f"{package.folder.root} holds several models: {listing(list(package.sources))}. Give a folder as the "
            "output, or choose one with --only."
        )
    return Package.of_one(package.first)


def find_package(source: Source, only: Sequence[str], apart: Path | None, is_one_wanted: bool) -> Package:
    """`apart` is left out even if it lies in the folder. With `is_one_wanted`, so are the subfolders of one model."""
    if not isinstance(source, str | os.PathLike):
        if only:
            raise UsageError("--only chooses among the graphs of a folder, and the model is not a path.")
        return Package.of_one(source)
    path = Path(source)
    try:
        if path.is_dir():
            return _find_in(path, only, apart, is_one_wanted)
        _select([find_model(path).name], only, path)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}. Check the path.") from error
    return Package.of_one(path)


def _find_in(root: Path, only: Sequence[str], apart: Path | None, is_one_wanted: bool) -> Package:
    top = top_models(root)
    if len(top) == 1 and not only and (is_one_wanted or not has_other_parts(root, top[0], apart)):
        return Package.of_one(top[0])
    folder = Folder.at(root, apart)
    if not folder.graphs:
        return Package.of_one(root)  # loading it says what the folder holds instead
    selected = _select(folder.graphs, only, root)
    return Package.of_one(root / selected[0]) if len(folder.graphs) == 1 else Package.of_folder(folder, selected)


def _select(graphs: Sequence[str], only: Sequence[str], source: Path) -> list[str]:
    def matches(graph: str, pattern: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for name in (graph, posixpath.basename(graph)))

    for pattern in only:
        if not any(matches(graph, pattern) for graph in graphs):
            raise UsageError(f"--only {pattern} matches no graph of {source}. It has: {listing(graphs)}.")
    return [graph for graph in graphs if not only or any(matches(graph, pattern) for pattern in only)]


@contextmanager
def naming(graph: str) -> Iterator[None]:
    """Put the graph's name in front of any error."""
    try:
        yield
    except GqaFuserError as error:
        advice = " To go on without this graph, choose the others with --only." if type(error) is InputError else ""
        kind = UsageError if isinstance(error, UsageError) else type(error)  # a subclass may word its own message
        raise kind(f"{graph}: {error}{advice}") from error


def rank(signature: Signature, path: Path | None) -> Rank:
    """How well a graph stands for its folder. A decoder that takes a whole generation is best."""
    return is_named_decoder(Config.beside(path), path), bool(signature.caches), signature.branch is not None


class StatedRoles:
    """Hands each role that the user stated to the graphs that have that input. A single graph has to take all."""

    def __init__(self, stated: Mapping[str, str], package: Package) -> None:
        self._stated = stated
        self._is_single = package.folder is None
        self._used: set[str] = set()

    def of(self, model: Model) -> Mapping[str, str]:
        own = self._stated if self._is_single else roles_for(model, self._stated)
        self._used.update(own)
        return own

    def require_all_used(self) -> None:
        for name in sorted(self._stated.keys() - self._used):
            raise UsageError(f"--role names '{name}', which is no input of any graph. `inspect` shows the inputs.")


def roles_for(model: Model, stated: Mapping[str, str]) -> dict[str, str]:
    inputs = {value.name for value in model.proto.graph.input}
    return {name: role for name, role in stated.items() if name in inputs}
