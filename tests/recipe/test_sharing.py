"""What a model folder reveals about the people in its training set."""

import html
import json
import re

import numpy as np
import pytest
import safetensors.numpy

import voxmood
from helpers.in_process import get_error_in_process, run_in_process
from helpers.recipe import prepare_options, read_rows, read_tsv, write_rows
from helpers.small_study import STATISTICS_ONLY, read_small_rows
from voxmood.experiment.conf_files import find_file, read_yaml
from voxmood.model.directory import load_model
from voxmood.storage.serialization import split_arrays
from voxmood.vectors.baselines import digest_category

SMALL_MODEL = ["--set", "inner_folds=2", "--set", "extractors.ivector={num_gauss: 4, ivector_dim: 3}"]
# The data decide which members `final` stacks, and which reliability metrics (value, interval, n) are defined.
MAX_DATA_DEPENDENT_SIZES = {"fusions": 3, "repeatability": 4}


def train_model(directory, name, rows, setting):
    """Train the default systems on `rows`, with the override `setting`, and return the model folder."""
    arguments = ["--source", write_rows(directory / f"{name}.csv", rows), "--target", "score", "--data", "data"]
    arguments += ["--exp", name, "--stop-stage", 9, *SMALL_MODEL, "--set", setting]
    run_in_process("run.sh", *arguments, cwd=directory)
    return directory / name / "model"


def collect_shapes(model_directory):
    """Return the shape of each array and the length of each list in a model, by its path in the manifest."""
    data, arrays = split_arrays(load_model(model_directory)[0])
    shapes = {}

    def visit_node(node, path):
        if isinstance(node, dict):
            for key, child in node.items():
                visit_node(child, f"{path}.{key}")
        elif isinstance(node, list | tuple):
            shapes[path] = (len(node),)
            for index, child in enumerate(node):
                visit_node(child, f"{path}.{index}")
        elif isinstance(node, str) and node in arrays:
            shapes[path] = np.shape(arrays.pop(node))

    visit_node(data, "model")
    assert not arrays
    return shapes


def test_default_model_shapes_are_independent_of_training_set_size(sheet, tmp_path):
    rows = read_rows(sheet)
    fewer_rows = [row | {"split": "test"} if index < 7 else row for index, row in enumerate(rows)]
    models = [train_model(tmp_path, *corpus, "keep_systems=all") for corpus in (("a", rows), ("b", fewer_rows))]
    # Data on single recordings would have an axis whose length is the training set's size.
    shapes, fewer_shapes = (collect_shapes(model) for model in models)
    for system in ("profile", "prosody", "ivector"):
        assert any(path.startswith(f"model.systems.{system}.") and path.endswith(".weights") for path in shapes)
    for path in shapes.keys() | fewer_shapes.keys():
        if max_size := MAX_DATA_DEPENDENT_SIZES.get(path.split(".")[1]):
            assert max(np.prod(shapes.get(path, ())), np.prod(fewer_shapes.get(path, ()))) <= max_size, path
        else:
            assert shapes.get(path) == fewer_shapes.get(path), path


def test_default_model_keeps_only_the_systems_that_final_uses(sheet, tmp_path):
    model = train_model(tmp_path, "exp", read_rows(sheet)[12:20], "final=prosody")
    manifest = json.loads((model / "manifest.json").read_text())["model"]
    assert [list(manifest[key]) for key in ("systems", "vectors", "extractors")] == [["prosody"], ["prosody"], []]
    assert list(manifest["ubms"]) == ["ivector"]  # for the flag `ubm_fit`
    message = get_error_in_process("steps/score.sh", "--system", "profile", model, sheet, "out", cwd=tmp_path)
    assert "keep_systems=all" in message


@pytest.mark.parametrize("name", ["default", "pretrained"])
def test_bundled_defaults_use_no_kernel_that_stores_training_vectors(name):
    conf = read_yaml(find_file(f"conf/{name}.yaml"))
    assert conf["keep_systems"] == "used"
    assert {system.get("kernel", "linear") for system in conf["systems"].values()} == {"linear"}


def test_model_card_discloses_support_vectors(trained):
    card = " ".join((trained / "model/MODEL_CARD.md").read_text().split())
    assert "It does hold data on single training recordings" in card
    shapes = collect_shapes(trained / "model")
    (vector_count,) = {shape[0] for path, shape in shapes.items() if ".summary." in path and len(shape) == 2}
    assert 10 <= vector_count <= 18
    assert f"summary has {vector_count}." in card
    assert "no row for any one person" not in card


PLANTED_RATINGS = (1.2468, 23.8642)


