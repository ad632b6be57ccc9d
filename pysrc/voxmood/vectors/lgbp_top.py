"""The `lgbp_top` vector. The `video` package is imported at use, since it loads scikit-image and PyAV."""

from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from voxmood.data.utterances import Utterance
from voxmood.errors import UnusableError
from voxmood.storage.digests import DigestCache
from voxmood.vectors.unit_data import Block, UnitData
from voxmood.vectors.vector import Vector


class LgbpTop(Vector, frozen=True, tag="lgbp_top"):
    """Histograms of the face's local Gabor binary patterns, averaged over the unit's videos."""

    version: int = 2  # version 1 detects only upright faces, and ignores the rows' start and end
    older_versions: ClassVar[tuple[int, ...]] = (1,)

    planes: Literal[1, 3] = 1  # XY only, or XY, XT and YT

    reads_features: ClassVar[bool] = False

    def compute(self, unit: UnitData) -> list[Block]:
        from voxmood.vectors.video.lgbp_top import lgbp_top

        spans = defaultdict(list)
        for row in filter(_get_video_path, unit.rows):
            spans[_get_video_path(row)].append((row.start, row.end) if self.version > 1 else (0, None))
        if not spans:
            raise UnusableError("no video; add its path in a video column")
        vectors = [lgbp_top(path, self.planes, [*dict.fromkeys(spans[path])], self.version) for path in sorted(spans)]
        return [Block(np.mean(vectors, axis=0))]

    def obstacle(self, name: str, rows: Sequence[Utterance]) -> str | None:
        if any("video" in row.columns for row in rows):
            return None
        return f"no training row has a video (add a video column, or --vectors {name}=FILE)"

    def row_inputs(self, rows: Sequence[Utterance], cache: DigestCache) -> list[object]:
        digests = cache.digest_files(map(_get_video_path, rows))
        return [(digests[_get_video_path(row)], row.start, row.end) for row in rows]


def _get_video_path(row: Utterance) -> str:
    """Return the `video` column of `row`, or else its audio file, which may be a video with an audio track."""
    return row.columns.get("video") or (row.source.location if row.source and not row.source.is_pipe else "")
