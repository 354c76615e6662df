"""Write a package: one graph with its side files, or a folder with some graphs anew and a copy of everything else."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gqa_fuser.errors import UsageError
from gqa_fuser.files import write
from gqa_fuser.files.config import Config
from gqa_fuser.files.destination import Claim, Destination
from gqa_fuser.files.folder import Folder
from gqa_fuser.files.locate import export_folder
from gqa_fuser.files.read import load
from gqa_fuser.files.serialize import chunk_names, needs_data_file
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts import plain, transformers_js
from gqa_fuser.options import Progress
from gqa_fuser.package.package import Package, naming


@contextmanager
def writing(package: Package, output: Path | None, force: bool, for_the_web: bool = False) -> Iterator[Writer | None]:
    """Nothing appears until `finish`. With `for_the_web`, a folder's graphs move to where transformers.js looks."""
    folder = package.folder
    if output is None or folder is None:
        yield SingleWriter(output, force) if output else None
        return
    inputs = {*folder.files, *(name for names in folder.data.values() for name in names)}
    claim = Claim(output, True, folder.files, [folder.root / name for name in sorted(inputs)])
    with write.staged(claim, force) as stage:
        yield FolderWriter(folder, output, stage, for_the_web)


class SingleWriter:
    """Writes a package of one. Its layout decides the names of the files."""

    def __init__(self, output: Path, force: bool) -> None:
        self._output = output
        self._force = force
        self.is_folder = not plain.is_file_name(output)

    def check_early(self, original: Model) -> None:
        """Raise before the work is done, if the output is known to be taken."""
        plain.plain(original, self._output, Config()).claim(original).check(self._force)

    def target(self, graph: str) -> tuple[Path, str | None]:
        """The output to lay the graph out in, and the name that it has to keep there, if any."""
        return self._output, None

    def put(self, graph: str, model: Model, destination: Destination) -> None:
        self._pending = model, destination

    def finish(self, progress: Progress | None = None) -> str | None:
        """Put the output in place, and return the report's `folder`."""
        write.save(*self._pending, self._force)
        return None


