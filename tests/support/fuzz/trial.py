"""Fuse one case, and give a verdict on each of its feeds."""

import json
import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx

import gqa_fuser
from support.fuzz import feeds
from support.fuzz.breaks import Moment, code_raised
from support.fuzz.case import CONTRADICTIONS, READINGS
from support.fuzz.feeds import BROUGHT, HANDED_OVER
from support.fuzz.model import build
from support.fuzz.player import Player, open_session

TOLERANCE = 5e-4  # relative to an output's largest value, or to 1
LOSSY_TOLERANCE = 0.25  # of a quantized cache, on the token at the median
LEAST_SHARE_FUSED = 0.55  # of the cases with no reading or option that only some models fuse with, in every layer
LEAST_SHARE_OF_OPEN = 0.8  # of those that may fuse. In a few cases, the share of all is mostly that of the draw
QUOTED = 200  # characters of an error
LIKE_A_MASK = {"unused_input", "token_types", "position_offset", "documents"}
# Options that only some models can have, each with the words by which its usage error names it.
DEMANDING = {
    "skip_padding": ["--skip-padding"],
    "shared_buffer": ["--shared-buffer"],
    "graph_capture": ["--graph-capture"],
    "kv_cache": ["--kv-cache"],
    "layout": ["onnxruntime-genai", "transformers.js"],
}
FAILURES = ("silent error", "unlisted raise", "needless raise", "crash", "needless refusal", "never compared")


@dataclass(frozen=True)
class Verdict:
    """`kind` is one of FAILURES, "exact", "raised", "unchecked", or "not accepted" by the original."""

    kind: str
    code: str = ""
    detail: str = ""

    def __str__(self):
        return " ".join(filter(None, [self.kind, self.code, self.detail and f"({self.detail})"]))


@dataclass
class Outcome:
    status: str  # "fused", "partly fused", "refused", "usage error" or "crashed"
    verdicts: list = field(default_factory=list)
    refusals: list = field(default_factory=list)

    @property
    def failures(self):
        return [verdict for verdict in self.verdicts if verdict.kind in FAILURES]

    @property
    def counts(self):
        counts = Counter(f"{verdict.kind} {verdict.code}".strip() for verdict in self.verdicts)
        return counts + Counter([self.status])


def run(case):
    model, interface = build(case)
    try:
        fused, report = first_run(case, model)
        promised, fused = second_run(case, fused, report) if report.fused else (report, fused)
    except gqa_fuser.UsageError as error:
        verdicts = [] if cannot_apply(case, str(error)) else [Verdict("needless refusal", detail=_quoted(error))]
        return Outcome("usage error", verdicts)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Outcome("crashed", [Verdict("crash", detail=f"in {place.name}, {_quoted(error)}")])
    refusals = [f"{layer.refusal.code}: {layer.refusal.found}" for layer in report.layers if layer.refusal]
    is_whole = report.fused >= case.variant.layers and not refusals
    outcome = Outcome("fused" if is_whole else "refused", refusals=refusals)
    if case.is_ordinary and not is_whole and not _lacks_a_kernel(case, report):
        outcome.verdicts.append(Verdict("needless refusal", detail="; ".join(refusals) or "a layer was not found"))
    if report.fused:
        outcome.status = "fused" if is_whole else "partly fused"
        outcome.verdicts += judge(case, interface, model, fused, promised)
    if case.has_default_settings and not all(each.enforced for each in promised.restrictions):
        outcome.verdicts.append(Verdict("silent error", detail="a restriction is not enforced"))
    return outcome


def first_run(case, model):
    options = gqa_fuser.Options(**case.options)
    if options.layout is None:
        result = gqa_fuser.fuse(model, options=options)
        return result.model, result.report
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "export")
        source.mkdir()
        onnx.save(model, source / "model.onnx")
        (source / "config.json").write_text(json.dumps({"eos_token_id": 2, "max_position_embeddings": 256}))
        result = gqa_fuser.fuse(source, Path(folder, "fused"), options)
        return result.model, result.report


