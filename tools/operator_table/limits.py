"""Turn the probes' outcomes into lines of the table's limits."""

from collections import defaultdict

import numpy as np

from gqa_fuser.graph.ops import MS
from gqa_fuser.runtime.operators import provider
from gqa_fuser.runtime.releases import parse_version
from tools.operator_table.registrations import spans

# What the probes cannot show.
BY_HAND = [
    # DmlOperatorMatMulNBits.cpp describes the weights as N x K, with no padding.
    f"dml {MS}MatMulNBits 1.20-1.24 wrong read padded=1",
    # The optimizer fuses a float16 RMS norm after it has put casts around the nodes, and then fails to load the model.
    # That takes two norms and a user's settings. tests/runtimes/test_releases.py has such a model.
    "cpu Pow 1.23-1.27 error run type=float16 in_rms_norm=1",
    # The optimizer makes SkipLayerNormalization of the two, whose schema had no bfloat16. It is in test_matrix.py.
    "cuda LayerNormalization 1.20-1.23 error dry type=bfloat16 after_add=1",
]


def effect(probe, outcome, expected):
    """What went wrong, if anything. `expected` is None where values are not real."""
    if "error" in outcome:
        return "cudnn" if "cudnn" in outcome["error"].lower() else "error"
    if expected is None or probe.tolerance is None:
        return None
    found = np.array(outcome["values"], float)
    return None if np.abs(found - expected).max() <= probe.tolerance * np.abs(expected).max() else "wrong"


def reached(name, release, probes):
    """The probes that go to a kernel of this provider. The others show nothing about it."""
    return [probe for probe in probes if provider(name).has_kernel(probe.use, parse_version(release))]


def widest_conditions(failing, passing):
    """Few sets of conditions that all the `failing` probes meet, and none of the `passing` ones."""

    def meets(probe, conditions):
        return all(probe[name] in values for name, values in conditions.items())

    def is_safe(conditions):
        return not any(meets(each, conditions) for each in passing)

    found = []
    for probe in failing:
        if any(meets(probe, each) for each in found):
            continue
        conditions = {name: (value,) for name, value in probe.items()}
        for name in reversed(probe):
            rest = {other: values for other, values in conditions.items() if other != name}
            values = dict.fromkeys(each[name] for each in failing if meets(each, rest))
            safe = tuple(value for value in values if is_safe(rest | {name: (value,)}))
            conditions = rest if is_safe(rest) else conditions | {name: safe}
        found.append(conditions)
    return [" ".join(f"{name}={','.join(values)}" for name, values in each.items()) for each in found]


def lines(name, evidence, probes, by_release):
    """`by_release` has the effects in each release, oldest first, by the probe's name."""
    present = defaultdict(set)
    for release, effects in by_release.items():
        by_op = defaultdict(list)
        for probe in (each for each in probes if each.name in effects):
            by_op[probe.op].append((probe.conditions, effects[probe.name]))
        for op, own in by_op.items():
            for kind in {found for _, found in own} - {None}:
                failing = [conditions for conditions, found in own if found == kind]
                passing = [conditions for conditions, found in own if found != kind]
                for conditions in widest_conditions(failing, passing):
                    present[op, kind, conditions].add(release)
    for (op, kind, conditions), releases in sorted(present.items()):
        for span in spans(releases, by_release):
            yield f"{name} {op} {span} {kind} {evidence} {conditions}".rstrip()
