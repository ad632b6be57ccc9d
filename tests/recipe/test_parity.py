"""Training and scoring agree: steps/score.sh reproduces each system's held-out predictions, and the flags."""

import shutil
from unittest import mock

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

from helpers.audio import make_noise, make_vowel, write_audio
from helpers.faces import make_talking_face, write_mp4
from helpers.in_process import run_in_process
from helpers.recipe import prepare_options, read_rows, read_tsv, write_rows
from helpers.released import unpack_archive
from helpers.small_study import write_small_sheet
from helpers.tables import assert_rows_match
from voxmood.analysis import encoders
from voxmood.corpora.synthetic.voice import SAMPLE_RATE, Voice, synthesise_speech
from voxmood.model.schema import Model
from voxmood.model.scorer import Scorer

NETWORK = (
    "width: 4, size: 0.06, steps: 20, first_snapshot: 10, snapshot_every: 10, snapshots: 2, batch_size: 16, "
    "learning_rate: 0.003, chunk_step: 4, precision: float32"
)
INPUTS = f"""\
inner_folds: 2
degraded_copies: 1
front_ends:
  whole: {{mfcc_config: conf/mfcc.conf, vad_config: conf/vad.conf}}
  cut: {{mfcc_config: conf/mfcc.conf, vad_config: conf/vad.conf, cut_silence: true}}
extractors:
  iv: {{num_gauss: 4, ivector_dim: 4, num_iters: 2, window: 1}}
networks:
  dnn: {{architecture: dnn, members: folds, {NETWORK}}}
  gru: {{architecture: gru, {NETWORK}}}
  cnn: {{architecture: cnn, predicts: class, {NETWORK}}}
  attention: {{architecture: dnn, attention_chunks: 4, {NETWORK}}}
vectors:
  statistics: {{kind: statistics}}
  prosody: {{kind: prosody}}
  contours: {{kind: contours}}
  texture: {{kind: texture}}
  steady: {{kind: steady_texture, front_end: cut}}
  cut-prosody: {{kind: prosody, front_end: cut}}
  table: {{path: vectors.csv}}
  video: {{kind: lgbp_top, planes: 1}}
  encoder: {{encoder: encoder}}
  profile: {{join: [prosody, contours, statistics, texture]}}
  table-and-statistics: {{join: [table, statistics]}}
  video-and-statistics: {{join: [video, statistics]}}
"""
SYSTEMS = {
    "ivector": "{input: iv, learner: ridge, length_norm: true, alpha: [0.1, 1]}",
    "windows": "{input: iv, windows: true, pca: 3, learner: glm}",
    "statistics": "{input: statistics, learner: svm, kernel: rbf, C: 3}",
    "prosody": "{input: prosody, learner: svr, clip: 2}",
    "contours": "{input: contours, learner: ridge, kernel: intersection, standardise: false}",
    "texture": "{input: texture, learner: ridge, per_part: true}",
    "steady": "{input: steady, learner: ridge, steadiness: 0.1}",
    "cut-prosody": "{input: cut-prosody, clip: 2}",
    "profile": "{input: profile, learner: ridge, kernel: rbf, clip: 4, alpha: 0.1}",
    "table": "{input: table, learner: rvm}",
    "video": "{input: video, learner: glm, pca: 2, standardise: false}",
    "encoder": "{input: encoder, layers: upper}",
    "table-and-statistics": "{input: table-and-statistics, alpha: 0.1}",
    "video-and-statistics": "{input: video-and-statistics, alpha: 0.1}",
    "one-part": "{input: statistics, parts: [free]}",
    "dnn": "{input: dnn, pooling: weighted}",
    "gru": "{input: gru, pooling: max, ensemble: false}",
    "cnn": "{input: cnn, pooling: histogram}",
    "attention": "{input: attention, pooling: attention}",
}
GATED_SYSTEMS = {  # two-model regression needs scores
    "present": "{input: statistics, predicts: presence, learner: svm}",
    "hard-gate": "{input: iv, pca: 2, learner: glm, gate: present}",
    "soft-gate": "{input: table, pca: 2, learner: glm, gate: present, gate_mode: soft}",
}
COMBINATIONS = """\
fusions:
  fusion: {ivector: 2, table: 1, one-part: 1}
final: {stack: [statistics, windows, table, profile]}
"""
SYSTEMS_BY_TARGET = {"score": SYSTEMS | GATED_SYSTEMS, "level": SYSTEMS}

# A bag has two rows of the part `read` and one of `free`. Each scenario gives the defects of its rows.
ROW_NAMES = ("read1", "read2", "free1")
SCENARIOS = {
    "intact": {},
    "silent-row": {"read2": "silent"},
    "missing-file": {"read1": "missing"},
    "silent-part": {"free1": "silent"},
    "missing-video": {"read2": "no video"},
    "missing-vector": {"read1": "no vector"},
    "all-silent": dict.fromkeys(ROW_NAMES, "silent"),
}
BAGS = [("train", name) for name in [*SCENARIOS, *["intact"] * 8]] + [("test", name) for name in SCENARIOS]

