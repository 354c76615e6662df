"""The GqaFuser pass for Olive.

Olive learns of passes from one file, which replaces its built-in list. This prints that list with the pass added:

    python -m gqa_fuser.integrations.olive > passes.json
"""

from __future__ import annotations

import json
import logging
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from olive.hardware import AcceleratorSpec
from olive.model import ONNXModelHandler
from olive.package_config import OlivePackageConfig
from olive.passes import Pass
from olive.passes.pass_config import PassConfigParam

import gqa_fuser
from gqa_fuser import GqaFuserError, Options, UsageError
from gqa_fuser.options import OptionField, declared_options
from gqa_fuser.text import fuse_details

__all__ = ["GqaFuser", "package_config"]

_logger = logging.getLogger("olive.passes.gqa_fuser")


class GqaFuser(Pass):  # type: ignore[misc]
    """Replace a decoder's attention with GroupQueryAttention, in the form that the accelerator computes correctly."""

    @classmethod
    def _default_config(cls, accelerator_spec: AcceleratorSpec) -> dict[str, PassConfigParam]:
        options = {option.name: _parameter(option) for option in declared_options()}
        return options | {
            "allow_unfused": PassConfigParam(
                type_=bool, default_value=False, description="Go on when layers are left unfused, or there are none."
            ),
            "version": PassConfigParam(
                type_=str, default_value=gqa_fuser.__version__, description="Keeps Olive's cache apart by release."
            ),
        }

    @staticmethod
    def is_accelerator_agnostic(accelerator_spec: AcceleratorSpec) -> bool:
        return False

    def _run_for_config(self, model: ONNXModelHandler, config: Any, output_model_path: str) -> ONNXModelHandler:
        if not isinstance(model, ONNXModelHandler):
            raise UsageError("GqaFuser needs an ONNX model. Put a conversion pass before it.")
        folder = Path(output_model_path.removesuffix(".onnx"))
        report = gqa_fuser.fuse(model.model_path, folder, _options(config, self.accelerator_spec), force=True).report
        summary = "\n".join(fuse_details(report))  # Olive has no --verbose
        if report.hazards:
            raise GqaFuserError(summary)
        if not report.ok and not config.allow_unfused:
            raise GqaFuserError(f"{summary}\nSet allow_unfused to go on without those layers.")
        _logger.log(logging.INFO if report.ok and not report.warnings else logging.WARNING, "%s", summary)
        if report.output is None:
            return model
        name = Path(report.output).name
        others = sorted(str(path) for path in folder.iterdir() if not path.name.startswith(name))
        attributes = {**(model.model_attributes or {}), "additional_files": others}
        return ONNXModelHandler(
            folder, onnx_file_name=name, inference_settings=model.inference_settings, model_attributes=attributes
        )


def _parameter(option: OptionField) -> PassConfigParam:
    """An option as Olive's parameter. Olive makes each type optional itself, and keeps its config as JSON."""
    kind = option.type
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        kind = typing.get_args(kind)[0]
    container = typing.get_origin(kind)
    if container is typing.Literal:  # `fuse` has the better message for a wrong value
        kind = str
    elif container is tuple:
        kind = types.GenericAlias(list, typing.get_args(kind)[0])
    elif container is Mapping:
        kind = types.GenericAlias(dict, typing.get_args(kind))
    return PassConfigParam(type_=kind, description=f"{option.about.help} As `gqa-fuser fuse {option.flag}`.")


def _options(config: Any, accelerator: AcceleratorSpec) -> Options:
    given: dict[str, Any] = {}
    for option in declared_options():
        value = getattr(config, option.name)
        if value is not None:
            given[option.name] = tuple(value) if isinstance(value, list) else value
    if given.get("layout", "genai") != "genai":
        raise UsageError("Olive can carry only the genai layout. Run `gqa-fuser fuse --layout` on its output.")
    given["target"] = config.target or _target(accelerator)
    return Options(**given)


def _target(accelerator: AcceleratorSpec) -> str:
    if accelerator.execution_provider:
        return str(accelerator.execution_provider)
    if str(accelerator.accelerator_type).lower() == "cpu":
        return "cpu"
    raise UsageError(
        f"The accelerator '{accelerator}' names no execution provider. Name one, or set the pass's target."
    )


def package_config() -> dict[str, Any]:
    """Olive's own package config, with this pass added."""
    config: dict[str, Any] = json.loads(Path(OlivePackageConfig.get_default_config_path()).read_bytes())
    config["passes"]["GqaFuser"] = {
        "module_path": "gqa_fuser.integrations.olive.GqaFuser",
        **{f"supported_{what}": ["*"] for what in ("providers", "accelerators", "precisions")},
    }
    return config


if __name__ == "__main__":
    print(json.dumps(package_config(), indent=2))
