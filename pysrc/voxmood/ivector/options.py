"""Options of UBM training and of the i-vector extractor."""

from dataclasses import dataclass
from typing import Annotated, Literal

from voxmood.options import option

MAX_GAUSSIANS = 4096
MAX_RANK = 800


@dataclass(frozen=True)
class UbmOptions:
    num_gauss: Annotated[int, option("Gaussians in the UBM", ge=1, le=MAX_GAUSSIANS)] = 64
    ubm_iters: Annotated[int, option("EM passes over all frames, after sampled initialisation", ge=1, le=1000)] = 1


@dataclass(frozen=True)
class ExtractorOptions:
    ivector_dim: Annotated[int, option("rank of the total-variability matrix", ge=1, le=MAX_RANK)] = 80
    num_iters: Annotated[int, option("EM iterations", ge=1, le=1000)] = 5
    min_divergence: Annotated[bool, option("refit the prior in each iteration, which whitens the i-vectors")] = True
    window: Annotated[float, option("seconds in a window; windows overlap by half", ge=0.5, le=600)] = 5.0
    train_on: Annotated[
        Literal["auto", "files", "windows"],
        option("files or windows; auto selects windows with fewer than 10 files per i-vector dimension"),
    ] = "auto"

    def should_train_on_windows(self, file_count: int) -> bool:
        return file_count < 10 * self.ivector_dim if self.train_on == "auto" else self.train_on == "windows"


@dataclass(frozen=True)
class DeviceOptions:
    device: Annotated[Literal["auto", "cpu", "cuda"], option("cuda computes on a GPU; auto uses the CPU")] = "auto"


@dataclass(frozen=True)
class SeedOptions:
    seed: Annotated[int, option("seed of the random initialisation", ge=0, le=2**31)] = 0
