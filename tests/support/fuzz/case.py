"""What one seed stands for: a decoder, what follows its layers, its interface, and the form that is asked for."""

import random
from dataclasses import dataclass, replace

from support import synthetic
from support.fuzz.later import HARMLESS, MIXING

# At most one of each group is drawn, with that chance.
ODDITIES = (
    (0.25, ("opaque_names", "misleading_names")),
    (0.2, ("shuffled_inputs",)),
    (0.2, ("shuffled_outputs",)),
    (0.2, ("anonymous_dims", "unrelated_dims")),
    (0.25, ("int32_mask", "bool_mask", "float_mask", "no_mask")),
    (0.15, ("mask_equals_one", "mask_is_positive")),
    (0.1, ("sliced_mask",)),
    (0.1, ("summed_positions",)),
    (0.2, ("no_cache", "new_keys_only", "own_lengths")),
    (0.12, ("fixed_batch", "fixed_shapes")),
    (0.08, ("overridable",)),
    (0.18, ("unused_input", "token_types", "position_offset", "documents", "temperature")),
)
NEED_A_MASK = {"mask_equals_one", "mask_is_positive", "sliced_mask", "summed_positions"}
# These change nothing in what attention computes, so they are no reason to refuse a layer.
ORDINARY = {
    "opaque_names",
    "misleading_names",
    "shuffled_inputs",
    "shuffled_outputs",
    "anonymous_dims",
    "unrelated_dims",
    "int32_mask",
    "bool_mask",
    "float_mask",
    "no_mask",
    "no_cache",
    "fixed_batch",
    "unused_input",
    "token_types",
}
FORMS = (
    {},
    {},
    {},
    {"padding": "any"},
    {"padding": "right"},
    {"padding": "right", "do_rotary": False},
    {"padding": "right", "do_rotary": True},
    {"target": "portable"},
    {"padding": "compact"},
    {"padding": "compact", "do_rotary": True},
)
CONTRADICTIONS = ({"padding": "any", "do_rotary": True}, {"target": "portable", "padding": "any"})
SHARE_VERIFIED = 0.1
# Each of these changes how the mask or the cache is read, so it goes with none of the oddities that do too.
READINGS = ("extends_mask", "last_layer_extends", "segments", "static_cache", "trimmed_cache")
OTHER_READINGS = {
    *NEED_A_MASK,
    *("no_mask", "no_cache", "new_keys_only", "own_lengths", "fixed_shapes", "documents", "unused_input"),
}
FURTHER_OPTIONS = (
    {"skip_padding": True},
    {"skip_padding": True},
    {"shared_buffer": True},
    {"layout": "genai"},
    {"layout": "transformers.js"},
    {"target": "webgpu", "graph_capture": True},
    {"kv_cache": "int8"},
    {"target": "webgpu"},
    {"target": "webgpu-jsep"},
)
SECOND_RUNS = ("unfuse", "unfuse", {}, {}, {"target": "portable"}, {"padding": "right"})
DEFAULT_SETTINGS = {"target", "ort_version", "verify"}
RENAMED = {"opaque_names", "misleading_names", "shuffled_inputs"}


@dataclass(frozen=True)
class Case:
    seed: int
    variant: synthetic.Variant
    spelling: synthetic.Spelling
    later: tuple[tuple[int, str], ...]  # each after that layer
    oddities: frozenset[str]
    options: dict
    second: str | dict | None = None  # what is done to the fused model: "unfuse", or the options of another `fuse`

    @property
    def has_default_settings(self):
        """Whether no run has an option but the target and the release. Then nothing excuses a difference."""
        second = self.second if isinstance(self.second, dict) else {}
        return {*self.options, *second} <= DEFAULT_SETTINGS

    @property
    def is_ordinary(self):
        """Whether every layer has to be fused."""
        if "token_types" in self.oddities and self.oddities & {"anonymous_dims", "unrelated_dims"}:
            return False  # nothing says that there are as many types as tokens
        is_harmless = all(name in HARMLESS for _, name in self.later)
        return is_harmless and self.variant.twist is None and self.oddities <= ORDINARY

    @property
    def is_plain(self):
        """Whether it has nothing that could rule an option out."""
        return not (self.oddities or self.later or self.variant.twist) and "target" not in self.options

    @property
    def is_narrowed(self):
        """Whether it has a reading or an option with which many layers are rightly left."""
        return bool(self.oddities & set(READINGS)) or any(
            each.items() <= self.options.items() for each in FURTHER_OPTIONS
        )

    @property
    def may_fuse(self):
        """Whether no later node mixes tokens, and the target has every feature."""
        is_open = "target" not in self.options and not self.is_narrowed
        return all(name in HARMLESS for _, name in self.later) and is_open

    def reads_mask(self, layer):
        is_ignored = self.variant.twist == "ignores_padding" and layer == self.variant.layers - 1
        return not is_ignored and "no_mask" not in self.oddities

    def __str__(self):
        words = [f"{self.variant.layers} layer(s)"]
        if self.variant.twist:
            words.append(f"twist {self.variant.twist}")
        words += [f"{name} after {layer}" for layer, name in self.later]
        words += sorted(self.oddities)
        words += [f"{name}={value}" for name, value in self.options.items() if (name, value) != ("verify", False)]
        return ", ".join([*words, f"then {self.second}"] if self.second is not None else words)