def second_run(case, model, report):
    """The report that the result is held to, and the result. What the first run gave up stays given up."""
    if case.second is None:
        return report, model
    if case.second == "unfuse":
        result = gqa_fuser.unfuse(model, verify=case.options["verify"])
        shared_buffer = report.shared_buffer and "com.microsoft.GroupQueryAttention" in result.report.remaining
        later = replace(report, shared_buffer=shared_buffer)
    else:
        result = gqa_fuser.fuse(model, options=gqa_fuser.Options(**case.second, verify=case.options["verify"]))
        later = result.report if result.report.nodes_after else report
    restrictions = (*report.restrictions, *result.report.restrictions)
    bounds = [each for each in (report.max_positions, later.max_positions) if each]
    layers = (*report.layers, *later.layers)
    return replace(
        later, restrictions=restrictions, layers=layers, max_positions=min(bounds, default=None)
    ), result.model


def cannot_apply(case, message):
    """Whether a usage error names an option that this case really cannot have."""
    if any(options.items() <= case.options.items() for options in CONTRADICTIONS):
        return "--padding any" in message
    hides_no_padding = case.variant.twist == "ignores_padding" and case.variant.layers == 1
    might_be_a_mask = "no_mask" in case.oddities and (case.variant.position_ids or case.oddities & LIKE_A_MASK)
    has_two_masks = case.variant.twist == "mask_input"
    if case.options.get("last_token_logits") and "--last-token-logits" in message:
        return bool(hides_no_padding or might_be_a_mask or has_two_masks or case.oddities & set(READINGS))
    return any(
        name in case.options and any(word in message for word in words) for name, words in DEMANDING.items()
    ) and (not case.is_plain or "graph_capture" in case.options)


def _lacks_a_kernel(case, report):
    """Only the CPU has all of a window, a softcap and sinks."""
    variant = case.variant
    is_elsewhere = "target" in case.options or case.options.get("layout") == "transformers.js"
    if not is_elsewhere or not (variant.window or variant.softcap or variant.sinks):
        return False
    return {layer.refusal.code for layer in report.layers if layer.refusal} == {"target_feature"}


def judge(case, interface, original, fused, report):
    """The verdict on each feed."""
    before = open_session(original)
    try:
        after = open_session(fused)
    except Exception as error:
        return [Verdict("crash", detail=f"the fused model does not load, {_quoted(error)}")]
    if "kv_cache" not in case.options and _declared(before) != _declared(after):
        return [Verdict("silent error", detail="the inputs or outputs have other names, types or order")]
    trial = _Trial(case, interface, report, before, after)
    verdicts = [trial.verdict(feed) for feed in feeds.draw(case, interface, report.shared_buffer)]
    if verdicts[0].kind == "not accepted":
        verdicts.append(Verdict("never compared", detail=verdicts[0].detail))
    return verdicts


def _declared(session):
    groups = [session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()]
    return [[(value.name, value.type) for value in group] for group in groups]


def _quoted(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[-QUOTED:]}"


