"""Write a folder again under the same names: some graphs anew, and a copy of everything else."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gqa_fuser.errors import UsageError
from gqa_fuser.files import write
from gqa_fuser.files.config import Config
from gqa_fuser.files.destination import Claim
from gqa_fuser.files.folder import Folder
from gqa_fuser.files.locate import export_folder
from gqa_fuser.files.read import load
from gqa_fuser.files.serialize import chunk_names, needs_data_file
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts import transformers_js, web_config
from gqa_fuser.package.choosing import naming


@contextmanager
def writing(folder: Folder, output: Path, force: bool, for_the_web: bool = False) -> Iterator[FolderWriter]:
    """Nothing appears until `finish`. With `for_the_web`, the graphs move to where transformers.js looks for them."""
    inputs = {*folder.files, *(name for names in folder.data.values() for name in names)}
    claim = Claim(output, True, folder.files, [folder.root / name for name in sorted(inputs)])
    with write.staged(claim, force) as stage:
        yield FolderWriter(folder, output, stage, for_the_web)


class FolderWriter:
    def __init__(self, folder: Folder, output: Path, stage: write.Stage, moves: bool) -> None:
        self._folder = folder
        self._output = output
        self._stage = stage
        self._moves = moves
        self._configs: dict[str, dict[str, bytes]] = {}  # by a graph, the files that were edited for it
        self._half_caches: set[str] = set()  # the graphs whose caches the layout announces as float16
        self._require_a_place_for_each()

    def _require_a_place_for_each(self) -> None:
        graphs = self._folder.graphs
        for graph in graphs:
            if self.place(graph) != graph and self.place(graph) in graphs:
                raise UsageError(f"{graph} would take the place of {self.place(graph)}. Rename or remove one of them.")

    def home(self, graph: str) -> str:
        """The subfolder that has the graph's config files, with a slash at its end if it is not the root."""
        folder = export_folder(self._folder.root / graph)
        root = self._folder.root.absolute()
        return f"{folder.relative_to(root).as_posix()}/" if root in folder.parents else ""

    def place(self, graph: str) -> str:
        if not self._moves:
            return graph
        home = self.home(graph)
        return home + transformers_js.in_model_folder(graph.removeprefix(home))

    def is_for_the_web(self, graph: str) -> bool:
        """A folder that transformers.js loads has to stay one, with or without the layout."""
        config = f"{self.home(graph)}{web_config.NAME}"
        entries = Config.beside(self._folder.root / graph).entries
        return config in self._folder.files and (self._moves or web_config.SECTION in entries)

    def put(self, graph: str, model: Model, configs: dict[str, bytes] | None = None) -> None:
        """`configs` are by their names in the graph's home."""
        place = self.place(graph)
        if self.is_for_the_web(graph):
            self._stage.add_model(place, model, transformers_js.data_name(place, model), transformers_js.CHUNK_BYTES)
        else:
            self._stage.add_model(place, model, self._data_name(graph, model))
        configs = configs or {}
        self._configs[graph] = {self.home(graph) + name: content for name, content in configs.items()}
        if web_config.NAME in configs and web_config.has_half_caches(json.loads(configs[web_config.NAME])):
            self._half_caches.add(graph)

    def withdraw(self, graph: str) -> None:
        """It is copied after all."""
        self._stage.drop_model(self.place(graph))
        del self._configs[graph]

    def _data_name(self, graph: str, model: Model) -> str | None:
        """A data file that lies beside the graph, and is that graph's alone, keeps its name."""
        if not needs_data_file(model):
            return None
        data = self._folder.data
        others = {name for other, names in data.items() if other != graph for name in names}
        others |= {f"{other}_data" for other in data if other != graph}
        own = [name for name in data[graph] - others if posixpath.dirname(name) == posixpath.dirname(graph)]
        return own[0] if len(own) == len(data[graph]) == 1 else f"{graph}_data"

    def finish(self) -> None:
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
        """By its place, each file that is not a rewritten graph or data of such graphs alone."""
        folder = self._folder
        graphs_and_data = {*folder.graphs, *(name for names in folder.data.values() for name in names)}
        copies: dict[str, Path | bytes] = {
            name: folder.root / name for name in folder.files if name not in graphs_and_data
        }
        for graph in self._copied:
            place = self.place(graph)
            for name in sorted(folder.data[graph]):
                if name.split("/")[0] != ".." and not posixpath.isabs(name) and (folder.root / name).exists():
                    copies[name if place == graph else place + name.removeprefix(graph)] = folder.root / name
            copies[place] = folder.root / graph
        return copies

    def _counted_configs(self) -> dict[str, bytes]:
        """Each config.json that transformers.js reads, with every graph's number of data files."""
        by_home: dict[str, list[str]] = {}
        for graph in filter(self.is_for_the_web, self._folder.graphs):
            by_home.setdefault(self.home(graph), []).append(graph)
        configs = {}
        for home, graphs in by_home.items():
            counts = web_config.counts_in(self._output / home)
            counts |= {posixpath.basename(graph): self._data_count(graph) for graph in graphs}
            content = transformers_js.require_config(Config.beside(self._folder.root / graphs[0]))
            if not self._half_caches.isdisjoint(graphs):
                content = web_config.with_half_caches(content)
            configs[home + web_config.NAME] = web_config.with_counts(content, counts)
        return configs

    def _data_count(self, graph: str) -> int:
        return len(self._stage.data_files.get(self.place(graph), self._folder.data[graph]))
