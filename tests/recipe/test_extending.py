"""The extension examples of docs/development.md, applied to a copy of the recipe."""

import re
import subprocess
import sys

import pytest

from helpers.launching import copy_recipe
from helpers.recipe import (
    ENVIRONMENT,
    ROOT,
    get_error_message,
    parse_stages_with_work,
    prepare_options,
    read_metric,
    read_tsv,
    run_script,
)

PAGE = (ROOT / "docs/development.md").read_text()
TRAINING_SCRIPT = "import sys, helpers.in_process as runner; runner.run_in_process('run.sh', *sys.argv[1:], cwd='.')"
API_SCRIPT = "import sys, voxmood; print(voxmood.load_model('exp/model').score(sys.argv[1]).prediction)"


@pytest.fixture
def checkout(tmp_path):
    copy_recipe(tmp_path)
    edits = re.findall(r"in `(pysrc/\S+)`:\n\n```python\n(.*?)```", PAGE, re.DOTALL)
    # Each extension is one new file, and one line in an existing file.
    assert [(tmp_path / name).exists() and code.count("\n") for name, code in edits] == [False, 1, False, 1]
    for name, code in edits:
        path = tmp_path / name
        path.write_text(path.read_text().replace("from voxmood", code + "from voxmood", 1) if path.exists() else code)
    return tmp_path


def train_example(checkout, sheet, target):
    """Train the page's configuration in one interpreter that imports the copy, and return the held-out predictions."""
    (conf,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    training_command = [sys.executable, "-c", TRAINING_SCRIPT, *prepare_options(checkout, sheet, conf, target)]
    environment = ENVIRONMENT | {"PYTHONPATH": f"{checkout / 'pysrc'}:{ROOT / 'tests'}"}
    subprocess.run(training_command, cwd=checkout, env=environment, check=True)
    return read_tsv(checkout / "exp/predictions.tsv")


def test_new_vector_and_learner_support_regression_scoring_api_and_versions(checkout, sheet):
    held_out = train_example(checkout, sheet, "score")
    assert {row["candidate"] for row in read_tsv(checkout / "exp/sweeps.tsv")} > {"tail=5", "tail=25"}
    assert read_metric(checkout / "exp", "mine", "pearson") > 0.5
    score_command = [checkout / "steps/score.sh", "--nj", 1, "exp/model", sheet, "out"]
    run_script(*score_command, cwd=checkout)
    scores = {row["id"]: float(row["prediction"]) for row in read_tsv(checkout / "out/scores.tsv")}
    expected = [float(row["prediction"]) for row in held_out]
    assert [scores[row["id"]] for row in held_out] == pytest.approx(expected, abs=1e-3)
    api_command = [sys.executable, "-c", API_SCRIPT, sheet.parent / held_out[0]["id"]]
    api_output = subprocess.check_output(api_command, cwd=checkout, env={"PYTHONPATH": str(checkout / "pysrc")})
    assert float(api_output) == pytest.approx(scores[held_out[0]["id"]], abs=1e-3)

    source = checkout / "pysrc/voxmood/vectors/spread.py"
    source.write_text(source.read_text() + "\n    version: int = 2\n")
    assert "trained with version 1 of 'spread'" in get_error_message(*score_command, cwd=checkout)
    plan = run_script(checkout / "run.sh", "--exp", "exp", "--dry-run", cwd=checkout)
    assert parse_stages_with_work(plan) == {5, 8, 9, 10}
    assert "version changed from 1 to 2" in plan
    source.write_text(source.read_text() + "    older_versions = (1,)\n")
    run_script(*score_command, cwd=checkout)


def test_new_vector_and_learner_support_classification(checkout, sheet):
    train_example(checkout, sheet, "gender")
    assert read_metric(checkout / "exp", "mine", "uar") > 60
