"""Network options, with the defaults of Ren et al. (2019)."""

from dataclasses import dataclass
from typing import Annotated, Literal

from voxmood.errors import UserError
from voxmood.options import option


@dataclass(frozen=True)
class NetworkOptions:
    architecture: Annotated[Literal["dnn", "gru", "cnn"], option("kind of network")] = "cnn"
    width: Annotated[int, option("frames in a chunk", ge=1, le=512)] = 16
    size: Annotated[float, option("factor on the paper's layer sizes", ge=0.001, le=4)] = 1.0
    steps: Annotated[int, option("training steps", ge=1)] = 6000
    batch_size: Annotated[int, option("chunks in a training step", ge=1, le=8192)] = 128
    learning_rate: Annotated[float, option("Adam's initial learning rate", ge=0)] = 1e-3
    decay: Annotated[float, option("factor on the learning rate, every decay_every steps", ge=0, le=1)] = 0.9
    decay_every: Annotated[int, option("steps between decays of the learning rate", ge=1)] = 50
    first_snapshot: Annotated[int, option("step of the first snapshot, which is the single model", ge=1)] = 5000
    snapshot_every: Annotated[int, option("steps between snapshots", ge=1)] = 100
    snapshots: Annotated[int, option("snapshots in the ensemble", ge=1, le=100)] = 10
    dropout: Annotated[float, option("fraction of output-layer inputs dropped in training", ge=0, le=0.95)] = 0.0
    weight_decay: Annotated[float, option("decoupled weight decay, as in AdamW", ge=0)] = 0.0
    balanced: Annotated[bool, option("sample classes, then bags, uniformly; otherwise chunks uniformly")] = False
    attention_chunks: Annotated[
        int, option("train on bags, pooling this many chunks of each by gated attention; 0 trains on chunks", ge=0)
    ] = 0
    chunk_step: Annotated[int, option("frames between chunks when predicting", ge=1)] = 1
    precision: Annotated[
        Literal["auto", "float32", "bfloat16"], option("dtype of hidden layers; auto is bfloat16 if the CPU has it")
    ] = "auto"

    def __post_init__(self) -> None:
        if self.attention_chunks and self.batch_size % self.attention_chunks:
            cause = f"batch_size ({self.batch_size}) must be a multiple of attention_chunks"
            raise UserError(f"{cause}. Change one of them.")
        last_step = self.first_snapshot + (self.snapshots - 1) * self.snapshot_every
        if last_step > self.steps:
            raise UserError(
                f"the last snapshot falls at step {last_step}, but training has {self.steps} steps. "
                "Raise steps, or lower first_snapshot, snapshot_every or snapshots."
            )

    @property
    def snapshot_steps(self) -> range:
        return range(self.first_snapshot, self.steps + 1, self.snapshot_every)[: self.snapshots]

    def get_learning_rate(self, completed_steps: int) -> float:
        return self.learning_rate * self.decay ** (completed_steps // self.decay_every)
