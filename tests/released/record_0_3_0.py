"""Record the fixtures in 0.3.0/ with voxmood 0.3.0 (commit ff8f4a2). See README.md.

Usage: python tests/released/record_0_3_0.py RELEASED_CHECKOUT

All code that trains, scores or synthesises audio comes from RELEASED_CHECKOUT, its test helpers included.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import recorder
import soundfile
from recorder import FIXTURES, LEVELS, NETWORK_OPTIONS, PARTS, VIDEOS, get_severity, synthesize_speech

VERSION = "0.3.0"
OUTPUT_DIRECTORY = FIXTURES / VERSION

COMMON_CONFIG = f"""\
inner_folds: 2
degraded_copies: 1
front_ends:
  cut: {{mfcc_config: conf/mfcc.conf, vad_config: conf/vad.conf, deltas: 2, cut_silence: true}}
  sliding: {{mfcc_config: conf/mfcc.conf, vad_config: conf/vad.conf, deltas: 1, delta_window: 3, cmn_window: 100}}
  chunks: {{mfcc_config: conf/mfcc_chunks.conf, first_coefficient: 1, deltas: 0, voiced_only: false}}
  raw: {{mfcc_config: conf/mfcc.conf, vad_config: conf/vad.conf, deltas: 0, normalize_level: false}}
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
  raw-statistics: {{kind: statistics, front_end: raw}}
  prosody: {{kind: prosody}}
  uncut-prosody: {{kind: prosody, front_end: sliding}}
  whole-pauses: {{kind: prosody, whole_pauses: true}}
  contours: {{kind: contours}}
  texture: {{kind: texture}}
  steady_texture: {{kind: steady_texture}}
  praat: {{kind: praat}}
  joined: {{join: [prosody, statistics]}}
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
  statistics-rvm-rbf: {{input: raw-statistics, learner: rvm, kernel: rbf, pca: 4}}
  statistics-ridge-intersection: {{input: raw-statistics, kernel: intersection, standardise: false, alpha: 0.1}}
  statistics-ridge-landmarks: {{input: statistics, kernel: rbf, landmarks: 6, alpha: 0.1}}
  statistics-svm-landmarks: {{input: statistics, learner: svm, kernel: rbf, landmarks: 6}}
  prosody-svr-linear: {{input: prosody, learner: svr, clip: 1.5}}
  prosody-svm-intersection: {{input: uncut-prosody, learner: svm, kernel: intersection, standardise: false}}
  whole-pauses-ridge: {{input: whole-pauses, clip: 4}}
  contours-ridge: {{input: contours, clip: 4}}
  texture-ridge: {{input: texture, clip: 4}}
  steady-texture-ridge: {{input: steady_texture, clip: 4, steadiness: 1}}
  praat-ridge: {{input: praat, clip: 4}}
  joined-ridge: {{input: joined, clip: 4, alpha: 0.1, steadiness: 0.3}}
  joined-ridge-rbf: {{input: joined, clip: 4, kernel: rbf, breadth: 1.4, alpha: 0.1}}
  per-part: {{input: statistics, per_part: true}}
  one-part: {{input: statistics, parts: [free]}}
  table-ridge: {{input: table, alpha: 0.1}}
  table-and-statistics: {{input: table-and-statistics, alpha: 0.1}}
  whisper: {{input: whisper}}
  wav2vec2-upper: {{input: wav2vec2, layers: upper}}
  attention: {{input: attention, pooling: attention}}
  dnn-single: {{input: dnn, pooling: mean, ensemble: false}}
  dnn-mean: {{input: dnn, pooling: mean}}
  dnn-weighted: {{input: dnn, pooling: weighted}}
  gru-max: {{input: gru, pooling: max}}
  gru-mean: {{input: gru, pooling: mean}}
  cnn-histogram: {{input: cnn, pooling: histogram}}
  cnn-weighted: {{input: cnn, pooling: weighted}}
"""
FUSIONS = """\
fusions:
  equal: [ivector-ridge, statistics-svm-rbf]
  weighted: {joined-ridge-rbf: 3, dnn-weighted: 1, ivector-windows-glm: 2}
  tables: [table-ridge, table-and-statistics, per-part]
final: {stack: [joined-ridge, joined-ridge-rbf, statistics-svm-rbf, ivector-windows-glm, dnn-mean]}
"""
DEFAULT_CONFIG = """\
extends: conf/default.yaml
inner_folds: 2
extractors: {ivector: {num_gauss: 4, ivector_dim: 3}}
"""
FINISHED_CONFIG = """\
inner_folds: 2
degraded_copies: 1
front_ends: {mfcc: {mfcc_config: conf/mfcc.conf, vad_config: conf/vad.conf, deltas: 1, cut_silence: true}}
extractors: {iv: {num_gauss: 4, ivector_dim: 3, num_iters: 3, window: 1}}
vectors:
  statistics: {kind: statistics}
  prosody: {kind: prosody, conversation: true}
  joined: {join: [prosody, statistics]}