@pytest.fixture(scope="module")
def planted(sheet, tmp_path_factory):
    """The directory of an experiment with a unique text or number in every input, its rows, and the secret texts."""
    directory, rows = tmp_path_factory.mktemp("quillfeather"), []
    for index, row in enumerate(read_rows(sheet)):
        speaker, is_later = divmod(index, 2)
        rows.append(
            {"id": f"zorblat{index}", "path": row["path"], "speaker": f"vexley{speaker}"}
            | {"split": "train" if speaker < 11 else "test", "gender": "fm"[speaker % 2]}
            | {"visit": f"2031-07-{20 + speaker}" if is_later and speaker < 3 else f"2031-0{5 + is_later}-17"}
            | {"site": "lonely_annex" if speaker == 4 else ["north", "south"][speaker % 4 // 2]}
            | {"interviewer": ["Ottoline Quarrie", "Barnaby Flintwich"][speaker % 3 > 0]}
            | {"rater": ["Hepzibah Thrupp", "Ignatius Vole"][speaker % 2], "dob": f"19{50 + speaker}-11-23"}
            | {"untersucher": ["Wendelin Krautz", "Adelheid Zwirn"][speaker > 5], "mrn": 7351902 + 13 * speaker}
            | {"age": 97.531 if speaker == 0 else 30 + speaker, "dose": 8642.75 if speaker == 1 else ""}
            | {
                "score": PLANTED_RATINGS[index]
                if index < 2
                else 4 + 8 * (speaker % 2) + 6 * (speaker % 4 // 2) + is_later
            }
        )
    conf = STATISTICS_ONLY.replace("vectors: {", "vectors: {prosody: {kind: prosody}, ") + "  p: {input: prosody}\n"
    arguments = prepare_options(directory, write_rows(directory / "grimsditch.csv", rows), conf)
    arguments += ["--confounds", "rater,dob,mrn", "--covariates", "interviewer,gender,site,dob,untersucher,age,dose"]
    output = run_in_process("run.sh", *arguments, cwd=directory)
    assert "The values of interviewer may identify people" in output
    columns = "id", "speaker", "visit", "interviewer", "rater", "dob", "untersucher", "mrn"
    texts = {word for row in rows for column in columns for word in str(row[column]).split()}
    return (
        directory,
        rows,
        texts | {"lonely", "quillfeather", "grimsditch", "run.sh", str(sheet.parent), "97.5", "8642"},
    )


def list_numbers(model_directory):
    """Return every number of the manifest, the arrays and the card."""
    text = "".join((model_directory / name).read_text() for name in ("manifest.json", "MODEL_CARD.md"))
    arrays = safetensors.numpy.load_file(model_directory / "arrays.safetensors").values()
    return np.concatenate([[float(match) for match in re.findall(r"-?\d+\.\d+", text)], *map(np.ravel, arrays)])


def test_model_directory_holds_no_planted_text_or_number(planted):
    directory, rows, texts = planted
    paths = sorted(path for path in (directory / "exp/model").rglob("*") if path.is_file())
    assert {"manifest.json", "arrays.safetensors", "MODEL_CARD.md"} <= {path.name for path in paths}
    content = html.unescape(b"".join(path.read_bytes() for path in paths).decode("latin-1")).lower()
    content = re.sub(r"\d\.\d{7,}", "", content)  # fitted values, whose digits may match by chance
    assert [text for text in texts if text.lower() in content] == []
    for column in ("interviewer", "dob"):
        assert not any(digest_category(column, row[column].casefold()) in content for row in rows)
    assert digest_category("site", "lonely_annex") not in content
    assert digest_category("site", "north") in content
    numbers = list_numbers(directory / "exp/model")
    for number in (*PLANTED_RATINGS, 97.531, 8642.75, *(row["mrn"] for row in rows)):
        assert not np.isclose(numbers, number, rtol=1e-6, atol=0).any(), number


def test_model_stores_rounded_percentiles_and_a_pooled_follow_up_time(planted):
    model, rows = load_model(planted[0] / "exp/model")[0], read_tsv(planted[0] / "exp/prosody.tsv")
    title = "pitch: median (semitones above 100 Hz)"
    pitch = [float(row[title]) for row in rows if int(row["speaker"].removeprefix("vexley")) < 11]
    low, median, high = model.measures.percentiles[:, model.measures.vector.measure_names.index(title)]
    expected = np.percentile(pitch, [5, 50, 95])
    assert (low, median, high) == pytest.approx(expected, abs=(high - low) / 10)
    assert [round(value, 1) for value in (low, median, high)] == [low, median, high]
    assert (model.follow_up.named_visits, model.follow_up.max_elapsed) == ([], (64 + 65 + 66) / 3)


def test_model_scores_with_ordinary_covariates_and_ignores_personal_ones(planted):
    directory, rows, _ = planted
    model = voxmood.load_model(directory / "exp/model", "covariates")
    values = {"untersucher": "Adelheid Zwirn", "age": 40, "dose": ""}

    def predict(gender, site, **others):
        return model.score(rows[0]["path"], covariates=values | {"gender": gender, "site": site} | others).prediction

    assert predict("m", "north") - predict("F", "north") > 3
    assert predict("f", "South") - predict("f", "north") > 2
    assert predict("f", "north", interviewer="Ottoline Quarrie") == predict("f", "north")
    stored = load_model(directory / "exp/model")[0]
    assert stored.get_margin("final+covariates") >= stored.margin


def test_model_card_and_report_say_what_they_hold(planted):
    card = " ".join((planted[0] / "exp/model/MODEL_CARD.md").read_text().split())
    assert "covariate interviewer, but none of its values" in card
    assert "covariate untersucher. Also digests of 2 of its values" in card
    assert "| gender: f, n (%) | 6 (55%) |" in card
    report = (planted[0] / "exp/report.html").read_text()
    assert "This report holds patient data" in report
    assert "hepzibah thrupp" in report


def test_covariate_without_a_shared_value_predicts_the_mean(tmp_path):
    rows = [row | {"dob": f"19{50 + index}-01-02"} for index, row in enumerate(read_small_rows())]
    arguments = prepare_options(tmp_path, write_rows(tmp_path / "s.csv", rows), STATISTICS_ONLY)
    run_in_process("run.sh", *arguments, "--covariates", "dob", cwd=tmp_path)
    mean = np.mean([float(row["score"]) for row in rows if row["split"] == "train"])
    score = voxmood.load_model(tmp_path / "exp/model", "covariates").score(rows[0]["path"])
    assert score.prediction == pytest.approx(mean)