# For each case: the entries of two front ends, and the flags that depend on which of them is used.
FRONT_END_PAIRS = {
    "sample-rates": ("{mfcc_config: 8khz.conf}", "{}", {"narrow_band", "ubm_fit"}),
    "cut-silence": ("{}", "{cut_silence: true}", {"ubm_fit"}),
}
EXPECTED_FLAGS = {"telephone": "narrow_band", "clipped": "clipped", "noisy": "noisy", "short": "little_speech"}
TWO_FRONT_ENDS = """\
inner_folds: 2
front_ends: {{first: {}, second: {}}}
extractors:
  first: {{front_end: first, num_gauss: 4, ivector_dim: 3, num_iters: 1}}
  second: {{front_end: second, num_gauss: 4, ivector_dim: 3, num_iters: 1}}
vectors:
  statistics: {{kind: statistics, front_end: second}}
systems:
  first: {{input: first, alpha: 1}}
  second: {{input: second, alpha: 1}}
  statistics: {{input: statistics, alpha: 1}}
"""


def write_corpus(directory):
    rows, vectors = [], []
    for index, (split, scenario) in enumerate(BAGS):
        rng, bag = np.random.default_rng(index), f"{scenario}-{index}"
        severity, voice = index % 3 / 3 + rng.uniform(0, 0.3), Voice.from_rng(rng, index % 2 == 0)
        for name in ROW_NAMES:
            key, defect = f"{bag}-{name}", SCENARIOS[scenario].get(name)
            samples = synthesise_speech(voice, severity, rng.uniform(1.2, 1.8), rng)
            if defect != "missing":
                write_audio(directory / f"{key}.wav", samples * (defect != "silent"), SAMPLE_RATE)
            # Faces and vectors differ between rows, so including an unusable row would change the prediction.
            if defect != "no video":
                write_mp4(directory / f"{key}.mp4", make_talking_face(rng, 3, severity), rate=5)
            if defect != "no vector":
                vectors.append({"id": key} | {f"v{i}": rng.normal(severity, 0.2) for i in range(3)})
            rows.append(
                {"id": key, "path": f"{key}.wav", "video": f"{key}.mp4", "speaker": bag, "bag": bag, "part": name[:4]}
                | {"split": split, "score": round(24 * severity), "level": ("low", "middle", "high")[index % 3]}
            )
    write_rows(directory / "vectors.csv", vectors)
    write_rows(directory / "sheet.csv", rows)
    write_rows(directory / "held_out.csv", [row for row in rows if row["split"] == "test"], drop=["score", "level"])


@pytest.fixture(scope="module")
def encoder_directory(tmp_path_factory):
    return unpack_archive("models.tar.xz", tmp_path_factory.mktemp("released")) / "encoders/whisper"


@pytest.fixture(scope="module")
def experiments(encoder_directory, tmp_path_factory):
    """A directory with one corpus and two experiments, each named after its target."""
    directory = tmp_path_factory.mktemp("parity")
    write_corpus(directory)
    shutil.copytree(encoder_directory, directory / "encoder")
    for target, systems in SYSTEMS_BY_TARGET.items():
        conf = INPUTS + "systems:\n" + "".join(f"  {name}: {text}\n" for name, text in systems.items()) + COMBINATIONS
        arguments = prepare_options(directory, "sheet.csv", conf, target, exp=target)
        run_in_process("run.sh", *arguments, "--data", "data", cwd=directory, draw_figures=target == "level")
    return directory


@pytest.mark.parametrize(
    ("target", "system"),
    [(target, system) for target, systems in SYSTEMS_BY_TARGET.items() for system in [*systems, "fusion", "final"]],
)
def test_scoring_reproduces_held_out_predictions(target, system, experiments, tmp_path):
    exp = experiments / target
    held_out = read_tsv(exp / ("predictions.tsv" if system == "final" else f"predictions/{system}.tsv"))
    columns = [name for name in held_out[0] if name.startswith(("prediction", "interval_", "class", "p_"))]
    predictions = [tuple(row[name] for name in columns) for row in held_out if row["prediction"]]
    assert len(held_out) == len(SCENARIOS)
    assert len(predictions) >= len(SCENARIOS) - 3
    assert len(set(predictions)) > 1, "a constant prediction would match for any input"

    vectors = ["--vectors", "table=vectors.csv", "--vectors", "encoder=encoder"]
    arguments = ["--nj", 1, "--system", system, *vectors, exp / "model", "held_out.csv", tmp_path]
    # Status 3 means that some rows have no score. Without its video, a bag is still predicted from its other part.
    status = 3 if len(predictions) < len(SCENARIOS) or system == "video" else 0
    run_in_process("steps/score.sh", *arguments, cwd=experiments, status=status)
    scored = {row["bag"]: row for row in read_tsv(tmp_path / "bags.tsv")}
    columns += ["flags"] * (system == "final")
    expected = {row["id"]: {name: row[name] for name in columns} | {"bag": row["id"]} for row in held_out}
    assert scored.keys() == expected.keys()
    assert_rows_match([scored[bag] for bag in expected], list(expected.values()), 1e-3)


