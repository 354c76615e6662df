"""Run one other fuser on some models. peer_coverage.py starts this in the peers' environment.

Usage: peers.py NAME OUT MODEL.onnx ...   writes OUT/<the model's folder name>/model.onnx where the fuser finishes
"""

from __future__ import annotations

import json
import sys
import traceback
from pathlib import Path

import onnx


def onnxruntime_optimizer(source: Path, target: Path) -> None:
    """The steps of onnxruntime's own LLaMA conversion script."""
    from onnxruntime.transformers.convert_generation import replace_mha_with_gqa
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    config, options = json.loads(source.with_name("config.json").read_text()), FusionOptions("gpt2")
    options.use_multi_head_attention = True
    heads = config.get("num_attention_heads", 0)
    model = optimize_model(str(source), "gpt2", heads, config.get("hidden_size", 0), options, opt_level=0)
    model = replace_mha_with_gqa(model, "attention_mask", config.get("num_key_value_heads", heads))
    model.prune_graph()
    model.save_model_to_file(str(target))


def onnxscript(source: Path, target: Path) -> None:
    import onnx_ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    onnx_ir.save(optimize_for_ort(onnx_ir.from_proto(onnx.load(source)))[0], target)


def transformers(source: Path, target: Path) -> None:
    import onnx_ir
    from transformers.exporters.onnxruntime_fusions import fuse_for_onnxruntime

    fuse_for_onnxruntime(model := onnx_ir.from_proto(onnx.load(source)), "cpu")
    onnx_ir.save(model, target)


def modelopt(source: Path, target: Path) -> None:
    from modelopt.onnx.graph_surgery import replace_attention_with_gqa

    half = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in onnx.load(source).graph.initializer)
    dtype = "float16" if half else "float32"
    replace_attention_with_gqa(str(source), str(target), str(source.parent), 256, dtype, False, verbose=False)


PEERS = {peer.__name__: peer for peer in (onnxruntime_optimizer, onnxscript, transformers, modelopt)}

if __name__ == "__main__":
    for path in map(Path, sys.argv[3:]):
        (folder := Path(sys.argv[2], path.parent.name)).mkdir(parents=True)
        try:
            PEERS[sys.argv[1]](path, folder / "model.onnx")
        except ImportError:
            raise
        except Exception:
            traceback.print_exc()