def draw(seed):
    """A decoder, at times with another reading of its mask or cache, with further options or with a second run."""
    case = draw_decoder(seed)
    chance = random.Random(f"caller {seed}")
    if chance.random() < 0.2:
        case = _with_reading(case, chance.choice(READINGS))
    if chance.random() < 0.25:
        case = replace(case, options={name: case.options[name] for name in case.options.keys() & DEFAULT_SETTINGS})
    elif chance.random() < 0.35:
        case = _with_options(case, chance.choice(FURTHER_OPTIONS))
    if chance.random() < 0.15 and "kv_cache" not in case.options:
        case = replace(case, second=chance.choice(SECOND_RUNS))
    return case


def _with_reading(case, reading):
    variant = replace(case.variant, twist=None)
    if reading == "last_layer_extends":
        variant = replace(variant, layers=2)
    if reading == "trimmed_cache":
        variant = replace(variant, window=5, position_ids=True)
    return replace(case, variant=variant, oddities=case.oddities - OTHER_READINGS | {reading})


def _with_options(case, further):
    """A target or a consumer chooses its own form. A layout gives the inputs its consumer's names."""
    dropped = {"padding", "do_rotary", "packed_qkv", "target"} if further.keys() & {"target", "layout"} else set()
    options = {name: value for name, value in case.options.items() if name not in dropped} | further
    return replace(case, options=options, oddities=case.oddities - RENAMED if "layout" in further else case.oddities)


def draw_decoder(seed):
    chance = random.Random(f"case {seed}")
    variant, spelling = synthetic.draw(seed)
    oddities = _oddities(chance)
    if "no_mask" not in oddities and chance.random() < 0.12:
        variant = replace(variant, twist=chance.choice(sorted(synthetic.TWISTS)))
    if variant.twist == "shared_kv":
        oddities -= {"own_lengths"}
    if variant.twist == "shared_kv" or "own_lengths" in oddities:
        variant = replace(variant, layers=2)
    if "summed_positions" in oddities:
        variant = replace(variant, position_ids=False)
    return Case(seed, variant, spelling, _later(chance, variant.layers), frozenset(oddities), _options(chance))


def _oddities(chance):
    if chance.random() < 0.3:
        return set()
    drawn = {chance.choice(group) for share, group in ODDITIES if chance.random() < share}
    return drawn - NEED_A_MASK if "no_mask" in drawn else drawn


def _later(chance, layers):
    names = chance.sample(sorted(HARMLESS), chance.choice([0, 0, 1, 1, 2]))
    if chance.random() < 0.3:
        names.append(chance.choice(sorted(MIXING)))
    chance.shuffle(names)
    return tuple((chance.randrange(layers), name) for name in names)


def _options(chance):
    options = dict(chance.choice(CONTRADICTIONS if chance.random() < 0.01 else FORMS))
    if "target" not in options and chance.random() < 0.4:
        options["packed_qkv"] = chance.choice([True, False])
    if chance.random() < 0.25:
        options["ort_version"] = "1.32"
    if chance.random() < 0.15:
        options["last_token_logits"] = True
    if chance.random() < 0.5:
        options["max_positions"] = chance.choice([12, 64, 256])
    options["verify"] = chance.random() < SHARE_VERIFIED
    return options
