"""`--precision` on a package: which graphs it starts from, which files it makes of each, and what they are called."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gqa_fuser.errors import UsageError
from gqa_fuser.files.config import Config
from gqa_fuser.files.folder import Folder
from gqa_fuser.files.locate import export_folder, is_model_name
from gqa_fuser.files.read import Source
from gqa_fuser.ir.settings import Settings
from gqa_fuser.layouts import transformers_js, web_configs
from gqa_fuser.layouts.dtypes import DTYPES, FP32, Dtype, split_name
from gqa_fuser.layouts.genai.json_values import CONFIG as GENAI_CONFIG
from gqa_fuser.options import Options, Precision
from gqa_fuser.package.package import Package

# What `--precision all` writes after float32, and whether the rest of each becomes float16. The first needs the
# calibration, so that the exact model is loaded once for that and for the reference of the loss.
_LOSSY_FILES: tuple[tuple[Precision, bool], ...] = (("int4", False), ("int4", True), ("int8", False), ("fp16", True))


def variants(settings: Settings) -> Iterator[Settings]:
    """The settings for each file to write of a graph."""
    options = settings.options
    if options.precision != "all":
        yield settings
        return
    exact = replace(options, precision=None, block_size=None, exclude=(), calibration=None)
    yield replace(settings, options=exact)
    for precision, is_half in _LOSSY_FILES:
        block_size = options.block_size if precision == "int4" else None
        lossy = replace(options, precision=precision, block_size=block_size)
        yield replace(settings, options=lossy, becomes_half=is_half)


def require_fit(settings: Settings, own: Dtype) -> None:
    if settings.options.precision == "all" and own is not FP32:
        raise UsageError(
            f"--precision all starts from float32, and the model is {own.name}. Export it in float32, or name one "
            "precision."
        )


def as_published(package: Package, source: Source, output: Path | None, options: Options) -> Package:
    """A folder for transformers.js stays one when it is given a precision, even if it has only one graph."""
    graph = package.first
    if package.folder or options.layout or not options.precision or output is None or is_model_name(output):
        return package
    if not isinstance(source, str | os.PathLike) or not os.path.isdir(source) or not isinstance(graph, Path):
        return package
    if not is_in_a_web_folder(graph) or web_configs.SECTION not in Config.beside(graph).entries:
        return package
    return Package.of_folder(Folder.at(Path(source), output), [graph.relative_to(source).as_posix()])


def is_in_a_web_folder(path: Path) -> bool:
    """True if the graph lies where transformers.js looks: in `onnx`, below config.json."""
    home = export_folder(path)
    return home != path.absolute().parent and (home / transformers_js.CONFIG_NAME).exists() and not _is_for_genai(path)


def _is_for_genai(path: Path) -> bool:
    return (export_folder(path) / GENAI_CONFIG).exists()


def names_its_dtype(folder: Folder, graph: str, options: Options) -> bool:
    """True if the graph's file is named after the precision that it is given.

    In any other folder, such as optimum's or genai's, a consumer finds each graph only under the name that it has.
    """
    path = folder.root / graph
    if not options.precision:
        return False
    if _is_for_the_web(path, options):
        return True
    return not _is_for_genai(path) and any(split_name(other)[1] is not FP32 for other in _beside(graph, folder.graphs))


def _is_for_the_web(path: Path, options: Options) -> bool:
    return options.layout == transformers_js.NAME or is_in_a_web_folder(path)


def with_dtype(graph: str, dtype: Dtype) -> str:
    return posixpath.join(posixpath.dirname(graph), f"{split_name(graph)[0]}{dtype.suffix}.onnx")


def without_spare_graphs(package: Package, options: Options) -> Package:
    """Omit the chosen graphs from which no file is made: those that have a better source, and those never loaded."""
    folder = package.folder
    if folder is None:
        return package
    chosen = list(package.sources)
    omitted = {}
    for graph in (each for each in chosen if names_its_dtype(folder, each, options)):
        stem, _ = split_name(graph)
        precisions = [other for other in _beside(graph, chosen) if split_name(other)[0] == stem]
        best = min(precisions, key=lambda name: DTYPES.index(split_name(name)[1]))
        stems = {split_name(other)[0] for other in _beside(graph, chosen)}
        loaded = transformers_js.loaded_in_place_of(stem, stems)
        if loaded and not options.only and _is_for_the_web(folder.root / graph, options):
            omitted[graph] = f"transformers.js loads {loaded}"
        elif graph != best:
            omitted[graph] = f"--precision starts from {posixpath.basename(best)}"
    sources = {name: source for name, source in package.sources.items() if name not in omitted}
    return replace(package, sources=sources, omitted=omitted)


def _beside(graph: str, graphs: list[str]) -> list[str]:
    """The graphs in the same subfolder, this one included."""
    return [other for other in graphs if posixpath.dirname(other) == posixpath.dirname(graph)]
