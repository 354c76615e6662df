"""What `bench` times of a package: its main decoders, each with the graphs that a caller would load beside it."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from gqa_fuser.errors import GqaFuserError
from gqa_fuser.files.read import load
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts.dtypes import split_name
from gqa_fuser.package.package import Package
from gqa_fuser.verification.timing import Contender


def contenders(package: Package) -> list[Contender]:
    decoders = [load(source) for source in package.main_decoders()]
    if package.folder is None:
        return [Contender(decoder) for decoder in decoders]
    paths = [package.folder.root / name for name in package.folder.graphs]
    return [Contender(decoder, _beside(decoder.path, paths) if decoder.path else ()) for decoder in decoders]


def _beside(decoder: Path, paths: list[Path]) -> list[Model]:
    """The other graphs of the decoder's own folder. Of one in several precisions, that in the decoder's."""
    own_stem, own_dtype = split_name(decoder.name)
    by_stem: dict[str, Path] = {}
    for path in (each for each in paths if each.parent.samefile(decoder.parent)):
        stem, dtype = split_name(path.name)
        if stem != own_stem and (stem not in by_stem or dtype == own_dtype):
            by_stem[stem] = path
    models = []
    for path in by_stem.values():
        with suppress(GqaFuserError):  # --only may have left it out for that reason
            models.append(load(path))
    return models
