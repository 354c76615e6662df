"""Whether real models, published with one command, answer in Chromium as a page would ask them.

Usage: browser_answers.py [chat] [webgpu] [speech] [download]. The last needs Xenova/whisper-tiny, which it fetches.
Needs what browser_dtypes.py needs. Exits with an error if an answer is wrong.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from browser_dtypes import SENTENCE, published
from common import STORE, fused, print_table
from support import web_page
from support.speech import spoken

QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris"
WORDS = 24  # more tokens than the sentence has
web_page.PATIENCE = 3600  # a software adapter takes minutes for a token

# A row of the table, and whether its answer is right.
Checked = tuple[list[str], bool]


def asked(name: str, folder: Path, task: str, given: object, tokens: int, **options: str) -> list[str]:
    with web_page.Page() as page:
        answer = page.run(folder, task, given, tokens, **options)
        size = sum(path.stat().st_size for file in page.opened for path in folder.glob(f"onnx/{file}*"))
        shown = ", ".join(f"`{key}: {value}`" for key, value in options.items()) or "none"
        row = [name, shown, ", ".join(page.opened), f"{size / 1e6:.1f}", answer.strip()]
    print(*row, sep=" | ", file=sys.stderr, flush=True)
    return row


def chat() -> Iterator[Checked]:
    for options in ({}, {"dtype": "fp32"}, {"dtype": "q4"}):
        row = asked("SmolLM2-135M", published("smollm2"), "chat", QUESTION, 6, **options)
        yield row, row[-1] == ANSWER


def webgpu() -> Iterator[Checked]:
    row = asked("SmolLM2-135M", published("smollm2"), "chat", QUESTION, 3, dtype="q4", device="webgpu")
    yield row, row[-1].split() == ANSWER.split()[:3]


def speech() -> Iterator[Checked]:
    for options in ({}, {"dtype": "q4"}):
        row = asked("whisper-tiny", published("whisper-tiny"), "speech", spoken(SENTENCE).tolist(), WORDS, **options)
        yield row, row[-1].lower() == SENTENCE.lower()


def download() -> Iterator[Checked]:
    original = STORE.absolute() / "xenova-whisper"
    if not original.exists():
        from huggingface_hub import snapshot_download

        snapshot_download("Xenova/whisper-tiny", local_dir=original)
    sound = spoken(SENTENCE).tolist()
    for options in ({}, {"dtype": "fp32"}):
        before = asked("Xenova/whisper-tiny", original, "speech", sound, WORDS, **options)
        after = asked("The same, fused", fused(original.name, verifies=True), "speech", sound, WORDS, **options)
        yield before, bool(before[-1])
        yield after, after[-1] == before[-1]


def main() -> None:
    parts = (chat, webgpu, speech, download)
    checked = [each for part in [part for part in parts if part.__name__ in sys.argv[1:]] or parts for each in part()]
    print_table(["Model", "Options", "Files", "MB", "Answer"], [row for row, _ in checked])
    sys.exit(None if all(is_right for _, is_right in checked) else "An answer is wrong.")


if __name__ == "__main__":
    main()
