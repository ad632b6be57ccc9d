"""The registry of vector kinds, which is the imports below, and their substitution by `--vectors NAME=PATH`."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Union

from msgspec.structs import replace

from voxmood.errors import UserError, suggest_name
from voxmood.formats.kaldi.tables import make_absolute
from voxmood.options import get_members_by_tag
from voxmood.vectors.baselines import Columns, Duration, Interviewer, NonSpeech
from voxmood.vectors.contours import Contours
from voxmood.vectors.encoder import Encoder
from voxmood.vectors.lgbp_top import LgbpTop
from voxmood.vectors.praat import Praat
from voxmood.vectors.prosody import Prosody
from voxmood.vectors.spectrum import Spectrum
from voxmood.vectors.statistics import Statistics
from voxmood.vectors.table import Table
from voxmood.vectors.texture import SteadyTexture, Texture
from voxmood.vectors.vector import Join, Vector

VECTOR_KINDS = get_members_by_tag(Vector, globals())

# The type of a stored vector: msgspec reads the tagged union, and mypy the class that all members share.
if TYPE_CHECKING:
    AnyVector = Vector
else:
    AnyVector = Union[*VECTOR_KINDS.values()]


def parse_vector_paths(assignments: Iterable[str]) -> dict[str, str]:
    """Return absolute paths by vector name."""
    paths = {}
    for assignment in assignments:
        name, _, path = assignment.partition("=")
        if not path or not os.path.exists(make_absolute(path)):
            raise UserError(f"--vectors {assignment}: write it as NAME=PATH, with a path that exists.")
        paths[name] = make_absolute(path)
    return paths


def apply_vector_paths(
    vectors: Mapping[str, Vector], paths: Mapping[str, str], owner: str, front_end: str | None = None
) -> dict[str, Vector]:
    """Substitute `paths` into the `vectors` of `owner`. Given a `front_end`, an encoder may replace any kind."""
    result = dict(vectors)
    for name, path in paths.items():
        if (vector := vectors.get(name)) is None:
            raise UserError(f"--vectors: {owner} has no vectors '{name}'. {suggest_name(name, vectors)}")
        if not os.path.isdir(path):
            result[name] = Table(path=path)
        elif isinstance(vector, Encoder):
            result[name] = replace(vector, encoder=path)
        elif front_end:
            result[name] = Encoder(encoder=path, front_end=vector.front_end or front_end)
        else:
            raise UserError(f"--vectors {name}: {path} is a directory, but '{name}' is not an encoder. Give a file.")
    return result
