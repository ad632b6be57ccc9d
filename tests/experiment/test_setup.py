"""The labels, bags, fits and configuration that stage 0 builds."""

import pytest

from helpers.recipe import IVECTORS_ONLY, ROOT, write_rows
from voxmood.corpora.sheet import read_sheet
from voxmood.errors import UserError
from voxmood.experiment.experiment import FitData
from voxmood.experiment.settings import resolve_settings
from voxmood.experiment.setup import build_experiment
from voxmood.formats.kaldi.tables import assign_keys
from voxmood.stages.graph import StageGraph


def make_rows(count=20, **columns):
    """Return `count` sheet rows. Each of `columns` is a list of leading cells, or a function of the row index."""
    rows = [{"path": f"{i}.wav", "speaker": f"s{i:02}", "y": str(i)} for i in range(count)]
    for name, values in columns.items():
        for index, value in enumerate(map(values, range(count)) if callable(values) else values):
            rows[index][name] = value
    return rows


@pytest.fixture
def make_experiment(tmp_path):
    def build_from_table(table, conf=IVECTORS_ONLY, **options):
        sheet = write_rows(tmp_path / "ratings.csv", table)
        (tmp_path / "conf.yaml").write_text(conf)
        options = {"source": str(sheet), "target": "y", "conf": str(tmp_path / "conf.yaml"), **options}
        settings = resolve_settings(options | {"exp": str(tmp_path / "exp")})
        return build_experiment(settings, assign_keys(read_sheet(sheet)), dry_run=True)

    return build_from_table


def get_labels_by_name(experiment):
    return {experiment.bags[key].name: label for key, label in experiment.labels.items()}


def test_build_experiment_joins_labels_by_id_and_skips_missing(make_experiment):
    experiment = make_experiment(make_rows(y=["", "NA", "n/a", "0"])[::-1])
    assert experiment.task == "regress"
    assert get_labels_by_name(experiment) == {"3.wav": 0} | {f"{i}.wav": i for i in range(4, 20)}
    assert len(experiment.fits[-1].held_out["unlabelled"]) == 3


def test_build_experiment_merges_spelling_variants_of_class(make_experiment):
    experiment = make_experiment(make_rows(y=lambda i: ["Mania", "mania ", "Mania", "None", "NA"][i % 5]))
    assert (experiment.task, set(experiment.labels.values())) == ("classify", {"Mania", "None"})


def test_rating_encodes_rounded_scores_with_scale(make_experiment):
    rating = FitData(experiment := make_experiment(make_rows(), scale="bdi2"), experiment.fits[-1]).rating
    assert rating.encode_labels([13, 13.6, 19, 20, 28, 29], "class").tolist() == [0, 1, 1, 2, 2, 3]
    assert rating.encode_labels([13, 14], "presence").tolist() == [0, 1]
    classes = make_experiment(make_rows(), scale="ymrs", task="classify")
    assert [get_labels_by_name(classes)[f"{i}.wav"] for i in (7, 8)] == ["remission", "hypomania"]


def test_rating_derives_default_scale_from_training_labels(make_experiment):
    experiment = make_experiment(make_rows(split=lambda i: "train" if i < 10 else "test"))
    scale = FitData(experiment, experiment.fits[0]).rating.scale
    assert (scale.low, scale.high, scale.cuts) == (0, 9, (4.5,))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (make_rows(y=["1", "70"]), {"scale": "bdi2"}, r"ratings.csv, line 3: y is 70, off the scale"),
        (make_rows(y=["1", "1O"]), {}, r"line 3: y is '1O', in a column that looks numeric"),
        (make_rows(y=lambda i: "a"), {}, "nothing to learn"),
        (make_rows(y=lambda i: "ab"[i % 2] if i else "c"), {}, "'c' has one training speaker"),
        (make_rows(3), {}, "3 speakers, and needs 4"),
        (make_rows(), {"folds": "21"}, "Set it to 20 or less"),
        (make_rows(), {"target": "yy"}, "Did you mean 'y'"),
        (make_rows(), {"scale": "bdi"}, "unknown scale 'bdi'. The scales are bdi2"),
        (make_rows(), {"confounds": "site"}, "--confounds.*'site'"),
        (make_rows(bag=["v", "v"]), {}, "bag 'v' has speaker 's00'"),
        (make_rows(bag=["v", "v"], speaker=["p", "p"]), {}, "bag 'v' has y '0.0'"),
        (make_rows(split=["train"] * 10 + ["test"] * 9), {}, "line 21: the split is empty"),
        (make_rows(fold=lambda i: str(i % 2), speaker=["p", "p"]), {}, "give each speaker one fold"),
    ],
)
def test_build_experiment_rejects_invalid_sheet(make_experiment, table, options, message):
    with pytest.raises(UserError, match=message):
        make_experiment(table, **options)