systems:
  ivector: {input: iv, in_final: false}
  statistics: {input: statistics, alpha: [0.1, 1], steadiness: 0.3}
  joined: {input: joined, clip: 4, alpha: 0.1, steadiness: 0.3}
final: {stack: all}
"""

# `ScoringModel.score` accepts neither precomputed vectors nor a part, which these systems need.
SHEET_ONLY_SYSTEMS = ("table-ridge", "table-and-statistics", "tables", "one-part")
COVARIATES = {"age": 47, "gender": "f"}
INTERVIEW_CASES = (
    ("interview.flac", {}),
    ("interview.flac", {"interview": False}),
    ("interview.flac", {"interview": True, "interviewer_voices": "interviewer_voices"}),
    ("interview.flac", {"turns": "interview.rttm"}),
    ("interview.flac", {"turns": "interview.rttm", "patient": "interviewer"}),
    ("two_channels.flac", {}),
    ("two_channels.flac", {"channel": 0}),
)
TABLE_NAMES = ("scores.tsv", "bags.tsv", "speakers.tsv", "visits.tsv", "conditions.tsv", "timeline.tsv")
FOLLOW_UP_SHEET = """\
id,path,speaker,visit,age,gender,score,turns
a0,s03.flac,a,week_0,30,m,21,
a0-retest,s06.flac,a,week_0,30,m,21,
a4,pauses.flac,a,week_4,30,m,,
b0,s01.flac,b,week_0,62,f,,
b4,interview.flac,b,week_4,62,f,,
c0,two_channels.flac,c,week_0,45,f,5,two_channels.rttm
c4,clipped.flac,c,week_4,45,f,9,
"""


def write_interview(recordings_directory, name, severity, seed, is_stereo):
    """Write NAME.flac, an interview of over 12 s, and its true turns as NAME.rttm. Return the interviewer's voice."""
    from helpers.interviews import converse, rttm, voice

    patient, interviewer = voice(seed, False), voice(seed + 1, True)
    channels, turns = converse(patient, interviewer, seed, (2, 4), (1, 1.2), count=3, severity=severity)
    recorder.apply_spectral_tilt(channels[:, 0], severity)
    soundfile.write(recordings_directory / f"{name}.flac", (channels if is_stereo else channels.sum(axis=1)) / 8, 16000)
    (recordings_directory / f"{name}.rttm").write_text(rttm(turns, name))
    return interviewer


def write_flagged_recordings(recordings_directory):
    """Write reverberant.flac, which is also noisy, and short.flac, which has little speech."""
    rng = np.random.default_rng(340)
    impulse_response = rng.standard_normal(16000) * np.exp(-np.arange(16000) / 3000)
    samples = np.convolve(synthesize_speech(0.2, 2, 341), impulse_response)[:40000]
    samples = samples / samples.std() + 0.3 * rng.standard_normal(len(samples))
    soundfile.write(recordings_directory / "reverberant.flac", samples / 200, 16000)
    soundfile.write(recordings_directory / "short.flac", synthesize_speech(0.4, 1.5, 342)[:14000], 16000)