class _Trial:
    def __init__(self, case, interface, report, before, after):
        self.case = case
        self.interface = interface
        self.report = report
        self.before = before
        self.after = after
        self.listed = {restriction.code for restriction in report.restrictions}
        if case.options.get("target") == "webgpu-jsep":  # its kernel takes such steps, and the CPU's runs them here
            self.listed.add("batch_chunk")
        unenforced = [restriction.code for restriction in report.restrictions if not restriction.enforced]
        self.unenforced = [] if case.has_default_settings else unenforced
        self.is_compact = any(layer.form and layer.form.compact_cache for layer in report.layers)
        self.is_lossy = "kv_cache" in case.options

    def verdict(self, feed):
        original = Player(self.before, self.case, self.interface, feed)
        fused = Player(self.after, self.case, self.interface, feed, feed.capacity)
        do_rotary = any(layer.form.do_rotary for layer in self.report.layers if layer.form)
        moments = []
        if self.is_lossy and (any(feed.pasts) or any(BROUGHT in step.edits for step in feed.steps)):
            return Verdict("not accepted", detail="the caches have other types")
        for number, step in enumerate(feed.steps):
            moment = Moment(self.case, self.interface, feed, number, self.report.max_positions, do_rotary)
            moments.append(moment)
            where = f"{feed.name}, step {number}"
            for edit in step.edits:
                self.edit(edit, original, fused)
            try:
                want = self.compared(original.run(step), moment, is_original=True)
            except Exception as error:
                return Verdict("not accepted", detail=f"{where}, {_quoted(error)}")
            if not all(np.isfinite(values).all() for values in want.values()):
                return Verdict("not accepted", detail=f"{where}, not finite")
            try:
                outputs = fused.run(step)
            except Exception as error:
                return self.on_raise(error, moment, where)
            difference = self.difference(want, outputs, moment)
            if difference:
                return self.on_difference(moments, f"{where}, {difference}")
        return Verdict("exact", detail=feed.name)

    def edit(self, edit, original, fused):
        """An option that asks for a compact or quantized cache gives one that is not for the original."""
        if edit == BROUGHT:
            fused.carried = dict(original.carried)
        elif edit != HANDED_OVER:
            original.edit(edit)
            fused.edit(edit)
        elif self.case.has_default_settings or not (self.is_compact or self.is_lossy):
            original.carried = dict(fused.carried)

    def on_raise(self, error, moment, where):
        code = code_raised(str(error))
        if code is None and moment.contradicts_the_declaration:
            return Verdict("raised", "by the kernel, on caches that are declared alike", where)
        is_explained = code in self.listed and moment.may_raise(code)
        if not is_explained and (broken := next(filter(moment.breaks, self.unenforced), None)):
            return Verdict("unchecked", broken, where)
        if code is None and self.case.second == "unfuse":  # standard nodes raise by themselves
            code = next(filter(moment.breaks, sorted({"mask_width", "max_positions"} & self.listed)), None)
        if code not in self.listed:
            return Verdict("unlisted raise", detail=f"{where}, {_quoted(error)}")
        if not moment.may_raise(code):
            return Verdict("needless raise", detail=f"{where}, which does not break {code}")
        return Verdict("raised", code, where)

    def on_difference(self, moments, detail):
        for code in self.unenforced:
            if any(moment.breaks(code) for moment in moments):
                return Verdict("unchecked", code, detail)
        return Verdict("silent error", detail=detail)

    def difference(self, want, outputs, moment):
        try:
            got = self.compared(outputs, moment, is_original=False)
        except IndexError:
            return "an output has another number of rows or tokens"
        for name, values in want.items():
            if got[name].shape != values.shape:
                return f"{name} has the shape {got[name].shape} for {values.shape}"
            errors = np.abs(got[name] - values) / np.abs(values).max(initial=1)
            error = np.median(errors.max(axis=-1)) if self.is_lossy and errors.size else errors.max(initial=0)
            if not error < (LOSSY_TOLERANCE if self.is_lossy else TOLERANCE):
                return f"{name} is off by {error:.2g}"
        return None

    def compared(self, outputs, moment, is_original):
        """Of each output, the values that are promised."""
        step = moment.step
        unpadded = step.unpadded[:, step.past :]
        rows = unpadded.any(axis=1)
        kept = {}
        for name, axis in self.interface.token_axes.items():
            if name == "logits" and self.case.options.get("last_token_logits"):
                kept[name] = (_last_tokens(outputs[name], unpadded) if is_original else outputs[name])[rows]
            elif axis is None:
                kept[name] = outputs[name][rows]
            else:
                kept[name] = np.moveaxis(outputs[name], axis, 1)[unpadded]
        if self.interface.has_state:
            kept["next_state"] = outputs["next_state"][unpadded[:, -1]]
        return kept | self.presents(outputs, moment)

    def presents(self, outputs, moment):
        """A model that must be given its own cache may keep a row without its gaps."""
        unpadded = moment.step.unpadded
        if self.is_lossy or (self.is_compact and not self.case.has_default_settings and moment.gaps.any()):
            return {}
        kept = {}
        for cache in self.interface.caches:
            present = outputs[cache.present]
            if self.case.oddities & {"static_cache", "trimmed_cache"}:
                kept[cache.present] = present[:, :, : unpadded.shape[1] if "later_slots" in self.listed else None]
                continue
            if moment.feed.capacity:
                present = present[:, :, : unpadded.shape[1]]
            past = 0 if "new_keys_only" in self.case.oddities else moment.pasts[cache.layer]
            kept[cache.present] = np.moveaxis(present, 2, 1)[unpadded[:, -(past + moment.step.new) :]]
        return kept


def _last_tokens(logits, unpadded):
    last = unpadded.shape[1] - 1 - unpadded[:, ::-1].argmax(axis=1)
    return logits[np.arange(len(last)), last, None]
