"""The model files of an output: their sizes, their losses, and the dtypes with which transformers.js loads them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from gqa_fuser.report import Dtypes, FuseReport, ModelFile
from gqa_fuser.text.formatting import table
from gqa_fuser.text.summary import Remark

LOSSY_PASSES = ("weights", "kv_cache", "precision")
_UNITS = ((10**9, "GB"), (10**6, "MB"), (10**3, "kB"))
_NOTABLE_SHARE = 0.02  # of the weights. In float32 beside 4 bits, that is an eighth of the file
_DEVICES = {"wasm": "wasm", "webgpu": "WebGPU", "cpu": "Node"}


def size_text(size: int) -> str:
    scale, unit = next((each for each in _UNITS if size >= each[0]), _UNITS[-1])
    return f"{size / scale:.{1 if size < 99.95 * scale else 0}f} {unit}"


def has_several_precisions(report: FuseReport) -> bool:
    """True if some graph was written more than once."""
    return len({file.graph for file in report.files}) < len(report.files)


def output_of(report: FuseReport) -> str | None:
    """The file or the folder that was written."""
    if report.folder is None and has_several_precisions(report):
        return str(PurePath(report.files[0].path).parents[1])  # each lies in its `onnx`
    return report.folder or report.output


def _input_size(files: Sequence[ModelFile]) -> int | None:
    sizes = {file.graph: file.input_size for file in files}.values()
    return None if None in sizes else sum(filter(None, sizes))


def size_change(files: Sequence[ModelFile]) -> str:
    before, after = _input_size(files), size_text(sum(file.size for file in files))
    return after if before is None else f"{size_text(before)} became {after}"


def size_remarks(report: FuseReport) -> Iterator[Remark]:
    """What a lossy option has made of the size, and why the weights that are still float have stayed so."""
    is_table = has_several_precisions(report)
    files = [file for file in report.files if file.dtype == "q4" or not is_table]
    steps = [step for file in files for step in file.passes if step.name in LOSSY_PASSES]
    reasons = sum((Counter(dict(step.float_weights)) for step in steps), Counter[str]())
    size = f"Size: {size_change(files)}"
    if not reasons:
        yield from [Remark(f"{size}.")] if steps and not is_table else []
        return
    share = reasons.total() / sum(step.weights for step in steps)
    brief = f"{'In q4,' if is_table else size + ', and'} {share:.1%} of the weights stay float"
    ((reason, count),) = reasons.most_common(1)
    fuller = f"{brief}: {'' if count == reasons.total() else 'chiefly '}those {reason}."
    if is_table:
        yield Remark(fuller if share > _NOTABLE_SHARE else "", fuller)
    else:
        yield Remark(fuller if share > _NOTABLE_SHARE else f"{brief}.", fuller, f"{size}.")


def precision_table(report: FuseReport) -> list[str]:
    """A column for each dtype: the size of its files together, and their largest loss by each measure."""
    counts = Counter(file.graph for file in report.files)
    files = [file for file in report.files if counts[file.graph] > 1]
    dtypes = dict.fromkeys(file.dtype for file in files)
    columns = [[file for file in files if file.dtype == dtype] for dtype in dtypes]
    before = _input_size(files)
    label = "size" if before is None else f"size, from {size_text(before)}"
    sizes = [size_text(sum(file.size for file in own)) for own in columns]
    rows: list[list[object]] = [["dtype", *dtypes], [label, *sizes]]
    for measure in sorted({file.loss.measure for file in files if file.loss}):
        losses = [[f.loss.divergence for f in own if f.loss and f.loss.measure == measure] for own in columns]
        rows.append([measure, *(f"{max(own):.2g}" if own else "-" for own in losses)])
    return [f"  {line}" for line in table(rows)]


def file_table(report: FuseReport) -> list[str]:
    """A row for each file."""
    rows = [("File", "dtype", "Size", "Was", "Loss")]
    for file in report.files:
        before = "-" if file.input_size is None else size_text(file.input_size)
        loss = f"{file.loss.measure} {file.loss.divergence:.2g}" if file.loss else "-"
        rows.append((PurePath(file.path).name, file.dtype or "-", size_text(file.size), before, loss))
    return [f"  {line}" for line in table(rows)]


def dtype_remarks(report: FuseReport) -> Iterator[Remark]:
    dtypes = report.dtypes
    if dtypes is None:
        return
    written = {file.dtype for file in report.files}
    if len(dtypes.available) == 1 and set(map(str, dtypes.defaults.values())) == set(dtypes.available):
        text = f'transformers.js loads it as dtype "{dtypes.available[0]}", which is the default.'
        yield Remark(text, terser=f"dtype: {dtypes.available[0]}.") if written != {"fp32"} else Remark(fuller=text)
    elif has_several_precisions(report) and written == set(dtypes.available):  # the table has them
        yield Remark(f"Default dtype: {defaults_text(dtypes)}.")
    else:
        choices = f"dtypes: {', '.join(dtypes.available)}. " if dtypes.available else ""
        yield Remark(f"{choices}Default{'' if choices else ' dtype'}: {defaults_text(dtypes)}.")


def defaults_text(dtypes: Dtypes) -> str:
    devices: dict[str, list[str]] = {}
    for device, choice in dtypes.defaults.items():
        text = choice if isinstance(choice, str) else ", ".join(f"{own} for {stem}" for stem, own in choice.items())
        devices.setdefault(text, []).append(_DEVICES[device])
    if len(devices) == 1:
        return next(iter(devices))
    return "; ".join(f"{text} on {' and '.join(own)}" for text, own in devices.items())
