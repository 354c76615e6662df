"""The recipes of docs/pipelines.md, as they are written there."""

import os
import re
import shutil
import sys

import onnx
import pytest
from support import ROOT, op_counts, require_modules, run
from support.consumers import plain_tokens


@pytest.mark.xdist_group("torch")
def test_every_recipe(checkpoint, transformers_5, tmp_path):
    require_modules("optimum", "onnxruntime_genai", "onnxscript")
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=49152, initializer_range=0.2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(small := tmp_path / "small")
    for path in checkpoint.glob("tokenizer*"):
        shutil.copy(path, small)

    page = (ROOT / "docs/pipelines.md").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(small))
    path, printed = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]), []
    for kind, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        env = dict(transformers_5 if "torch.onnx" in code else os.environ, PATH=path)
        printed.append(run(*(["sh", "-ec"] if kind == "sh" else [sys.executable, "-c"]), code, cwd=tmp_path, env=env))

    tokenizer = transformers.AutoTokenizer.from_pretrained(small)
    prompt = tokenizer.encode("The capital of France is")
    expected = plain_tokens(tmp_path / "export/model.onnx", prompt, 8)
    assert printed.count(tokenizer.decode(prompt + expected) + "\n") == 2  # optimum and genai
    assert plain_tokens(tmp_path / "torch-fused.onnx", prompt, 8) == expected
    for name, product in (("int8-fused.onnx", "MatMulInteger"), ("fused-q4.onnx", "MatMulNBits")):
        counts = op_counts(onnx.load(tmp_path / name))
        assert (counts["GroupQueryAttention"], counts[product]) == (2, 11)
        assert len(plain_tokens(tmp_path / name, prompt, 2)) == 2
