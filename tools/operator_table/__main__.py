"""Write the operator table, gqa_fuser/runtime/tables/, from the runtimes themselves.

    PYTHONPATH=tests python -m tools.operator_table WORK

WORK gets each release of each runtime, about 8 GB, and their answers. Delete WORK/answers to ask again. It needs what
.ci/runtimes.sh sets up: gcc, npm, Chromium, and an adapter for WebGPU.
"""

import json
import sys
from pathlib import Path

import numpy as np

from gqa_fuser.runtime import operators
from gqa_fuser.runtime.releases import RELEASES, show
from tools.operator_table import directml, limits, registrations, runtimes, web
from tools.operator_table.probes import all_probes
from tools.operator_table.registrations import Entry, Schemas, entries

TABLES = Path(operators.__file__).with_name("tables")
NEWEST = show(RELEASES[-1])
KERNELS_HEADER = """\
# Written by tools/operator_table. {source}
# Operator, opsets, releases, and the types that it takes in inputs (i) and outputs (o).
"""
LIMITS_HEADER = """\
# Written by tools/operator_table. Nodes that a provider has a kernel for, and does not compute.
# Provider, operator, releases, effect, evidence, and conditions on the node's type and attributes.
"""
SOURCES = {
    "cpu": "The kernel registry of each wheel of onnxruntime.",
    "cuda": "The kernel registry of each wheel of onnxruntime-gpu.",
    "dml": "Read from each wheel of onnxruntime-directml, and not run.",
    "webgpu": "The oldest plugin's kernel registry, and for the release before, those that onnxruntime-web loads.",
    "jsep": "Those of the native WebGPU kernels that onnxruntime-web's JSEP loads too.",
    "wasm": "Those of the CPU provider's kernels that onnxruntime-web's asyncify build loads.",
}


def release_of(version):
    return ".".join(version.split(".")[:2])


class Survey:
    def __init__(self, work):
        self.work = work
        self.cpu = {release_of(each): runtimes.cpu(work, each) for each in runtimes.CPU}
        self.cuda = {release_of(each): runtimes.cuda(work, each) for each in runtimes.CUDA}
        self.plugins = [runtimes.plugin(work, each) for each in runtimes.PLUGINS]
        web.install(work)
        self.probes = all_probes()
        for folder in ("answers", "probes"):
            (work / folder).mkdir(exist_ok=True)
        for probe in self.probes:
            (work / "probes" / probe.name).write_bytes(probe.model())

    def _remembered(self, runtime, question, ask):
        path = self.work / "answers" / f"{runtime.provider}-{runtime.version}-{question}.json"
        if not path.exists():
            print(f"asking for {path.stem}", flush=True)
            path.write_text(json.dumps(ask()))
        return json.loads(path.read_text())

    def schemas(self, wheel):
        return Schemas(self._remembered(wheel, "registry", wheel.registry)["schemas"])

    def registered(self, wheel):
        return set(entries(self._remembered(wheel, "registry", wheel.registry)["kernels"], self.schemas(wheel)))

    def loaded(self, name, candidates):
        runtime = web.Web(name)
        schemas = self.schemas(self.cpu[release_of(runtime.version)])
        known = {each for each in candidates if each.since in schemas.versions(each.op)}
        found = self._remembered(runtime, "kernels", lambda: sorted(web.present(runtime, known, schemas)))
        return set(filter(web.has_types, (Entry(*fields, tuple(others)) for *fields, others in found)))

    def kernels(self):
        """Each provider's entries, by release."""
        in_web = release_of(web.PINNED)
        in_plugins, *later = map(self.registered, self.plugins)  # the oldest that may be installed has the fewest
        assert all({entry[:4] for entry in in_plugins} <= {entry[:4] for entry in each} for each in later)
        wheels = {release_of(each): runtimes.directml_wheel(self.work, each) for each in runtimes.DIRECTML}
        return {
            "cpu": {release: self.registered(wheel) for release, wheel in self.cpu.items()},
            "cuda": {release: self.registered(wheel) for release, wheel in self.cuda.items()},
            "dml": {
                release: set(entries(directml.kernels(wheel), self.schemas(self.cpu[release])))
                for release, wheel in wheels.items()
            },
            "webgpu": {in_web: self.loaded("webgpu", in_plugins), NEWEST: in_plugins},
            "jsep": {in_web: self.loaded("jsep", in_plugins)},
            "wasm": {in_web: self.loaded("wasm", self.registered(self.cpu[in_web]))},
        }

    def _outcomes(self, runtime, probes):
        def ask():
            outcomes = runtime.run([self.work / "probes" / each.name for each in probes])
            return {probe.name: outcome for probe, outcome in zip(probes, outcomes, strict=True)}

        return self._remembered(runtime, "probes", ask)

    def effects(self, runtime, release, probes):
        """By name, what went wrong with each probe that reaches a kernel of the runtime's provider."""
        reached = limits.reached(runtime.provider, release, probes)
        outcomes = self._outcomes(runtime, reached)
        newest = self._outcomes(self.cpu[NEWEST], limits.reached("cpu", NEWEST, self.probes))

        def expected(probe):
            has_values = probe.tolerance and runtime.provider != "cuda"
            return np.array(newest[probe.in_float32]["values"]) if has_values else None

        return {probe.name: limits.effect(probe, outcomes[probe.name], expected(probe)) for probe in reached}

    def limits(self):
        """Each provider's effects, by release."""
        in_web = release_of(web.PINNED)
        in_plugins = either(*(self.effects(each, NEWEST, self.probes) for each in self.plugins))
        # Chromium's software adapter has no float16, and takes long over each shader. Nor does it take every path that
        # a GPU does, so what fails in a plugin is held against the browser's build too.
        few = [each for each in self.probes if each.varied and each.name == each.in_float32]
        in_browser = either(in_plugins, self.effects(web.Web("webgpu"), in_web, few))
        return {
            "cpu": {release: self.effects(wheel, release, self.probes) for release, wheel in self.cpu.items()},
            "cuda": {release: self.effects(wheel, release, self.probes) for release, wheel in self.cuda.items()},
            "webgpu": {in_web: in_browser, NEWEST: in_plugins},
            "jsep": {in_web: self.effects(web.Web("jsep"), in_web, few)},
            "wasm": {in_web: self.effects(web.Web("wasm"), in_web, self.probes)},
        }


def either(*effects):
    return {name: next(filter(None, (each.get(name) for each in effects)), None) for name in effects[0]}


def write(name, header, lines):
    (TABLES / f"{name}.txt").write_text(header + "".join(f"{line}\n" for line in lines))


def main(work):
    survey = Survey(work)
    schemas = survey.schemas(survey.cpu[NEWEST])
    for name, by_release in survey.kernels().items():
        (surveyed,) = registrations.spans(by_release, by_release)
        lines = [f"releases {surveyed}", *registrations.lines(by_release, schemas)]
        write(name, KERNELS_HEADER.format(source=SOURCES[name]), lines)
    # The kernels are written first, since they tell which probes reach a provider.
    lines = []
    for name, by_release in survey.limits().items():
        lines += limits.lines(name, "dry" if name == "cuda" else "run", survey.probes, by_release)
    write(operators.LIMITS, LIMITS_HEADER, [*lines, *limits.BY_HAND])


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
