"""The learner registry. To register a learner, import its class here."""

from typing import TYPE_CHECKING, Union

from voxmood.learners.gated_ridge import GatedRidge
from voxmood.learners.glm import Glm
from voxmood.learners.learner import Learner
from voxmood.learners.ridge import Ridge
from voxmood.learners.rvm import Rvm
from voxmood.learners.svm import Svm
from voxmood.options import get_members_by_tag

LEARNERS = get_members_by_tag(Learner, globals())

# The type of a stored learner: the tagged union for msgspec, and its base class for mypy.
if TYPE_CHECKING:
    AnyLearner = Learner
else:
    AnyLearner = Union[*LEARNERS.values()]
