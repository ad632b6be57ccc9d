"""The base class of every learner. docs/development.md shows how to add one."""

from typing import Annotated, ClassVar

import msgspec
import numpy as np

from voxmood.errors import UserError
from voxmood.learners.training_vectors import ProjectionOptions, TrainingInputs

Parameters = dict[str, np.ndarray]  # a learner's fitted state, as stored in the model directory
Positive = Annotated[float, msgspec.Meta(ge=1e-9)]
NonNegative = Annotated[float, msgspec.Meta(ge=0)]
ABSENT_CLASS = -30.0  # the logit of a class with no training vector


class Learner(msgspec.Struct, frozen=True, kw_only=True, tag_field="learner"):
    """A regression and classification algorithm. Its tag is its YAML name, and its fields are its hyperparameters.

    Subclasses define the `fit_*` and `predict_*` methods. Inputs are already projected as the fields below specify,
    and contain no NaN. Targets are never constant.
    """

    version: int = 1  # of the prediction formula; see `Vector.version`
    older_versions: ClassVar[tuple[int, ...]] = ()
    aliases: ClassVar[tuple[str, ...]] = ()  # alternative YAML names

    length_norm: bool = False  # scale each vector to unit length
    pca: Annotated[int, msgspec.Meta(ge=0)] = 0  # principal components to keep; 0 disables PCA
    standardise: bool = True  # scale each input to mean 0 and variance 1
    clip: NonNegative = 0.0  # clip each input at this many standard deviations; 0 disables clipping

    def __post_init__(self) -> None:
        if self.clip and not self.standardise:
            raise UserError(f"clip is {self.clip:g}, but standardise is false. Remove clip, or set standardise: true.")

    def fit_scores(self, inputs: TrainingInputs, scores: np.ndarray, limits: tuple[float, float]) -> Parameters:
        """Fit a regressor to (vectors,) `scores`. `limits` are the minimum and maximum of the rating scale."""
        raise NotImplementedError

    def predict_scores(self, parameters: Parameters, inputs: np.ndarray) -> np.ndarray:
        """Return (vectors, 1) scores for (vectors, dimensions) `inputs`."""
        raise NotImplementedError

    def fit_classes(self, inputs: TrainingInputs, classes: np.ndarray, num_classes: int) -> Parameters:
        """Fit a classifier to the indices `classes`, of which some may be absent. Weight classes equally, for UAR."""
        raise NotImplementedError

    def predict_classes(self, parameters: Parameters, inputs: np.ndarray) -> np.ndarray:
        """Return (vectors, classes) probabilities for (vectors, dimensions) `inputs`."""
        raise NotImplementedError

    @property
    def projection_options(self) -> ProjectionOptions:
        return ProjectionOptions(self.length_norm, self.pca, self.standardise, self.clip, centre=True)

    def vectors_kept(self, parameters: Parameters) -> int:
        """Return the number of individual training vectors in `parameters`, for the model card's warning."""
        return 0
