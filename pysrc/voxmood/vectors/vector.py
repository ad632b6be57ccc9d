"""The base class of every kind of vector. docs/development.md shows how to add one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, Self

import msgspec

from voxmood.analysis.diarization.diarizer import Diarization
from voxmood.analysis.front_end import Analyser, Mfcc
from voxmood.analysis.graph import Node
from voxmood.analysis.options import FrontEndSpec
from voxmood.data.utterances import Utterance
from voxmood.errors import UserError
from voxmood.storage.digests import DigestCache
from voxmood.vectors.unit_data import Block, UnitData


class Vector(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    """A kind of vector with its options. Its tag is its `kind` in the YAML, and its fields are the other keys.

    A kind must define `compute`. The other methods have defaults that suit a summary of the MFCCs.
    """

    # Increment a kind's default with any change to its formula. A stored model keeps the version that it was trained
    # with, and is rejected unless `older_versions` lists that version and `compute` still implements it.
    version: int = 1
    older_versions: ClassVar[tuple[int, ...]] = ()

    front_end: str = ""  # by name; empty unless `reads_features`
    reads_features: ClassVar[bool] = True
    implied_by: ClassVar[str] = ""  # an option whose presence selects this kind, without a `kind` key
    is_baseline: ClassVar[bool] = False  # it measures a confound that `final` must not read; not allowed in the YAML

    def compute(self, unit: UnitData) -> list[Block]:
        """Return the vector of `unit`, or raise `UnusableError` with the reason."""
        raise NotImplementedError

    @property
    def analyser(self) -> Analyser | None:
        """The analysis of each row's samples that `compute` needs, besides the front end's features."""
        return None

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the other vectors that `compute` reads."""
        return ()

    @property
    def measure_names(self) -> Sequence[str]:
        """A name for each value, if the values are interpretable."""
        return ()

    @property
    def measure_families(self) -> list[str]:
        """The family of each of `measure_names`: the text before its colon."""
        return [name.partition(":")[0] for name in self.measure_names]

    @property
    def reported_variant(self) -> Self:
        """The variant whose named measures are reported, if that differs from the learner's input."""
        return self

    def with_paths(self, resolve_path: Callable[[str], str]) -> Self:
        """Return a copy with `resolve_path` applied to each path in its options."""
        return self

    def obstacle(self, name: str, rows: Sequence[Utterance]) -> str | None:
        """Return why the training `rows` cannot give the vector `name`, if so. Its systems are then omitted."""
        return None

    def row_inputs(self, rows: Sequence[Utterance], cache: DigestCache) -> Sequence[object]:
        """Return a digest of each row's inputs besides its audio. A row is recomputed when that changes."""
        return [None] * len(rows)

    def describe_inputs(self, rows: Sequence[Utterance], cache: DigestCache) -> object:
        """Return the equivalent of `row_inputs` for a whole corpus."""
        return self.row_inputs(rows, cache)

    def for_model(self, pin: str) -> Self:
        """Return the copy that a model directory stores: with the analyser's `pin`, and without local paths."""
        return self

    def check_ready(self, name: str, size: int) -> None:
        """Before scoring, raise `UserError` if the user must supply an input. `size` is the length in training."""


def expand_parts(vectors: Mapping[str, Vector], names: Iterable[str]) -> list[str]:
    """Return those of `names` that are in `vectors`, each after the vectors that it reads."""
    names = [name for name in names if name in vectors]
    return list(dict.fromkeys(part for name in names for part in [*expand_parts(vectors, vectors[name].parts), name]))


class Join(Vector, frozen=True, tag="join"):
    """The concatenation of other vectors, as the input of one learner. A unit needs all of them."""

    join: tuple[str, ...] = ()

    reads_features: ClassVar[bool] = False
    implied_by: ClassVar[str] = "join"

    def __post_init__(self) -> None:
        if not self.join:
            raise UserError("name the vectors to join, as in `join: [prosody, texture]`.")

    @property
    def parts(self) -> tuple[str, ...]:
        return self.join

    def compute(self, unit: UnitData) -> list[Block]:
        return [block for name in self.join for block in unit.get_blocks(name)]


def list_nodes(front_ends: Mapping[str, FrontEndSpec], vectors: Iterable[Vector]) -> list[Node]:
    """Return the nodes that `UnitData` reads for all `front_ends`, and for `vectors` on them."""
    options = {name: spec.front_end for name, spec in front_ends.items() if spec.front_end}
    computed = [vector for vector in vectors if vector.front_end in options]
    analysers = [vector.analyser.bind_front_end(options[vector.front_end]) for vector in computed if vector.analyser]
    return list(dict.fromkeys([*map(Mfcc, options.values()), *[Diarization()] * bool(options), *analysers]))