class FolderWriter:
    """Writes a folder again under the same names. Its methods mean what those of `SingleWriter` do."""

    is_folder = True

    def __init__(self, folder: Folder, output: Path, stage: write.Stage, moves: bool) -> None:
        self._folder = folder
        self._output = output
        self._stage = stage
        self._moves = moves
        self._configs: dict[str, dict[str, bytes]] = {}  # for each graph that is written anew, its edited files
        self._half_caches: set[str] = set()  # the graphs whose caches the layout announces as float16
        self._require_a_place_for_each()

    def check_early(self, original: Model) -> None:
        """The whole folder was checked when its stage was made."""

    def target(self, graph: str) -> tuple[Path, str | None]:
        home = self._home(graph)
        return self._output / home, graph.removeprefix(home)

    def _require_a_place_for_each(self) -> None:
        graphs = self._folder.graphs
        for graph in graphs:
            if self._place(graph) != graph and self._place(graph) in graphs:
                raise UsageError(f"{graph} would take the place of {self._place(graph)}. Rename or remove one of them.")

    def _home(self, graph: str) -> str:
        """The subfolder that has the graph's config files, with a slash at its end if it is not the root."""
        folder = export_folder(self._folder.root / graph)
        root = self._folder.root.absolute()
        return f"{folder.relative_to(root).as_posix()}/" if root in folder.parents else ""

    def _place(self, graph: str) -> str:
        if not self._moves:
            return graph
        home = self._home(graph)
        return home + transformers_js.in_model_folder(graph.removeprefix(home))

    def is_for_the_web(self, graph: str) -> bool:
        """True if transformers.js is to load the graph: the layout asks for that, or it loads the input's folder."""
        config = f"{self._home(graph)}{transformers_js.CONFIG_NAME}"
        entries = Config.beside(self._folder.root / graph).entries
        return config in self._folder.files and (self._moves or transformers_js.SECTION in entries)

    def put(self, graph: str, model: Model, destination: Destination | None = None) -> None:
        """Only the edited configs are taken from `destination`, since all other side files are copied anyway."""
        place = self._place(graph)
        if self.is_for_the_web(graph):
            self._stage.add_model(place, model, transformers_js.data_name(place, model), transformers_js.CHUNK_BYTES)
        else:
            self._stage.add_model(place, model, self._data_name(graph, model))
        extras = destination.extras if destination else {}
        configs = {name: content for name, content in extras.items() if isinstance(content, bytes)}
        self._configs[graph] = {self._home(graph) + name: content for name, content in configs.items()}
        if transformers_js.CONFIG_NAME in configs and transformers_js.has_half_caches(
            json.loads(configs[transformers_js.CONFIG_NAME])
        ):
            self._half_caches.add(graph)

    def withdraw(self, graph: str) -> None:
        """Take back a graph that was put, so that the original is copied instead."""
        self._stage.drop_model(self._place(graph))
        del self._configs[graph]

    def _data_name(self, graph: str, model: Model) -> str | None:
        """The name of the graph's data file. One that lies beside the graph, and is its alone, keeps its name."""
        if not needs_data_file(model):
            return None
        data = self._folder.data
        others = {name for other, names in data.items() if other != graph for name in names}
        others |= {f"{other}_data" for other in data if other != graph}
        own = [name for name in data[graph] - others if posixpath.dirname(name) == posixpath.dirname(graph)]
        return own[0] if len(own) == len(data[graph]) == 1 else f"{graph}_data"

    def finish(self, progress: Progress | None = None) -> str | None:
        if progress:
            progress("Writing", 0, 1)
        while graph := next(filter(self._needs_other_data_files, self._copied), None):
            with naming(graph):
                self.put(graph, load(self._folder.root / graph))
        edited = {name: content for configs in self._configs.values() for name, content in configs.items()}
        edited |= self._counted_configs()
        written = set(self._stage.names)
        for place, source in (self._copies() | edited).items():
            if place not in written:
                self._stage.add(place, source)
        self._stage.commit()
        return str(self._output)

    @property
    def _copied(self) -> list[str]:
        return [graph for graph in self._folder.graphs if graph not in self._configs]

    def _needs_other_data_files(self, graph: str) -> bool:
        """Whether a rewritten graph has taken the name of its data, or a browser could not load that."""
        data = self._folder.data[graph]
        if not data.isdisjoint(self._stage.names):
            return True
        if not data or not self._moves:
            return False
        sizes = [path.stat().st_size for path in map(self._folder.root.joinpath, data) if path.is_file()]
        is_small = max(sizes, default=0) <= transformers_js.CHUNK_BYTES
        return not is_small or data != set(chunk_names(f"{graph}_data", len(data)))

    def _copies(self) -> dict[str, Path | bytes]:
        """The files to copy, by their names in the output: all but the rewritten graphs and their own data."""
        folder = self._folder
        graphs_and_data = {*folder.graphs, *(name for names in folder.data.values() for name in names)}
        copies: dict[str, Path | bytes] = {
            name: folder.root / name for name in folder.files if name not in graphs_and_data
        }
        for graph in self._copied:
            place = self._place(graph)
            for name in sorted(folder.data[graph]):
                if name.split("/")[0] != ".." and not posixpath.isabs(name) and (folder.root / name).exists():
                    copies[name if place == graph else place + name.removeprefix(graph)] = folder.root / name
            copies[place] = folder.root / graph
        return copies

    def _counted_configs(self) -> dict[str, bytes]:
        """Each config.json that transformers.js reads, with every graph's number of data files."""
        by_home: dict[str, list[str]] = {}
        for graph in filter(self.is_for_the_web, self._folder.graphs):
            by_home.setdefault(self._home(graph), []).append(graph)
        configs = {}
        for home, graphs in by_home.items():
            counts = transformers_js.counts_in(self._output / home)
            counts |= {posixpath.basename(graph): self._data_count(graph) for graph in graphs}
            content = transformers_js.require_config(Config.beside(self._folder.root / graphs[0]))
            if not self._half_caches.isdisjoint(graphs):
                content = transformers_js.with_half_caches(content)
            configs[home + transformers_js.CONFIG_NAME] = transformers_js.with_counts(content, counts)
        return configs

    def _data_count(self, graph: str) -> int:
        return len(self._stage.data_files.get(self._place(graph), self._folder.data[graph]))


Writer = SingleWriter | FolderWriter
