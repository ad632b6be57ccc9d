import fcntl
import os
import shutil
import signal

import pytest

from helpers import recipe
from voxmood.corpora.synthetic.demo import write_demo

# A shell's background jobs ignore SIGINT, and every script that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Pin each xdist worker to its own cores. Otherwise every script would start a job on each core of the machine.
if worker_count := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    cores, worker_index = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    os.sched_setaffinity(0, cores[worker_index::worker_count] or cores)


def build_shared_directory(tmp_path_factory, name, build):
    """Return the directory `name`, which `build(directory)` fills once for all xdist workers."""
    base_directory = tmp_path_factory.getbasetemp()
    directory = (base_directory.parent if worker_count else base_directory) / f"shared_{name}"
    marker_file = directory.with_suffix(".done")
    with directory.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not marker_file.exists():
            shutil.rmtree(directory, ignore_errors=True)  # another worker's build may have failed
            directory.mkdir()
            build(directory)
            marker_file.touch()
    return directory


@pytest.fixture(scope="session")
def sheet(tmp_path_factory):
    """The sheet of 30 synthetic speakers: 18 train, 6 dev and 6 test. Read-only."""

    def build(directory):
        write_demo(directory, speakers=30, seconds=5.0)

    return build_shared_directory(tmp_path_factory, "corpus", build) / "recordings.csv"


@pytest.fixture(scope="session")
def trained(sheet, tmp_path_factory):
    """A finished experiment with every type of audio system, from run.sh in the real shell. Read-only."""

    def build(directory):
        recipe.run_script(
            "run.sh", *recipe.prepare_options(directory, sheet, recipe.EVERY_KIND), "--scale", "phq8", cwd=directory
        )

    return build_shared_directory(tmp_path_factory, "trained", build) / "exp"