def write_degraded_corpus(sheet, directory):
    """Write a corpus of clean training recordings, and test recordings that are named after their degradation."""
    rows = [row | {"id": row["speaker"]} for row in read_rows(sheet)]
    samples, rate = soundfile.read(rows[18]["path"], dtype="float32")
    recordings = {
        "clean": samples,
        "telephone": resample_poly(resample_poly(samples, 1, 2), 2, 1),
        "clipped": np.clip(samples, -samples.std(), samples.std()),
        "noisy": samples + make_noise(len(samples) / rate) * 20 * samples.std() / 3,
        "short": samples[: round(1.2 * rate)],
        "vowel": make_vowel(5) * (np.arange(5 * rate) % rate < 0.7 * rate),
    }
    test_rows = [
        row | {"id": name, "split": "test", "path": write_audio(directory / f"{name}.wav", recording, rate)}
        for row, (name, recording) in zip(rows[18:], recordings.items(), strict=False)
    ]
    write_rows(directory / "held_out.csv", test_rows, drop=["score"])
    return write_rows(directory / "sheet.csv", [*rows[:12], *test_rows])


@pytest.mark.parametrize("case", FRONT_END_PAIRS)
def test_scoring_reproduces_held_out_flags_when_final_uses_the_second_front_end(case, sheet, tmp_path):
    first, second, dependent_flags = FRONT_END_PAIRS[case]
    (tmp_path / "8khz.conf").write_text("--sample-frequency=8000\n--dither=0\n")
    arguments = prepare_options(tmp_path, write_degraded_corpus(sheet, tmp_path), TWO_FRONT_ENDS.format(first, second))

    def read_flags(path):
        return {row["id"]: set(filter(None, row["flags"].split(","))) for row in read_tsv(tmp_path / path)}

    def compute_held_out_flags(final):
        run_in_process("run.sh", *arguments, "--set", f"final={final}", cwd=tmp_path)
        flags = read_flags("exp/predictions.tsv")
        run_in_process("steps/score.sh", "--nj", 1, "exp/model", "held_out.csv", "out", cwd=tmp_path)
        assert read_flags("out/scores.tsv") == flags
        return flags

    first_flags = compute_held_out_flags("first")
    for final in ("second", "statistics"):  # a system that reads a UBM, and one that does not
        flags = compute_held_out_flags(final)
        assert flags["clean"] == set()
        for name, flag in EXPECTED_FLAGS.items():
            assert flag in flags[name], name
        # The control: the first front end gives other flags.
        assert dependent_flags <= {flag for name in flags for flag in first_flags[name] ^ flags[name]}

    # Another system of the last model is judged by the training audio as its own front end measured it.
    run_in_process("steps/score.sh", "--system", "first", "exp/model", "held_out.csv", "other", cwd=tmp_path)
    assert read_flags("other/scores.tsv") == first_flags


def test_model_and_evaluation_stages_pass_the_device_to_scorer_and_encoder(encoder_directory, tmp_path):
    conf = "inner_folds: 2\nvectors: {encoder: {encoder: encoder}}\nsystems: {ridge: {input: encoder, alpha: 1}}\n"
    shutil.copytree(encoder_directory, tmp_path / "encoder")
    arguments = [*prepare_options(tmp_path, write_small_sheet(tmp_path), conf), "--device", "auto"]
    run_in_process("run.sh", *arguments, "--stop-stage", 8, cwd=tmp_path)
    for script in ("steps/fuse.sh", "steps/evaluate.sh"):
        encoders.load_encoder.cache_clear()
        with (
            mock.patch.object(Scorer, "__init__", autospec=True, side_effect=Scorer.__init__) as create_scorer,
            mock.patch.object(encoders, "resolve_device", return_value="cpu") as resolve_encoder_device,
            mock.patch.object(Model, "is_constant", False),  # a model that learnt nothing is not rescored
        ):
            run_in_process(script, "--exp", "exp", "--nj", 1, cwd=tmp_path)
        assert {call.kwargs.get("device") for call in create_scorer.call_args_list} == {"auto"}, script
        assert {call.args[0] for call in resolve_encoder_device.call_args_list} == {"auto"}, script
