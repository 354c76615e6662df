"""Whether SmolVLM-256M's three graphs, fused with one command, give the export's text in transformers.js.

Needs Node, and GQA_FUSER_TRANSFORMERS_JS as .ci/consumers.sh sets it.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from pathlib import Path

from common import FUSER, export_folder, quietly
from support.consumers import transformers_js_task
from support.picture import save_picture

QUESTION = "Describe the shapes in this image and their colors."
COUNT = 64


def main() -> None:
    if not (shutil.which("node") and os.environ.get("GQA_FUSER_TRANSFORMERS_JS")):
        sys.exit(__doc__)
    export = export_folder("smolvlm")
    with tempfile.TemporaryDirectory() as scratch:
        fused = Path(scratch, "fused")
        print(quietly(*FUSER, "fuse", export, "-o", fused), flush=True)
        given = {"path": str(save_picture(Path(scratch, "picture.png"))), "question": QUESTION}
        expected = transformers_js_task(export, "image", given, COUNT)
        print("unfused:", repr(expected), flush=True)
        text = transformers_js_task(fused, "image", given, COUNT)
        print("fused:  ", repr(text))
    sys.exit(None if text and text == expected else "The texts differ, or are empty.")


if __name__ == "__main__":
    main()
