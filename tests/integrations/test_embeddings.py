"""all-MiniLM-L6-v2, which has no causal attention, from its checkpoint to a page."""

import shutil

import numpy as np
from support import command, require_modules
from support.web_page import Page

SENTENCES = ["A cat sleeps on the sofa.", "The kitten is napping on a couch.", "Interest rates rose again in March."]
LEAST_COSINES = {"fp16": 0.999, None: 0.98, "q4": 0.9, "q4f16": 0.9}  # against float32's embedding


def test_a_page_embeds_sentences_in_every_dtype(downloads, tmp_path):
    require_modules("optimum")
    from optimum.exporters.onnx import main_export

    export, web = tmp_path / "export", tmp_path / "web"
    main_export("sentence-transformers/all-MiniLM-L6-v2", export, library_name="transformers", do_validation=False)
    done = command("fuse", export, "-o", web, "--layout", "transformers.js", "--precision", "all")
    assert done.returncode == 0, done.stdout + done.stderr
    assert (web / "onnx/model_quantized.onnx").stat().st_size < 27e6
    with Page() as page:
        exact = np.array(page.run(web, "embedding", SENTENCES, dtype="fp32"))
        assert exact[0] @ exact[1] > 0.5 > exact[0] @ exact[2]
        for dtype, least in LEAST_COSINES.items():
            found = np.array(page.run(web, "embedding", SENTENCES, dtype=dtype))
            assert (found * exact).sum(axis=1).min() > least
    shutil.rmtree(tmp_path)