def test_plan_fits_separates_speakers_and_duplicate_audio_in_all_folds(make_experiment, tmp_path):
    for name in ("0.wav", "39.wav"):
        (tmp_path / name).write_bytes(b"the same")
    experiment = make_experiment(make_rows(40, speaker=lambda i: f"s{i // 2}"), folds="4")

    def get_speakers(keys):
        return {experiment.bags[key].speaker.replace("s19", "s0") for key in keys}

    assert [fit.name for fit in experiment.fits] == ["fold1", "fold2", "fold3", "fold4", "main"]
    assert sorted(key for fit in experiment.fits[:-1] for key in fit.held_out["cv"]) == sorted(
        experiment.fits[-1].train
    )
    for fit in experiment.fits:
        assert not get_speakers(fit.train) & get_speakers(fit.held_out.get("cv", ()))
        assert not get_speakers(fit.inner[0]) & get_speakers(fit.inner[1])


def test_plan_fits_cross_validates_when_test_set_is_unlabelled(make_experiment):
    experiment = make_experiment(make_rows(split=lambda i: "test" if i < 3 else "train", y=["", "", ""]))
    assert (len(experiment.fits), len(experiment.fits[-1].held_out["test"])) == (6, 3)


def test_plan_fits_excludes_background_of_held_out_speakers(make_experiment, tmp_path):
    extra = write_rows(tmp_path / "extra.csv", [{"path": "a.wav", "speaker": "s19"}, {"path": "b.wav", "speaker": "x"}])
    experiment = make_experiment(make_rows(split=lambda i: "train" if i < 10 else "test"), background=str(extra))
    assert [experiment.bags[key].speaker for key in experiment.fits[0].background] == ["x"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("systems.ridge.lerner=glm", "systems.ridge: unknown key 'lerner'. Did you mean 'learner'"),
        ("sytsems.a.input=iv", "Did you mean 'systems'"),
        ("systems.ridge.input=ivv", "Did you mean 'iv'"),
        ("systems.ridge.learner=rigde", "Did you mean 'ridge'"),
        ("systems.ridge.alpha=0", "alpha is '0', but it must be at least"),
        ("vectors.v.kind=duration", "kind is 'duration', but that is not one of its values"),
        ("vectors.v={kind: texture, version: 2}", "unknown key 'version'"),
        ("systems.ridge.pooling=max", "which reads vectors: unknown key 'pooling'"),
        ("systems.ridge.gate=ridge", "a gate needs `predicts: presence`"),
        ("systems.ridge.pca=7", "6 dimensions allow at most 6. Set pca to 6 or less"),
        ("systems.final.input=iv", "reserved"),
        ("extractors.iv.num_gauss=many", "must be a number"),
        ("extractors.iv.num_gauss=100000", "at most 4096"),
        ("extractors.iv.front_end=mfc", "Did you mean 'mfcc'"),
        ("fusions.f=[ridge, rigde]", "Did you mean 'ridge'"),
        ("fusions.f={ridge: -1}", "positive weights"),
        ("final=best", "unknown system 'best'"),
        ("systems.a/b.input=iv", "names a directory"),
    ],
)
def test_read_config_rejects_invalid_override(make_experiment, override, message):
    with pytest.raises(UserError, match=message):
        make_experiment(make_rows(), set=[override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (IVECTORS_ONLY + "  ridge: {input: iv}\n", "line 6, .*: duplicate key 'ridge'"),
        (IVECTORS_ONLY.replace("  iv", "\tiv"), r"line 3, '\\tiv"),
        ("extends: conf.yaml\n", "extends itself"),
        ("", "no system predicts"),
    ],
)
def test_read_yaml_rejects_invalid_file(make_experiment, text, message):
    with pytest.raises(UserError, match=message):
        make_experiment(make_rows(), text)


def test_read_yaml_accepts_bom_and_crlf(make_experiment):
    assert (
        make_experiment(make_rows(), "\ufeff" + IVECTORS_ONLY.replace("\n", "\r\n")).config
        == make_experiment(make_rows()).config
    )


def test_avec2014_config_shares_statistics_per_ubm(make_experiment):
    table = make_rows(split=lambda i: ["train", "train", "dev", "test"][i % 4])
    graph = StageGraph(make_experiment(table, (ROOT / "conf/avec2014.yaml").read_text()), dry_run=True)
    directories = [output.directory.parent.name for output in graph.get_targets(3)]
    assert (len(graph.get_targets(2)), directories.count("stats"), directories.count("extractor")) == (6, 6, 36 + 3)
    assert {"VO-S5", "AV-S4", "AO-S1+VO-S5"} < graph.experiment.config.left_out.keys()
    assert graph.experiment.config.final.members == ("AO-S1", "AO-S2", "AO-S3")


def test_avec2018_config_shares_18_networks_among_24_poolings(make_experiment):
    table = make_rows(split=lambda i: ["train", "train", "dev", "test"][i % 4])
    graph = StageGraph(make_experiment(table, "extends: conf/avec2018.yaml"), dry_run=True)
    assert (len(graph.get_targets(6)), len(graph.get_targets(7))) == (18, 24)
