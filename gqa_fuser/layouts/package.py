"""What a folder layout is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gqa_fuser.analysis.inference import Facts
from gqa_fuser.files.config import Config
from gqa_fuser.files.destination import Destination
from gqa_fuser.graph.model import Model
from gqa_fuser.ir.block import AttentionBlock
from gqa_fuser.ir.settings import Settings
from gqa_fuser.options import Options
from gqa_fuser.report import FuseReport, Restriction


@dataclass(frozen=True)
class LayoutJob:
    model: Model
    facts: Facts  # of the original
    blocks: Sequence[AttentionBlock]
    settings: Settings
    report: FuseReport
    output: Path
    name: str | None = None  # the path that one graph of several keeps, from the folder of its config files

    @property
    def config(self) -> Config:
        return self.settings.config

    @property
    def options(self) -> Options:
        return self.settings.options


@dataclass(frozen=True)
class LaidOut:
    model: Model
    destination: Destination
    warnings: tuple[str, ...] = ()
    cache_bytes: int | None = None
    consumer: str | None = None
    keeps: tuple[str, ...] = ()  # the codes of further restrictions that this folder keeps its consumer from
    restrictions: tuple[Restriction, ...] = ()  # that the layout has added
