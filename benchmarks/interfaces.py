"""Time the other user-facing commands and the Python API, on a small input and on one ten times as large."""

import argparse
import csv
import shutil
import sys
from collections.abc import Iterator, Sequence
from itertools import chain, cycle, islice
from pathlib import Path

import av

from measuring import ROOT, ResourceUsage, make_wav_data_dir, measure_command
from voxmood.corpora.sheet import read_sheet
from voxmood.formats.kaldi.tables import assign_keys, read_table
from voxmood.vectors.video.lgbp_top import lgbp_top

sys.path.append(str(ROOT / "tests"))  # for its synthetic corpus trees
from helpers import corpus_trees, faces

Row = tuple[str, str, str]  # path, speaker, score
Commands = Iterator[tuple[str, Sequence[object]]]

STEPS = ["make_mfcc", "train_ubm", "train_ivector_extractor", "extract_ivectors", "make_vectors"]
STEPS += ["train_backends", "fuse", "evaluate"]
API_CODE = {
    "model.score": "model = voxmood.load_model('exp/model'); [model.score(path) for path in paths]",
    "transformers": "voxmood.IvectorTransformer().fit_transform(voxmood.MfccTransformer().transform(paths))",
}
API_PREAMBLE = "import csv, voxmood; paths = [row['path'] for row in csv.DictReader(open('api.csv'))]; "


