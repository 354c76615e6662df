"""Write a package: one graph with its side files, or a folder with some graphs anew and a copy of everything else."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gqa_fuser.errors import UsageError
from gqa_fuser.files import write
from gqa_fuser.files.config import Config
from gqa_fuser.files.destination import Claim, Destination, data_names
from gqa_fuser.files.folder import Folder
from gqa_fuser.files.locate import export_folder
from gqa_fuser.files.read import load
from gqa_fuser.files.serialize import chunk_names, needs_data_file
from gqa_fuser.graph.model import Model
from gqa_fuser.layouts import plain, transformers_js, web_configs
from gqa_fuser.layouts.web_configs import WebConfigs, WebModel, has_half_caches
from gqa_fuser.options import Options, Progress
from gqa_fuser.package.package import Package, naming
from gqa_fuser.package.precisions import is_in_a_web_folder
from gqa_fuser.report import Dtypes


@dataclass
class Written:
    """What a writer has put in place."""

    models: dict[Path, str] = field(default_factory=dict)  # each model file, with the graph that it was made from
    dtypes: Dtypes | None = None
    warnings: list[str] = field(default_factory=list)


@contextmanager
def writing(
    package: Package, output: Path | None, force: bool, options: Options | None = None
) -> Iterator[Writer | None]:
    """Nothing appears until `finish`. The `options` of `fuse` may move a folder's graphs, or rename them."""
    folder = package.folder
    options = options or Options()
    if output is None or folder is None:
        yield SingleWriter(output, force, options.layout == transformers_js.NAME) if output else None
        return
    inputs = {*folder.files, *(name for names in folder.data.values() for name in names)}
    claim = Claim(output, True, folder.files, [folder.root / name for name in sorted(inputs)])
    with write.staged(claim, force) as stage:
        yield FolderWriter(folder, package.omitted, output, stage, options)


class SingleWriter:
    """Writes a package of one, in one precision or several. Its layout decides the names of the files."""

    def __init__(self, output: Path, force: bool, is_for_the_web: bool) -> None:
        self._output = output
        self._force = force
        self._is_for_the_web = is_for_the_web
        self._pending: list[tuple[Model, Destination]] = []
        self.is_folder = not plain.is_file_name(output)
        self.written = Written()

    def check_early(self, original: Model) -> None:
        """Raise before the work is done, if the output is known to be taken."""
        plain.plain(original, self._output, Config()).claim(original).check(self._force)

    def target(self, graph: str) -> tuple[Path, str | None]:
        """The output to lay the graph out in, and the name that it has to keep there, if any."""
        return self._output, None

    def put(self, graph: str, model: Model, destination: Destination) -> None:
        self._pending.append((model, destination))
        self.written.models[destination.path] = graph

    def finish(self, progress: Progress | None = None) -> str | None:
        """Put the output in place, and return the report's `folder`."""
        first, place = self._pending[0]
        files = dict(place.extras)
        stale: list[str] = []
        if self._is_for_the_web:
            models = [
                WebModel(own.model, len(data_names(model, own.data, own.chunk_bytes)), has_half_caches(model))
                for model, own in self._pending
            ]
            configs = web_configs.configs_for(models, Config.beside(first.path), self._output)
            files |= configs.files
            stale, self.written.dtypes, self.written.warnings = configs.stale, configs.dtypes, configs.warnings
        with write.staged(place.claim(first), self._force) as stage:
            for name, source in files.items():
                stage.add(name, source)
            for model, own in self._pending:
                stage.add_model(own.model, model, own.data, own.chunk_bytes)
            stage.commit(stale)
        return None


