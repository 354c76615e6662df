"""For gpu.py: each feature of the operator on one provider, in float16, against the float32 original on the CPU.

A form is written for a target that is known to take it, so this also tries what the table rules out.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import common
import numpy as np
import onnx
from support.caches import Custom, Spans, Static, in_float16

import gqa_fuser
from gqa_fuser import InputError, Options
from gqa_fuser.analysis.derive import derive
from gqa_fuser.files.read import load
from gqa_fuser.runtime.session import CPU, CannotRun
from gqa_fuser.verification.distance import errors
from gqa_fuser.verification.model_session import ModelSession
from gqa_fuser.verification.placement import find_placement
from gqa_fuser.verification.scenarios import ScenarioSpec

HEAD_SIZE = 64  # the fast kernels take it
TOLERANCE, QUANTILE = 5e-2, 0.9  # one flipped rounding moves a few tokens a lot
PLAIN = Options(padding="right", packed_qkv=False, do_rotary=False, max_positions=8192)
INSIDE = replace(PLAIN, do_rotary=True)


def decoder(**variant: object) -> Callable[[], onnx.ModelProto]:
    return lambda: Custom(**{"size": HEAD_SIZE, "rotary": None} | variant).model()


@dataclass(frozen=True)
class Probe:
    model: Callable[[], onnx.ModelProto] = field(default_factory=decoder)
    options: Options = PLAIN
    padding: str = ""  # "left" or "right", for a second row
    rows: int = 1
    chunks: tuple[int, ...] = (1, 1)
    shared: bool | None = None  # None is as the provider needs it
    without: Callable[[], onnx.ModelProto] | None = None  # the model that a kernel runs if it ignores the feature


PROBES = {
    "operator": Probe(),
    "packed_qkv": Probe(options=replace(PLAIN, packed_qkv=True)),
    "do_rotary": Probe(decoder(rotary="half"), INSIDE, without=decoder()),
    "do_rotary_padded": Probe(decoder(rotary="half"), INSIDE, "right"),
    "do_rotary_interleaved": Probe(decoder(rotary="interleaved"), INSIDE),
    "do_rotary_partial": Probe(decoder(rotary="half", rotary_dims=32), INSIDE),
    "rotary_node": Probe(decoder(rotary="interleaved"), padding="right"),
    "rotary_node_partial": Probe(decoder(rotary="half", rotary_dims=32)),
    "attention_bias": Probe(options=replace(PLAIN, padding="any"), padding="left"),
    "window": Probe(decoder(window=8), without=decoder()),
    "softcap": Probe(decoder(softcap=1.0), without=decoder()),
    "head_sink": Probe(decoder(sinks=True)),
    "qk_norm": Probe(decoder(rotary="half", qk_norm=True), replace(INSIDE, target="webgpu", ort_version="1.32")),
    "query_seqlens": Probe(options=replace(PLAIN, ort_version="1.32"), rows=2, chunks=(5,)),
    "non_causal": Probe(
        lambda: Spans(size=HEAD_SIZE, rotary=None, layers=1).model(), replace(PLAIN, padding="any", ort_version="1.30")
    ),
    "chunk": Probe(chunks=(5, 1)),
    "batch_chunk": Probe(rows=2, chunks=(5,)),
    "growing_cache": Probe(shared=False),
    "shared_buffer": Probe(shared=True),
    "window_cache": Probe(decoder(window=8), replace(PLAIN, window_cache=True), shared=True),
    "borrowed": Probe(decoder(twist="shared_kv")),
    "borrowed_window": Probe(decoder(twist="shared_kv", window=8)),
    "borrowed_no_present": Probe(decoder(twist="shared_kv"), replace(PLAIN, ort_version="1.31")),
    "static_cache": Probe(
        lambda: Static("ScatterND", size=HEAD_SIZE, rotary=None).model(), replace(PLAIN, ort_version="1.21")
    ),
}


def script_of(probe: Probe, prompt: int) -> ScenarioSpec:
    short = "1" * (prompt // 2)
    second = {"": [], "left": [short.rjust(prompt, "0")], "right": [short.ljust(prompt, "0")]}[probe.padding]
    return ScenarioSpec("probe", (*["1" * prompt] * probe.rows, *second), probe.chunks)


def opened(model: Path | onnx.ModelProto, provider: str) -> ModelSession:
    own = ModelSession(derive(load(model)))
    own.open(provider)
    return own


def distance(original: onnx.ModelProto, script: ScenarioSpec, found: object) -> float:
    expected = opened(original, CPU).runner.run_scenario(script)
    return max(float(np.quantile(each, QUANTILE, method="higher")) for _, each in errors(expected, found))


def status(name: str, provider: str, prompt: int) -> tuple[str, str]:
    """The table's word for it, and the evidence."""
    probe = PROBES[name]
    original = probe.model()
    fused = in_float16(gqa_fuser.fuse(original, options=replace(probe.options, verify=False)).model)
    script = script_of(probe, min(prompt, 16) if name == "static_cache" else prompt)
    try:
        if "GroupQueryAttention" in find_placement(derive(load(fused)), provider).nodes.get(CPU, {}):
            return "error", "the provider leaves the node to the CPU"
        after = opened(fused, provider)
        found = after.runner.run_scenario(
            replace(script, shared=after.needs_buffers if probe.shared is None else probe.shared)
        )
    except (CannotRun, InputError) as error:
        return "error", str(error)[-100:]
    error = distance(original, script, found)
    if error <= TOLERANCE:
        return "right", f"{error:.0e}"
    is_ignored = probe.without and distance(probe.without(), script, found) <= TOLERANCE
    return "ignored" if is_ignored else "wrong", f"{error:.0e}"


def print_entries(target: str, provider: str, features: list[str], prompt: int) -> None:
    table = next(each for each in gqa_fuser.targets().targets if each.name == target).features
    print(f"# {target}, float16, prompts of {prompt:,} tokens")
    for name in features:
        found, evidence = status(name, provider, prompt)
        agrees = (found == "right") == (table[name].status == "right")
        differs = "" if agrees else f"; THE TABLE SAYS {table[name].status}"
        print(f'{name}=_run("{found}"),  # {evidence}{differs}', flush=True)


def print_forms(target: str, provider: str) -> None:
    """A real export, as `fuse` writes it for the target."""
    export = common.ROOT / "fixtures/optimum-llama-fp16/model.onnx"
    for form in ({}, {"padding": "right"}, {"graph_capture": True}):
        with tempfile.TemporaryDirectory() as folder:
            options = Options(target=target, last_token_logits=True, **form)
            fused = gqa_fuser.fuse(export, Path(folder, "fused.onnx"), options).report.output
            report = gqa_fuser.verify(export, fused, provider=provider)
            copies = gqa_fuser.inspect(fused, provider=provider).placement.copies_to_host
        faults = [each.name for each in report.scenarios if each.status in ("wrong", "failed")]
        print(f"# {form or 'the default form'}: {', '.join(faults) or 'right'}; {copies} copies to the host a step")
    print(flush=True)