def write_sheet(path: Path, rows: Sequence[Row], count: int) -> Path:
    """Write a sheet of `count` rows to `path`, repeating `rows` with new ids and speakers as needed."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "path", "speaker", "score"])
        for index, (audio, speaker, score) in enumerate(islice(cycle(rows), count)):
            writer.writerow([index, audio, f"{speaker}-{index // len(rows)}", score])
    return path


def list_data_commands(directory: Path, rows: Sequence[Row], scale: int) -> Commands:
    sheet = write_sheet(directory / "lists.csv", rows, 5000 * scale)
    yield "prepare_sheet, 5,000 rows", [ROOT / "local/prepare_sheet.sh", sheet, "a"]
    yield "prepare_kaldi", [ROOT / "local/prepare_kaldi.sh", "a", "b"]
    yield "validate_data_dir", [ROOT / "utils/validate_data_dir.sh", "--no-feats", "a"]
    yield "fix_data_dir", [ROOT / "utils/fix_data_dir.sh", "a"]
    yield "subset_data_dir", [ROOT / "utils/subset_data_dir.sh", "a", 2500 * scale, "c"]
    yield "split_data", [ROOT / "utils/split_data.sh", "a", 2]
    yield "combine_data", [ROOT / "utils/combine_data.sh", "d", "a/split2/1", "a/split2/2"]


def list_corpus_commands(directory: Path, scale: int) -> Commands:
    for name in ("avec2014", "avec2018", "daic_woz", "edaic", "emodb", "ravdess"):
        if not (tree := directory.parent / "trees" / f"{name}-{scale}").exists():
            getattr(corpus_trees, f"make_{name}")(tree.with_suffix(".part"), scale).rename(tree)
        yield f"prepare_{name}", [ROOT / f"local/prepare_{name}.sh", tree, name]


def list_experiment_commands(directory: Path, rows: Sequence[Row], scale: int) -> Commands:
    sheet = write_sheet(directory / "sheet.csv", rows, 500 * scale)
    options = ["--source", sheet, "--target", "score", "--folds", 5, "--exp", "exp"]
    yield "stage 0, 500 utterances, 5 folds", [ROOT / "run.sh", *options, "--stop-stage", 0]
    for step in STEPS:
        yield step, [ROOT / f"steps/{step}.sh", "--exp", "exp"]
    yield "run.sh, unchanged", [ROOT / "run.sh", "--exp", "exp"]
    yield "score, with metrics", [ROOT / "steps/score.sh", "exp/model", sheet, "scores"]
    yield "score, unchanged", [ROOT / "steps/score.sh", "exp/model", sheet, "scores"]
    for option in ("--timeline", "--explain"):
        yield f"score {option}", [ROOT / "steps/score.sh", option, "exp/model", sheet, option.lstrip("-")]
    yield "export_features", [ROOT / "steps/export_features.sh", sheet, "features"]
    yield "diarize", [ROOT / "steps/diarize.sh", sheet, "turns"]
    yield "recalibrate", [ROOT / "steps/recalibrate.sh", "exp/model", sheet, "local"]
    yield "compare", [ROOT / "steps/compare.sh", "exp", "exp"]
    write_sheet(directory / "api.csv", rows, 200 * scale)
    for name, code in API_CODE.items():
        yield f"{name}, 200 files", [sys.executable, "-c", API_PREAMBLE + code]


def list_encoder_commands(directory: Path, rows: Sequence[Row], scale: int, name: str) -> Commands:
    sheet = write_sheet(directory / "encoder.csv", rows[:: len(rows) // 200], 20 * scale)
    (directory / "encoder.yaml").write_text(f"vectors: {{e: {{encoder: {name}}}}}\nsystems: {{e: {{input: e}}}}\n")
    options = ["--source", sheet, "--target", "score", "--folds", 2, "--conf", "encoder.yaml", "--exp", "encoded"]
    measure_command(ROOT / "run.sh", *options, "--stop-stage", 1, cwd=directory)
    yield f"{name}, 20 utterances", [ROOT / "steps/make_vectors.sh", "--exp", "encoded"]


def list_video_commands(directory: Path, scale: int, path: Path) -> Commands:
    with av.open(str(path)) as container:
        frames = [frame.to_ndarray(format="gray") for frame in container.decode(video=0)]
    faces.write_mp4(directory / "face.mp4", frames * 3 * scale, rate=25)
    code = f"from {lgbp_top.__module__} import {lgbp_top.__name__} as compute; compute('face.mp4', 1)"
    yield f"video, {3 * len(frames)} frames", [sys.executable, "-c", code]


def time_commands(
    arguments: argparse.Namespace, rows: Sequence[Row], scale: int
) -> Iterator[tuple[str, ResourceUsage]]:
    directory = arguments.work.resolve() / "interfaces" / str(scale)
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    groups = [
        list_data_commands(directory, rows, scale),
        list_corpus_commands(directory, scale),
        list_experiment_commands(directory, rows, scale),
    ]
    groups += [list_encoder_commands(directory, rows, scale, arguments.encoder)] if arguments.encoder else []
    groups += [list_video_commands(directory, scale, arguments.video)] if arguments.video else []
    for name, command in chain(*groups):
        yield name, measure_command(*command, cwd=directory, allowed_statuses=(0, 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sheet", type=Path, help="a sheet of 5,000 utterances or more, with a score column")
    parser.add_argument("work", type=Path, help="a working directory")
    parser.add_argument("--encoder", metavar="NAME", help="also time this pretrained encoder")
    parser.add_argument("--video", type=Path, help="also time LGBP-TOP on this video of a face")
    arguments = parser.parse_args()
    wav = read_table(make_wav_data_dir(arguments.sheet, arguments.work) / "wav.scp")
    rows = [(wav[k], row.speaker, row.columns["score"]) for k, row in assign_keys(read_sheet(arguments.sheet)).items()]
    small = dict(time_commands(arguments, rows, 1))
    print(f"{'':40} {'small s':>8} {'10x s':>8} {'ratio':>6} {'10x MB':>7}")
    for name, large in time_commands(arguments, rows, 10):
        times = f"{small[name].seconds:8.1f} {large.seconds:8.1f} {large.seconds / small[name].seconds:6.1f}"
        print(f"{name:40} {times} {large.peak_mb:7.0f}", flush=True)


if __name__ == "__main__":
    main()
