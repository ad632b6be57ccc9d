"""The wheel, used without a checkout."""

import subprocess
import sys
import zipfile

from helpers.recipe import ENVIRONMENT, ROOT, prepare_options, read_tsv
from helpers.small_study import STATISTICS_ONLY, read_small_rows, write_small_sheet
from voxmood import __version__

ENTRY_POINT = """\
import sys, voxmood.cli
assert '/site/' in voxmood.cli.__file__ and 'numpy' not in sys.modules
sys.exit(voxmood.cli.main())
"""


def test_wheel_initialises_recipe_that_trains_and_scores(tmp_path):
    build_command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build_command, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")  # drops the executable bits, as some installers do
    environment = {name: value for name, value in ENVIRONMENT.items() if not name.startswith("VOXMOOD")}
    environment["PYTHONPATH"] = str(tmp_path / "site")
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # otherwise every process compiles the package again

    def run_command(*arguments, cwd=tmp_path, status=0):
        process = subprocess.run(list(map(str, arguments)), cwd=cwd, env=environment, capture_output=True, text=True)
        assert process.returncode == status, process.stderr
        return process.stdout + process.stderr

    voxmood, recipe = [sys.executable, "-c", ENTRY_POINT], tmp_path / "lab"
    assert __version__ in run_command(*voxmood, "--version")
    run_command(*voxmood, "init", "lab")
    assert "exists already" in run_command(*voxmood, "init", "lab", status=2)
    assert (recipe / "run.sh").read_bytes() == (ROOT / "run.sh").read_bytes()
    run_command(
        "./run.sh", *prepare_options(recipe, write_small_sheet(tmp_path), STATISTICS_ONLY), "--nj", 1, cwd=recipe
    )
    assert not (recipe / ".venv").exists()
    assert "usage: voxmood score" in run_command(*voxmood, "score", "--help")
    run_command(*voxmood, "score", "lab/exp/model", read_small_rows()[0]["path"], "out")
    assert read_tsv(tmp_path / "out/scores.tsv")[0]["status"] == "ok"
