"""Record the fixtures in 0.2.0/ with voxmood 0.2.0 (commit f98a602). See README.md.

Usage: python tests/released/record_0_2_0.py RELEASED_CHECKOUT

All code that trains, scores or synthesises audio comes from RELEASED_CHECKOUT, its test helpers included.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import recorder
import soundfile
import soxr
from recorder import FIXTURES, LEVELS, NETWORK_OPTIONS, PARTS, VIDEOS, get_severity, synthesize_speech

VERSION = "0.2.0"
OUTPUT_DIRECTORY = FIXTURES / VERSION

COMMON_CONFIG = f"""\
inner_folds: 2
front_ends:
  mfcc: {{mfcc_config: conf/mfcc.conf, vad_config: conf/vad.conf, deltas: 2}}
  sliding: {{mfcc_config: conf/mfcc.conf, vad_config: conf/vad.conf, deltas: 1, delta_window: 3, cmn_window: 100}}
  chunks: {{mfcc_config: conf/mfcc_chunks.conf, first_coefficient: 1, deltas: 0, voiced_only: false}}
extractors:
  iv: {{num_gauss: 4, ivector_dim: 4, num_iters: 3, window: 1}}
  iv-sliding: {{front_end: sliding, num_gauss: 4, ivector_dim: 3, window: 1, min_divergence: false}}
networks:
  dnn: {{architecture: dnn, members: folds, size: 0.02, learning_rate: 0.01, {NETWORK_OPTIONS}}}
  gru: {{architecture: gru, front_end: chunks, size: 0.02, learning_rate: 0.01, {NETWORK_OPTIONS}}}
  cnn: {{architecture: cnn, front_end: chunks, predicts: class, size: 0.05, learning_rate: 0.003, {NETWORK_OPTIONS}}}
  attention:
    {{architecture: dnn, front_end: chunks, attention_chunks: 4, size: 0.02, learning_rate: 0.01, {NETWORK_OPTIONS}}}
vectors:
  statistics: {{kind: statistics}}
  prosody: {{kind: prosody}}
  contours: {{kind: contours}}
  texture: {{kind: texture}}
  profile: {{join: [prosody, contours, statistics, texture]}}
  joined: {{join: [prosody, statistics]}}  # a kernel machine on all four would be large
  table: {{path: vectors.csv}}
  table-and-statistics: {{join: [table, statistics]}}
  video: {{kind: lgbp_top, planes: 1}}
  whisper: {{encoder: encoders/whisper}}
  wav2vec2: {{encoder: encoders/wav2vec2}}
systems:
  ivector-ridge: {{input: iv, learner: ridge, length_norm: true, alpha: 0.1}}
  ivector-windows-glm: {{input: iv, windows: true, pca: 3, learner: glm}}
  ivector-sliding-rvm: {{input: iv-sliding, learner: rvm}}
  statistics-svm-rbf: {{input: statistics, learner: svm, kernel: rbf, C: 3}}
  statistics-rvm-rbf: {{input: statistics, learner: rvm, kernel: rbf, pca: 4}}
  statistics-ridge-intersection: {{input: statistics, kernel: intersection, standardise: false, alpha: 0.1}}
  prosody-svr-linear: {{input: prosody, learner: svr, clip: 1.5}}
  prosody-svm-intersection: {{input: prosody, learner: svm, kernel: intersection, standardise: false}}
  contours-ridge: {{input: contours, learner: ridge, clip: 4}}
  texture-ridge: {{input: texture, learner: ridge, clip: 4}}
  profile-ridge: {{input: profile, learner: ridge, clip: 4, alpha: 0.1}}
  joined-ridge-rbf: {{input: joined, learner: ridge, clip: 4, kernel: rbf, breadth: 1.4, alpha: 0.1}}
  per-part: {{input: statistics, learner: ridge, per_part: true}}
  one-part: {{input: statistics, learner: ridge, parts: [free]}}
  table-ridge: {{input: table, learner: ridge, alpha: 0.1}}
  table-and-statistics: {{input: table-and-statistics, learner: ridge, alpha: 0.1}}
  whisper: {{input: whisper, learner: ridge}}
  wav2vec2-upper: {{input: wav2vec2, learner: ridge, layers: upper}}
  attention: {{input: attention, pooling: attention}}
  dnn-single: {{input: dnn, pooling: mean, ensemble: false}}
