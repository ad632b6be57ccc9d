"""Clinical ratings from speech. Research software, not a diagnostic device."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from voxmood.api.scoring import Score, ScoringModel, extract_features, load_model
    from voxmood.api.transformers import IvectorTransformer, MfccTransformer
    from voxmood.errors import UnusableError, UserError
    from voxmood.nnet.pooling import pool, pool_scores

__version__ = "0.4.0"
__all__ = [
    "IvectorTransformer",
    "MfccTransformer",
    "Score",
    "ScoringModel",
    "UnusableError",
    "UserError",
    "extract_features",
    "load_model",
    "pool",
    "pool_scores",
]
_MODULES = ("errors", "nnet.pooling", "api.scoring", "api.transformers")  # in ascending order of import time


def __getattr__(name: str) -> object:
    """Import the public API lazily, since every job imports this package."""
    for module_name in _MODULES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"voxmood.{module_name}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'voxmood' has no attribute '{name}'")