class FolderWriter:
    """Writes a folder again, with some graphs anew. Its methods mean what those of `SingleWriter` do."""

    is_folder = True

    def __init__(
        self, folder: Folder, omitted: Collection[str], output: Path, stage: write.Stage, options: Options
    ) -> None:
        self._folder = folder
        self._graphs = [graph for graph in folder.graphs if graph not in omitted]
        self._output = output
        self._stage = stage
        self._options = options
        self._moves = options.layout == transformers_js.NAME
        self._sources: dict[str, str] = {}  # for each model that is written anew, the graph that it is made from
        self._configs: dict[str, dict[str, bytes]] = {}  # for each such graph, its edited files
        self._half_caches: set[str] = set()  # the models whose caches are float16
        self.written = Written()
        self._require_a_place_for_each()

    def check_early(self, original: Model) -> None:
        """The whole folder was checked when its stage was made."""

    def target(self, graph: str) -> tuple[Path, str | None]:
        home = self._home(graph)
        return self._output / home, graph.removeprefix(home)

    def _require_a_place_for_each(self) -> None:
        graphs = self._graphs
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
        path = self._folder.root / graph
        is_marked = web_configs.SECTION in Config.beside(path).entries
        is_converted_there = bool(self._options.precision) and is_in_a_web_folder(path)
        return config in self._folder.files and (self._moves or is_marked or is_converted_there)

    def put(self, graph: str, model: Model, destination: Destination | None = None) -> None:
        """`destination` gives the model's name and the edited configs. All other side files are copied anyway."""
        place = self._home(graph) + destination.model if destination else self._place(graph)
        if self.is_for_the_web(graph):
            self._stage.add_model(place, model, transformers_js.data_name(place, model), transformers_js.CHUNK_BYTES)
        elif place == graph:
            self._stage.add_model(place, model, self._data_name(graph, model))
        else:
            self._stage.add_model(place, model, f"{place}_data" if needs_data_file(model) else None)
        self._sources[place] = graph
        extras = destination.extras if destination else {}
        configs = {name: content for name, content in extras.items() if isinstance(content, bytes)}
        self._configs[graph] = {self._home(graph) + name: content for name, content in configs.items()}
        if has_half_caches(model):
            self._half_caches.add(place)

    def withdraw(self, graph: str) -> None:
        """Take back all that was put of a graph, so that the original is copied instead."""
        for place in [place for place, source in self._sources.items() if source == graph]:
            self._stage.drop_model(place)
            self._half_caches.discard(place)
            del self._sources[place]
        self._configs.pop(graph, None)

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
        models = self._sources | {self._place(graph): graph for graph in self._copied}
        self.written.models = {self._output / place: graph for place, graph in models.items()}
        edited = {name: content for configs in self._configs.values() for name, content in configs.items()}
        stale = []
        for home, configs in self._web_configs(models).items():
            edited |= {home + name: content for name, content in configs.files.items()}
            stale += [home + name for name in configs.stale]
            self.written.dtypes = self.written.dtypes or configs.dtypes
            self.written.warnings += configs.warnings
        written = set(self._stage.names)
        for place, source in (self._copies() | edited).items():
            if place not in written:
                self._stage.add(place, source)
        self._stage.commit(stale)
        return str(self._output)

    @property
    def _copied(self) -> list[str]:
        """The graphs that stay as they are, unless a new precision of another one has taken their name."""
        return [each for each in self._graphs if each not in self._configs and self._place(each) not in self._sources]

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

    def _web_configs(self, models: Mapping[str, str]) -> dict[str, WebConfigs]:
        """The configs of each subfolder that transformers.js reads. `models` has the graph behind each model file."""
        by_home: dict[str, list[WebModel]] = {}
        given = {}
        for place, graph in sorted(models.items()):
            if self.is_for_the_web(graph):
                home = self._home(graph)
                count = len(self._stage.data_files.get(place, self._folder.data[graph]))
                model = WebModel(place.removeprefix(home), count, place in self._half_caches)
                by_home.setdefault(home, []).append(model)
                given[home] = Config.beside(self._folder.root / graph)
        return {home: web_configs.configs_for(own, given[home], self._output / home) for home, own in by_home.items()}


Writer = SingleWriter | FolderWriter
