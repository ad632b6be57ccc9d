import pytest

from helpers.released import unpack_archive
from voxmood.model.directory import load_model, save_model


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The directory with 0.3.0's `models/` and `recordings/`. Read-only."""
    return unpack_archive("models.tar.xz", tmp_path_factory.mktemp("released"), "0.3.0")


@pytest.fixture
def model_directory(released, tmp_path):
    """A writable copy of the model of conf/default.yaml, in the current format."""
    (directory := tmp_path / "model").mkdir()
    save_model(directory, load_model(released / "models/default-scores")[0])
    return directory
