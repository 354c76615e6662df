"""The argument and the result of a folder layout."""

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
    """A fused model, with all that a layout needs to know to write it for a consumer."""

    model: Model
    facts: Facts  # the analysis of the original model
    blocks: Sequence[AttentionBlock]
    settings: Settings
    report: FuseReport
    output: Path
    name: str | None = None  # for one graph of several, the path that it keeps, relative to the config files
    is_renamed: bool = False  # `name` has been given the suffix of a precision, so nothing relies on the input's

    @property
    def config(self) -> Config:
        return self.settings.config

    @property
    def options(self) -> Options:
        return self.settings.options


@dataclass(frozen=True)
class LaidOut:
    """The model as a layout has adapted it, where its files go, and what the layout adds to the report."""

    model: Model
    destination: Destination
    warnings: tuple[str, ...] = ()
    cache_bytes: int | None = None
    consumer: str | None = None
    keeps: tuple[str, ...] = ()  # the codes of further restrictions that the consumer cannot run into with this folder
    restrictions: tuple[Restriction, ...] = ()  # the restrictions that the layout has added