def write_study_sheet(recordings_directory):
    """Write study.csv: eight speakers with two visits each. Two of the training rows are interviews."""
    from helpers.recipe import write_rows

    recordings = [(f"s{index + 1:02d}", get_severity(index)) for index in range(12)]
    recordings[10:10] = [("interview", 0.7), ("two_channels", 0.2)]
    recordings += [("pauses", 0.6), ("long", 0.5)]
    rows = [
        {"id": name, "path": f"{name}.flac", "speaker": f"p{index // 2}", "visit": f"week_{4 * (index % 2)}"}
        | {"split": "train" if index < 12 else "test", "score": round(24 * severity)}
        | {"age": 25 + 6 * (index // 2), "gender": "fm"[index // 2 % 2]}
        | {"turns": "two_channels.rttm" if name == "two_channels" else ""}
        for index, (name, severity) in enumerate(recordings)
    ]
    write_rows(recordings_directory / "study.csv", rows)


def add_recordings(recordings_directory):
    """Add interviews, recordings with long pauses or flags, and sheets with visits to the recordings of 0.2.0."""
    from helpers.interviews import say
    from helpers.recipe import read_rows, write_rows

    interviewer = write_interview(recordings_directory, "interview", 0.7, 300, is_stereo=False)
    write_interview(recordings_directory, "two_channels", 0.2, 310, is_stereo=True)
    (recordings_directory / "interviewer_voices").mkdir(exist_ok=True)
    soundfile.write(recordings_directory / "interviewer_voices/first.flac", say(interviewer, 4, 320) / 8, 16000)
    first_half, second_half = np.split(synthesize_speech(0.6, 2.5, 330), 2)
    silence = np.zeros(24000)
    samples = np.concatenate([silence, first_half, silence, second_half, silence])
    soundfile.write(recordings_directory / "pauses.flac", samples, 16000)
    write_flagged_recordings(recordings_directory)
    write_study_sheet(recordings_directory)
    (recordings_directory / "follow_up.csv").write_text(FOLLOW_UP_SHEET)

    # Biased ratings, so that recalibration changes the predictions.
    rows = [
        {"path": Path(row["path"]).name, "speaker": row["speaker"], "score": min(int(row["score"]) + 5, 24)}
        | {"diagnosis": "depressed" if int(row["score"]) >= 4 else "control"}
        for row in read_rows(recordings_directory / "ratings.csv")
    ]
    write_rows(recordings_directory / "local_site.csv", rows)


def write_training_corpus(scratch_directory):
    """Write and return the rows of sheet.csv: 12 speakers with three bags of two parts, two at the first visit."""
    from helpers.faces import talking_face, write_mp4
    from helpers.recipe import write_rows

    rows, severity_by_id = [], {}
    for speaker_index in range(12):
        speaker = f"p{speaker_index:02d}"
        frames = talking_face(np.random.default_rng(speaker_index), 4, get_severity(speaker_index))
        write_mp4(scratch_directory / f"{speaker}.mp4", frames, rate=5)
        for bag_index, week in enumerate((0, 0, 4)):
            severity_index = speaker_index + (week > 0) * (speaker_index % 4)
            bag, severity = f"{speaker}-{bag_index}", get_severity(severity_index)
            samples = synthesize_speech(severity, 4, 3 * speaker_index + bag_index)
            for part, part_samples in zip(PARTS, np.split(samples, 2), strict=True):
                row_id = f"{bag}-{part}"
                soundfile.write(scratch_directory / f"{row_id}.wav", part_samples, 16000)
                severity_by_id[row_id] = severity
                rows.append(
                    {"id": row_id, "path": f"{row_id}.wav", "video": f"{speaker}.mp4", "speaker": speaker, "bag": bag}
                    | {"part": part, "visit": f"week_{week}", "split": "train" if speaker_index < 10 else "test"}
                    | {"age": 25 + round(40 * get_severity(speaker_index)), "gender": "fm"[speaker_index % 2]}
                    | {"score": round(24 * severity), "level": LEVELS[severity_index % 3]}
                    | {"diagnosis": "depressed" if severity > 0.45 else "control"}
                )
    write_rows(scratch_directory / "sheet.csv", rows)
    recorder.write_vectors(scratch_directory / "vectors.csv", severity_by_id)
    return rows


def write_training_inputs(scratch_directory, fixture_root):
    recorder.write_external_features(scratch_directory / "features", write_training_corpus(scratch_directory)[::3])
    recorder.write_external_features(fixture_root / "features", recorder.read_rating_rows(fixture_root)[-3:])
    recorder.write_encoders(scratch_directory / "encoders")
    shutil.copytree(scratch_directory / "encoders", fixture_root / "encoders")


def train_models(scratch_directory, fixture_root):
    from helpers.recipe import run

    regression_config = COMMON_CONFIG + recorder.REGRESSION_SYSTEMS + FUSIONS
    sheet = ["--corpus", "sheet", "--source", "sheet.csv", "--data", "data"]
    regression, covariates = ["--target", "score", "--scale", "phq8"], ["--covariates", "age,gender"]
    diagnosis = ["--target", "diagnosis", "--cutoff", "depressed", "--interview", "false"]
    kaldi = ["--corpus", "kaldi", "--source", "features", "--target", "score"]
    for name, config, options in (
        ("scores", regression_config, [*sheet, *regression, *covariates]),
        ("classes", COMMON_CONFIG + FUSIONS, [*sheet, "--target", "level", *covariates]),
        ("default-scores", DEFAULT_CONFIG, [*sheet, *regression]),
        ("default-classes", DEFAULT_CONFIG, [*sheet, *diagnosis]),
        ("kaldi-features", recorder.KALDI_FEATURES_CONFIG, kaldi),
    ):
        (scratch_directory / f"{name}.yaml").write_text(config)
        run("run.sh", *options, "--conf", f"{name}.yaml", "--exp", name, "--nj", 1, cwd=scratch_directory)
        shutil.copytree(scratch_directory / name / "model", fixture_root / "models" / name, dirs_exist_ok=True)


def recalibrate_models(fixture_root):
    from helpers.recipe import run

    for task in ("scores", "classes"):
        arguments = [f"models/default-{task}", "recordings/local_site.csv", f"models/recalibrated-{task}"]
        run("steps/recalibrate.sh", *arguments, cwd=fixture_root)


def run_experiment(fixture_root):
    """Run the experiment `exp` and each command with an output directory. Copy the model to models/study."""
    from helpers.recipe import options, run

    arguments = [*options(fixture_root, "recordings/study.csv", FINISHED_CONFIG), "--scale", "phq8"]
    run("run.sh", *arguments, "--covariates", "age", "--nj", 1, cwd=fixture_root)
    shutil.copytree(fixture_root / "exp/model", fixture_root / "models/study", dirs_exist_ok=True)
    for script, *arguments in (
        ("steps/score.sh", "--timeline", "--explain", "--features", "exp/model", "recordings/follow_up.csv", "out"),
        ("steps/export_features.sh", "--praat", "recordings/s01.flac", "measures"),
        ("steps/diarize.sh", "recordings/interview.flac", "turns"),
    ):
        run(script, "--nj", 1, *arguments, cwd=fixture_root)
    recorder.write_mfcc_directory(fixture_root / "mfcc_data", recorder.read_rating_rows(fixture_root)[-3:])


def list_score_cases(model_name, system):
    """Return (audio file name, keyword arguments of `ScoringModel.score`) for each call to record."""
    if system == "video":
        return [(f"{name}.flac", {"video": video}) for name, video in VIDEOS.items()]
    if "covariates" in system:
        return [("s10.flac", {"covariates": COVARIATES}), ("s11.flac", {"covariates": {"age": 29, "gender": "m"}})]
    cases = [(f"{name}.flac", {}) for name in ("pauses", "clipped", "s10")]
    if system == "final":
        cases += [(f"{name}.flac", {}) for name in ("long", "narrow_band", "reverberant", "short")]
        cases += INTERVIEW_CASES if model_name in ("study", "default-scores") else INTERVIEW_CASES[:1]
    elif model_name == "scores" and system in ("praat-ridge", "wav2vec2-upper", "whole-pauses-ridge", "gru-mean"):
        cases += INTERVIEW_CASES[3:4]
    return cases


def record_api_scores(fixture_root):
    records, recordings_directory = [], fixture_root / "recordings"
    for model_name in sorted({path.name for path in (fixture_root / "models").iterdir()} - {"kaldi-features"}):
        for system in recorder.load_fixture_model(fixture_root, model_name).systems:
            if system in SHEET_ONLY_SYSTEMS or (model_name.startswith("recalibrated") and system != "final"):
                continue
            model = recorder.load_fixture_model(fixture_root, model_name, system)
            for audio, options in list_score_cases(model_name, system):
                paths = {
                    name: recordings_directory / options[name]
                    for name in options.keys() & {"video", "turns", "interviewer_voices"}
                }
                score = model.score(recordings_directory / audio, **options | paths)
                call = {"model": model_name, "system": system, "audio": audio, **options}
                records.append(call | recorder.serialize_score(score))
    recorder.write_json_lines(OUTPUT_DIRECTORY / "scores.jsonl", records)


def record_tables(fixture_root):
    vectors, bags = ["--vectors", "table=recordings/vectors.csv"], "recordings/visits.csv"
    calls = {
        "kaldi-features": ["models/kaldi-features", "features"],
        "scores-tables": ["--system", "tables", *vectors, "models/scores", bags],
        "classes-tables": ["--system", "tables", *vectors, "models/classes", bags],
        "scores-one-part": ["--system", "one-part", "models/scores", bags],
        "scores-follow-up": ["models/default-scores", "recordings/follow_up.csv"],
        "classes-screening": ["models/recalibrated-classes", bags],
        "classes-timeline": ["--system", "attention", "--timeline", "models/classes", "recordings/s10.flac"],
    }
    recorder.record_score_calls(fixture_root, calls, TABLE_NAMES, OUTPUT_DIRECTORY)


def main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    checkout = Path(sys.argv[1]).resolve()
    recorder.activate_checkout(checkout, VERSION)
    with recorder.create_work_directories() as (scratch_directory, fixture_root):
        shutil.copytree(FIXTURES / "recordings", fixture_root / "recordings")
        add_recordings(fixture_root / "recordings")
        write_training_inputs(scratch_directory, fixture_root)
        train_models(scratch_directory, fixture_root)
        recalibrate_models(fixture_root)
        run_experiment(fixture_root)
        record_api_scores(fixture_root)
        record_tables(fixture_root)
        finished_names = ["conf.yaml", "exp", "out", "measures", "turns", "mfcc_data"]
        recorder.save_fixtures(fixture_root, finished_names, OUTPUT_DIRECTORY, checkout)


if __name__ == "__main__":
    main()