""" + "".join(
    f"  {network}-{rule}: {{input: {network}, pooling: {rule}}}\n"
    for network in ("dnn", "gru", "cnn")
    for rule in ("max", "histogram", "mean", "weighted")
)
FUSIONS = """\
fusions:
  equal: [ivector-ridge, statistics-svm-rbf]
  weighted: {joined-ridge-rbf: 3, dnn-weighted: 1, ivector-windows-glm: 2}
final: {stack: [profile-ridge, joined-ridge-rbf, statistics-svm-rbf, ivector-windows-glm, dnn-mean]}
"""
FINISHED_CONFIG = """\
inner_folds: 2
extractors: {iv: {num_gauss: 4, ivector_dim: 3, num_iters: 3, window: 1}}
vectors: {statistics: {kind: statistics}}
systems: {ivector: {input: iv}, statistics: {input: statistics, alpha: 0.1}}
final: {stack: all}
"""

# `ScoringModel.score` accepts neither precomputed vectors, nor a part, nor a bag of several rows.
TABLE_SYSTEMS = ("table-ridge", "table-and-statistics")
SHEET_SYSTEMS = (*TABLE_SYSTEMS, "per-part", "one-part", "final")
TIMELINE_SYSTEMS = {"scores": "final", "classes": "attention"}
RECORDINGS = ("long", "narrow_band", "clipped", "s10", "s11")
TABLE_NAMES = ("scores.tsv", "bags.tsv", "timeline.tsv")
BAG_SHEET = """\
id,path,speaker,bag,part
a1,s07.flac,a,a,read
a2,s08.flac,a,a,read
a3,long.flac,a,a,free
b1,s09.flac,b,b,read
b2,s12.flac,b,b,free
c1,clipped.flac,c,c,free
"""


def write_recordings(output_directory):
    from helpers.faces import talking_face, write_mp4
    from helpers.recipe import write_rows

    output_directory.mkdir()
    rows = []
    for index in range(12):
        name, severity = f"s{index + 1:02d}", get_severity(index)
        soundfile.write(output_directory / f"{name}.flac", synthesize_speech(severity, 1.5, 100 + index), 16000)
        split = "train" if index < 9 else "test"
        rows.append({"path": f"{name}.flac", "speaker": name, "split": split, "score": round(24 * severity)})
    write_rows(output_directory / "ratings.csv", rows)
    for name, samples, sample_rate in (
        ("long", np.append(synthesize_speech(0.1, 2, 200), synthesize_speech(0.9, 2, 200)), 16000),
        ("narrow_band", soxr.resample(synthesize_speech(0.5, 1.5, 201), 16000, 8000), 8000),
        ("clipped", (100 * synthesize_speech(0.3, 1, 202)).clip(-1, 1), 16000),
    ):
        soundfile.write(output_directory / f"{name}.flac", samples, sample_rate)
    for severity, name in enumerate(VIDEOS.values()):
        write_mp4(output_directory / name, talking_face(np.random.default_rng(severity), 4, severity), rate=5)
    (output_directory / "visits.csv").write_text(BAG_SHEET)
    severity_by_id = {"a1": 0.1, "a2": 0.4, "a3": 0.5, "b1": 0.9, "b2": 0.8, "c1": 0.5}
    recorder.write_vectors(output_directory / "vectors.csv", severity_by_id)


def write_training_corpus(scratch_directory):
    """Write and return the rows of sheet.csv: 21 speakers, each with one bag of two parts."""
    from helpers.faces import talking_face, write_mp4
    from helpers.recipe import write_rows

    rows, severity_by_id = [], {}
    for index in range(21):
        speaker, severity = f"p{index:02d}", get_severity(index)
        write_mp4(scratch_directory / f"{speaker}.mp4", talking_face(np.random.default_rng(index), 4, severity), rate=5)
        for part, samples in zip(PARTS, np.split(synthesize_speech(severity, 6, index), 2), strict=True):
            row_id = f"{speaker}-{part}"
            soundfile.write(scratch_directory / f"{row_id}.wav", samples, 16000)
            severity_by_id[row_id] = severity
            rows.append(
                {"id": row_id, "path": f"{row_id}.wav", "video": f"{speaker}.mp4", "speaker": speaker, "bag": speaker}
                | {"part": part, "split": "train" if index < 18 else "test"}
                | {"score": round(24 * severity), "level": LEVELS[index % 3]}
            )
    write_rows(scratch_directory / "sheet.csv", rows)
    recorder.write_vectors(scratch_directory / "vectors.csv", severity_by_id)
    return rows


def train_models(scratch_directory, fixture_root):
    from helpers.recipe import run

    recorder.write_external_features(scratch_directory / "features", write_training_corpus(scratch_directory))
    recorder.write_encoders(scratch_directory / "encoders")
    shutil.copytree(scratch_directory / "encoders", fixture_root / "encoders")
    regression_config = COMMON_CONFIG + recorder.REGRESSION_SYSTEMS + FUSIONS
    sheet = ["--corpus", "sheet", "--source", "sheet.csv"]
    kaldi = ["--corpus", "kaldi", "--source", "features", "--target", "score"]
    for name, config, options in (
        ("scores", regression_config, [*sheet, "--target", "score", "--scale", "phq8"]),
        ("classes", COMMON_CONFIG + FUSIONS, [*sheet, "--target", "level"]),
        ("kaldi-features", recorder.KALDI_FEATURES_CONFIG, kaldi),
    ):
        (scratch_directory / f"{name}.yaml").write_text(config)
        run("run.sh", *options, "--conf", f"{name}.yaml", "--exp", name, "--nj", 1, cwd=scratch_directory)
        shutil.copytree(scratch_directory / name / "model", fixture_root / "models" / name)
    recorder.write_external_features(fixture_root / "features", recorder.read_rating_rows(fixture_root)[-3:])


def record_api_scores(fixture_root):
    records, recordings_directory = [], fixture_root / "recordings"
    for model_name in ("scores", "classes"):
        for system in dict.fromkeys([*recorder.load_fixture_model(fixture_root, model_name).systems, "final"]):
            if system in (*TABLE_SYSTEMS, "one-part"):
                continue
            model = recorder.load_fixture_model(fixture_root, model_name, system)
            for recording in VIDEOS if system == "video" else RECORDINGS:
                audio, video = f"{recording}.flac", VIDEOS[recording] if system == "video" else None
                score = model.score(recordings_directory / audio, video=video and recordings_directory / video)
                call = {"model": model_name, "system": system, "audio": audio, "video": video}
                records.append(call | recorder.serialize_score(score))
    recorder.write_json_lines(OUTPUT_DIRECTORY / "scores.jsonl", records)


def record_tables(fixture_root):
    calls = {"kaldi-features": ["models/kaldi-features", "features"]}
    for name in ("scores", "classes"):
        for system in SHEET_SYSTEMS:
            vectors = ["--vectors", "table=recordings/vectors.csv"] if system in TABLE_SYSTEMS else []
            calls[f"{name}-{system}"] = ["--system", system, *vectors, f"models/{name}", "recordings/visits.csv"]
        timeline = ["--system", TIMELINE_SYSTEMS[name], "--timeline"]
        calls[f"{name}-timeline"] = [*timeline, f"models/{name}", "recordings/long.flac"]
    recorder.record_score_calls(fixture_root, calls, TABLE_NAMES, OUTPUT_DIRECTORY)


def run_experiment(fixture_root):
    """Run the experiment `exp`, and score its sheet into the output directory `out`."""
    from helpers.recipe import options, run

    sheet = "recordings/ratings.csv"
    run("run.sh", *options(fixture_root, sheet, FINISHED_CONFIG), "--scale", "phq8", "--nj", 1, cwd=fixture_root)
    run("steps/score.sh", "--nj", 1, "--timeline", "exp/model", sheet, "out", cwd=fixture_root)


def main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    checkout = Path(sys.argv[1]).resolve()
    recorder.activate_checkout(checkout, VERSION)
    with recorder.create_work_directories() as (scratch_directory, fixture_root):
        write_recordings(fixture_root / "recordings")
        train_models(scratch_directory, fixture_root)
        record_api_scores(fixture_root)
        record_tables(fixture_root)
        run_experiment(fixture_root)
        finished_names = ["conf.yaml", "exp", "out"]
        recorder.save_fixtures(fixture_root, finished_names, OUTPUT_DIRECTORY, checkout)


if __name__ == "__main__":
    main()
