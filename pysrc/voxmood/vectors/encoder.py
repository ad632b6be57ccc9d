import os
from collections.abc import Callable
from typing import ClassVar, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from voxmood.analysis.encoders import EncoderAnalyser, EncoderPin, pool_layers
from voxmood.errors import UserError
from voxmood.vectors.unit_data import Block, UnitData
from voxmood.vectors.vector import Vector


class Encoder(Vector, frozen=True, tag="encoder"):
    """A frozen pretrained encoder: the mean over time of each layer's output, then its standard deviation."""

    encoder: str = ""  # a name on the Hugging Face hub, or a directory
    revision: str | None = None  # a commit or tag on the hub; the default is the newest
    pin: EncoderPin | None = None  # only in a model directory

    implied_by: ClassVar[str] = "encoder"

    def __post_init__(self) -> None:
        if not (self.encoder or self.pin):
            raise UserError("name the encoder, as in `encoder: openai/whisper-base`.")

    @property
    def analyser(self) -> EncoderAnalyser:
        return EncoderAnalyser(self.encoder, self.revision, self.pin)

    def compute(self, unit: UnitData) -> list[Block]:
        pooled = pool_layers([statistics for statistics, _ in unit.analyses(self.analyser, self.front_end)])
        depths = np.linspace(0, 1, len(pooled) // 2).tolist()
        return list(map(Block, pooled, depths + depths, strict=True))

    def with_paths(self, resolve_path: Callable[[str], str]) -> Self:
        is_directory = self.encoder.startswith((".", "/", "~")) or os.path.isdir(self.encoder)
        return replace(self, encoder=resolve_path(self.encoder)) if is_directory else self

    def for_model(self, pin: str) -> Self:
        decoded = msgspec.json.decode(pin, type=EncoderPin)
        return replace(self, encoder=decoded.hub_name or "", revision=decoded.revision, pin=decoded)

    def check_ready(self, name: str, size: int) -> None:
        if not self.encoder:
            remedy = f"Give it with --vectors {name}=DIRECTORY"
            raise UserError(f"this model's encoder was loaded from a directory. {remedy}.")
