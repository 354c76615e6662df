"""Why a layer is left alone. The codes are part of the public interface."""

from __future__ import annotations

from dataclasses import dataclass

ADVICE = {
    "not_causal": "GroupQueryAttention is causal. Leave encoders and bidirectional prefixes to another optimizer.",
    "mask_input": "Export with a 2-D attention_mask, so that the graph builds the causal mask itself.",
    "cross_attention": "Nothing to do: only causal self-attention can become GroupQueryAttention.",
    "latent_attention": "The operator needs one head size for keys and values. Pad the values before exporting.",
    "head_size": "The kernels need a head size that is a multiple of 8. Pad the heads before exporting.",
    "head_mapping": "Reorder the query heads before exporting, so that neighbouring heads share a KV head.",
    "shared_kv": "Export with a cache of its own for each layer.",
    "cache_update": "Export with a growing cache that holds every key, after rotary, as attention reads it.",
    "weights_used": "Export without attention weights as outputs (output_attentions=False).",
    "score_function": "Only a scale, a softcap, additive masks and sinks fit the operator. Export without the rest.",
    "layout": "Export with dynamic batch and sequence axes. If the model has them, report it as a fault.",
    "operator_form": "Fuse the export from before it was optimized.",
    "padding_leak": "Export so that every layer applies attention_mask.",
    "in_loop": "Export one decoding step, without the generation loop.",
    "precision": "Convert the model to float32, float16 or bfloat16.",
    "old_opset": "Export with opset 14 or later, or convert the model with onnx.version_converter.",
    "target_feature": "Choose another --target, or a newer --ort-version. `gqa-fuser targets` lists what each can do.",
}


@dataclass(frozen=True)
class Refusal:
    code: str
    node: str
    found: str
    advice: str


class Refuse(Exception):
    """Raised while lifting or planning one layer, and turned into that layer's `Refusal`."""

    def __init__(self, code: str, found: str, *, sees_padding: bool = False) -> None:
        super().__init__(found)
        # Whether the layer may read padded tokens even if the mask goes into its scores.
        self.sees_padding = sees_padding or code in ("layout", "not_causal")
        self.code = code
        self.found = found

    def at(self, node: str) -> Refusal:
        return Refusal(self.code, node, self.found, ADVICE[self.code])
