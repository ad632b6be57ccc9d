from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from msgspec.structs import replace

from voxmood.data.utterances import Utterance
from voxmood.errors import UnusableError, UserError
from voxmood.formats.kaldi.tables import get_archive_path, read_table
from voxmood.formats.vector_tables import read_vectors
from voxmood.storage.digests import DigestCache, digest_bytes, get_file_signature
from voxmood.vectors.unit_data import Block, UnitData
from voxmood.vectors.vector import Vector


class Table(Vector, frozen=True, tag="table"):
    """Vectors that another program computed, by row id or bag: the mean over the unit's rows."""

    path: str = ""  # an scp, an archive or a table

    reads_features: ClassVar[bool] = False
    implied_by: ClassVar[str] = "path"

    def compute(self, unit: UnitData) -> list[Block]:
        if not (vectors := [vector for vector in self._get_entries(unit.rows) if vector is not None]):
            raise UnusableError(f"the precomputed vectors have no entry '{unit.rows[0].id}'; add it")
        return [Block(np.mean(vectors, axis=0))]

    def with_paths(self, resolve_path: Callable[[str], str]) -> Self:
        return replace(self, path=self.path and resolve_path(self.path))

    def obstacle(self, name: str, rows: Sequence[Utterance]) -> str | None:
        return None if self.path else f"no vectors were given (--vectors {name}=FILE)"

    def row_inputs(self, rows: Sequence[Utterance], cache: DigestCache) -> list[str]:
        return ["" if vector is None else digest_bytes(vector.tobytes()) for vector in self._get_entries(rows)]

    def describe_inputs(self, rows: Sequence[Utterance], cache: DigestCache) -> object:
        """Return the files' digests, so that later stages need not read a large table."""
        specifiers = read_table(Path(self.path)).values() if self.path.endswith(".scp") else ()
        archives = [get_file_signature(path) for path in sorted(set(map(get_archive_path, specifiers)))]
        return cache.digest_files([self.path])[self.path], archives, [(row.id, row.columns.get("bag")) for row in rows]

    def for_model(self, pin: str) -> Self:
        return replace(self, path="")

    def check_ready(self, name: str, size: int) -> None:
        if not self.path:
            raise UserError(f"this model reads precomputed vectors. Give them with --vectors {name}=FILE.")
        table = _read_cached(self.path, get_file_signature(self.path))
        if (actual_size := len(next(iter(table.values())))) != size:
            raise UserError(f"--vectors {name}: they have {actual_size} values, but the model expects {size}.")

    def _get_entries(self, rows: Sequence[Utterance]) -> list[np.ndarray | None]:
        table = _read_cached(self.path, get_file_signature(self.path))
        return [table.get(row.id, table.get(row.columns.get("bag", ""))) for row in rows]


@lru_cache(maxsize=8)
def _read_cached(path: str, signature: str) -> dict[str, np.ndarray]:
    return read_vectors(Path(path))  # `signature` only invalidates the cache
