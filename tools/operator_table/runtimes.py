"""Install each runtime that is surveyed, and ask it."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from support.cuda import build

SURVEY = Path(__file__).with_name("survey.py")
SHARED = ("1.21.1", "1.23.2", "1.24.4", "1.25.1", "1.26.0", "1.27.0", "1.28.0", "1.29.0", "1.30.0", "1.31.1", "1.32.0")
CPU = sorted(("1.20.1", "1.22.1", *SHARED))
CUDA = sorted(("1.20.2", "1.22.0", *SHARED))
DIRECTML = ("1.20.1", "1.21.1", "1.22.0", "1.23.0", "1.24.4")  # PyPI has no later wheel
PLUGINS = ("0.4.0", "0.5.0")  # of WebGPU. They count as the newest release, which is the one that they are loaded in


@dataclass(frozen=True)
class Wheel:
    """A provider in Python."""

    provider: str
    version: str
    environment: dict
    registry_environment: dict

    def registry(self):
        (answer,) = self._ask(["registry", self.provider], self.registry_environment)
        return answer

    def run(self, models):
        return outcomes(lambda rest: self._ask(["run", self.provider, *rest], self.environment), models)

    @staticmethod
    def _ask(words, environment):
        return answers([sys.executable, SURVEY, *words], environment)


def answers(words, environment):
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(words, env=variables, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode > 0:
        raise RuntimeError(f"{words[1]} failed")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def outcomes(ask, models):
    """One for each model. If one ends the process, that is its outcome, and a new process takes the rest."""
    found = ask(models)
    while len(found) < len(models):
        found.append({"error": "the process ended"})
        found += ask(models[len(found) :])
    return found


def installed(folder, requirement):
    if not folder.is_dir():
        build.install(folder, requirement)
    return folder


def cpu(work, version):
    environment = {"PYTHONPATH": installed(work / "cpu" / version, f"onnxruntime=={version}")}
    return Wheel("cpu", version, environment, environment)


def cuda(work, version):
    folder = work / "cuda" / version
    if not folder.is_dir():
        build.build(folder, version)
        # Listing the kernels starts TensorRT's provider too. That one links cuDNN, which the probes must not find.
        build.build_libraries(folder, ["cuda", "tensorrt"], folder / "lib-registry")
    path = {"PYTHONPATH": folder / "python"}
    return Wheel("cuda", version, *(path | {"LD_LIBRARY_PATH": folder / each} for each in ("lib", "lib-registry")))


def plugin(work, version):
    folder = installed(work / "webgpu" / version, f"onnxruntime-ep-webgpu=={version}")
    environment = {"PYTHONPATH": f"{folder}{os.pathsep}{cpu(work, CPU[-1]).environment['PYTHONPATH']}"}
    return Wheel("webgpu", version, environment, environment)


def directml_wheel(work, version):
    pattern = f"onnxruntime_directml-{version}-*.whl"
    if not any((work / "dml").glob(pattern)):
        options = ["--quiet", "--no-deps", "--platform", "win_amd64", "--only-binary", ":all:", "--dest", work / "dml"]
        build.output_of(sys.executable, "-m", "pip", "download", *options, f"onnxruntime-directml=={version}")
    return next((work / "dml").glob(pattern))
