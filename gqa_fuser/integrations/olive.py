"""The GqaFuser pass for Olive.

Olive learns of passes from one file, which replaces its built-in list. This prints that list with the pass added:

    python -m gqa_fuser.integrations.olive > passes.json
"""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

from olive.hardware import AcceleratorSpec
from olive.model import ONNXModelHandler
from olive.package_config import OlivePackageConfig
from olive.passes import Pass
from olive.passes.pass_config import PassConfigParam

import gqa_fuser
from gqa_fuser import GqaFuserError, Options, UsageError
from gqa_fuser.cli import text

__all__ = ["GqaFuser", "package_config"]

_logger = logging.getLogger("olive.passes.gqa_fuser")
_OPTIONS = {
    "target": str,
    "ort_version": str,
    "padding": str,
    "packed_qkv": bool,
    "do_rotary": bool,
    "max_positions": int,
    "layout": str,
    "last_token_logits": bool,
    "guard": bool,
    "verify": bool,
    "bos_token_id": int,
    "eos_token_id": list[int],
    "pad_token_id": int,
}


class GqaFuser(Pass):  # type: ignore[misc]
    """Replace a decoder's attention with GroupQueryAttention, in the form that the accelerator computes correctly."""

    @classmethod
    def _default_config(cls, accelerator_spec: AcceleratorSpec) -> dict[str, PassConfigParam]:
        options = {
            name: PassConfigParam(type_=kind, description=f"As `gqa-fuser fuse --{name.replace('_', '-')}`.")
            for name, kind in _OPTIONS.items()
        }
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
        given = {name: value for name in _OPTIONS if (value := getattr(config, name)) is not None}
        if given.get("layout", "genai") != "genai":
            raise UsageError("Olive can carry only the genai layout. Run `gqa-fuser fuse --layout` on its output.")
        given["eos_token_id"] = tuple(given.get("eos_token_id", ()))
        given["target"] = config.target or _target(self.accelerator_spec)
        folder = Path(output_model_path.removesuffix(".onnx"))
        report = gqa_fuser.fuse(model.model_path, folder, Options(**given), force=True).report
        summary = "\n".join(text.fuse_lines(report))
        if report.hazards or not (report.ok or config.allow_unfused):
            raise GqaFuserError(summary + "\nSet allow_unfused to go on without those layers." * (not report.hazards))
        _logger.log(logging.INFO if report.ok and not report.warnings else logging.WARNING, "%s", summary)
        if report.output is None:
            return model
        name = Path(report.output).name
        others = sorted(str(path) for path in folder.iterdir() if not path.name.startswith(name))
        attributes = {**(model.model_attributes or {}), "additional_files": others}
        return ONNXModelHandler(
            folder, onnx_file_name=name, inference_settings=model.inference_settings, model_attributes=attributes
        )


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
