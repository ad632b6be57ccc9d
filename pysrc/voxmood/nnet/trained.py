"""A trained network as arrays, which can be stored and inspected without torch."""

from dataclasses import dataclass

import numpy as np

from voxmood.nnet.options import NetworkOptions

STEPS_PER_LOSS = 50


@dataclass(frozen=True)
class TrainedNetwork:
    options: NetworkOptions
    num_classes: int  # 0 for a score
    input_mean: np.ndarray
    input_scale: np.ndarray
    target_mean: float  # a score is target_mean + target_scale * output
    target_scale: float
    snapshots: list[dict[str, np.ndarray]]  # weights by name; the first is the single model
    losses: list[float]  # the mean training loss of every STEPS_PER_LOSS steps
