"""Time the four steps from audio to i-vectors against Kaldi's programs, which must be on PATH.

Both get the same WAV files, the same number of cores and five iterations for T. To check that quality is equal, it also
compares the UBMs' log-likelihoods, and the RMSE with which the i-vectors predict a column of the sheet.
"""

import argparse
import shutil
import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.preprocessing import scale

from measuring import ROOT, make_wav_data_dir, measure_command
from voxmood.analysis.options import FrameOptions
from voxmood.corpora.sheet import read_sheet
from voxmood.data.utterances import Utterance
from voxmood.formats.kaldi.archives import read_archive_offsets, read_matrix, read_vector
from voxmood.formats.kaldi.tables import assign_keys, read_table, write_table
from voxmood.ivector.extractor import load_ubm
from voxmood.ivector.gmm import GmmScorer
from voxmood.runtime import count_cores

RUN_JOBS_FUNCTION = 'run_jobs() { seq "$JOBS" | xargs -P "$JOBS" -I @ bash -o pipefail -ec "$1"; }\n'
POSTERIORS = "gmm-global-get-post --n=20 --min-post=0.025 final.dubm ark:frames.@ ark:post.@"
KALDI_SCRIPTS = {
    "features": """
        split --number=l/$JOBS --numeric-suffixes=1 --suffix-length=${#JOBS} ../lists/wav.scp list.
        run_jobs 'compute-mfcc-feats --config="$ROOT/conf/mfcc.conf" scp:list.$(printf %0${#JOBS}d @) ark:mfcc.@
                  compute-vad --config="$ROOT/conf/vad.conf" ark:mfcc.@ ark:vad.@
                  add-deltas ark:mfcc.@ ark:- | select-voiced-frames ark:- ark:vad.@ ark:frames.@'""",
    "UBM": """
        gmm-global-init-from-feats --num-gauss=$GAUSS --num-gauss-init=$((GAUSS / 2)) --num-iters=20 \
          --num-frames=500000 --num-threads=$JOBS 'ark:cat frames.* |' final.dubm
        for pass in {1..4}; do
          run_jobs 'gmm-global-acc-stats final.dubm ark:frames.@ sums.@'
          gmm-global-sum-accs total sums.*
          gmm-global-est --remove-low-count-gaussians=false final.dubm total final.dubm
        done""",
    "extractor": f"""
        run_jobs '{POSTERIORS}'
        ivector-extractor-init --use-weights=false --ivector-dim=$RANK 'gmm-global-to-fgmm final.dubm - |' final.ie
        for pass in {{1..5}}; do
          run_jobs 'ivector-extractor-acc-stats --num-threads=1 final.ie ark:frames.@ ark,s,cs:post.@ sums.@'
          ivector-extractor-est --num-threads=$JOBS final.ie 'ivector-extractor-sum-accs sums.* - |' final.ie
        done""",
    "i-vectors": f"run_jobs '{POSTERIORS}; ivector-extract final.ie ark:frames.@ ark,s,cs:post.@ ark:ivectors.@'",
}


def compute_log_likelihood(directory: Path, frames: list[str]) -> float:
    scorer = GmmScorer(load_ubm(directory, FrameOptions()).gmm)
    parts = [scorer.accumulate_statistics(read_matrix(specifier)) for specifier in frames]
    return sum(parts[1:], parts[0]).objective


def cross_validate_ridge(ivectors: dict[str, np.ndarray], rows: dict[str, Utterance], target: str) -> float:
    """Return the lowest RMSE of ridge on standardised `ivectors`, over ten folds of speakers outside the test set."""
    keys = [key for key in sorted(ivectors) if rows[key].columns.get("split") != "test"]
    inputs, scores = scale([ivectors[key] for key in keys]), [float(rows[key].columns[target]) for key in keys]
    speakers, folds = [rows[key].speaker for key in keys], GroupKFold(10)
    errors = (
        cross_val_predict(Ridge(alpha), inputs, scores, groups=speakers, cv=folds) - scores for alpha in (1, 100, 1000)
    )
    return min(float(np.sqrt(np.mean(residuals**2))) for residuals in errors)


def list_specifiers(directory: Path, pattern: str) -> dict[str, str]:
    return {key: f"{path}:{offset}" for path in directory.glob(pattern) for key, offset in read_archive_offsets(path)}


def compare_quality(voxmood_root: Path, kaldi_root: Path, arguments: argparse.Namespace) -> None:
    rows = assign_keys(read_sheet(arguments.sheet))

    def format_rmse(table: dict[str, str]) -> str:
        ivectors = {key: read_vector(specifier) for key, specifier in table.items()}
        return f"{cross_validate_ridge(ivectors, rows, arguments.target):8.3f}"

    def format_log_likelihood(ubm: Path) -> str:
        return f"{compute_log_likelihood(ubm, list(frames.values())):15.3f}"

    # Kaldi has no level normalisation, so voxmood is also trained on Kaldi's frames.
    frames = list_specifiers(kaldi_root, "frames.*")
    write_table(voxmood_root / "kaldi_frames/feats.scp", frames)
    print(f"{'':32}{'log-likelihood':>15}{'RMSE':>8}")
    rmse = format_rmse(list_specifiers(kaldi_root, "ivectors.*"))
    print(f"{'Kaldi':32}{format_log_likelihood(kaldi_root)}{rmse}")
    for seed in range(3):
        for step, *step_arguments in list_ivector_commands("kaldi_frames", arguments, seed, "--deltas", 0):
            measure_command(ROOT / "steps" / step, *step_arguments, cwd=voxmood_root)
        rmse = format_rmse(read_table(voxmood_root / "kaldi_frames/ivectors/ivector.scp"))
        log_likelihood = format_log_likelihood(voxmood_root / "kaldi_frames/ubm")
        print(f"{f'voxmood on its frames, seed {seed}':32}{log_likelihood}{rmse}")
    rmse = format_rmse(read_table(voxmood_root / "data/ivectors/ivector.scp"))
    print(f"{'voxmood as timed, level normalised':47}{rmse}")


def list_ivector_commands(data: str, arguments: argparse.Namespace, seed: int, *frame_options: object) -> list[tuple]:
    device, ubm, extractor = ("--device", arguments.device), f"{data}/ubm", f"{data}/extractor"
    sizes = ("--ivector-dim", arguments.ivector_dim, "--num-iters", 5)
    return [
        ("train_ubm.sh", *device, "--seed", seed, *frame_options, data, arguments.num_gauss, ubm),
        ("train_ivector_extractor.sh", *device, "--seed", seed, *sizes, ubm, data, extractor),
        ("extract_ivectors.sh", *device, extractor, data, f"{data}/ivectors"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sheet", type=Path, help="a sheet of utterances")
    parser.add_argument("work", type=Path, help="a working directory")
    parser.add_argument("--num-gauss", type=int, default=64)
    parser.add_argument("--ivector-dim", type=int, default=80)
    parser.add_argument("--target", default="score", help="a numeric column of the sheet")
    parser.add_argument("--device", default="cpu", help="for voxmood's UBM, T and extraction")
    arguments = parser.parse_args()
    if not shutil.which("ivector-extract"):
        sys.exit("Kaldi's programs are not on PATH. conda-forge has them, as 'kaldi=5.5.1172=cpu*'.")
    voxmood_root, kaldi_root = arguments.work.resolve() / "voxmood", arguments.work.resolve() / "kaldi"
    for directory in (voxmood_root, kaldi_root):
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
    for name in ("data", "unnormalised"):
        shutil.copytree(make_wav_data_dir(arguments.sheet, arguments.work), voxmood_root / name)
    for path in (arguments.work / "wav").iterdir():  # fill the page cache before either is timed
        path.read_bytes()
    gaussian_count, rank = arguments.num_gauss, arguments.ivector_dim
    steps = [("make_mfcc.sh", "data"), *list_ivector_commands("data", arguments, seed=0)]
    variables = {"JOBS": count_cores(), "GAUSS": gaussian_count, "RANK": rank, "ROOT": ROOT, "OPENBLAS_NUM_THREADS": 1}
    variables |= {"OMP_NUM_THREADS": 1}
    times = {}
    for (name, script), (step, *step_arguments) in zip(KALDI_SCRIPTS.items(), steps, strict=True):
        kaldi = measure_command("bash", "-ec", RUN_JOBS_FUNCTION + script, cwd=kaldi_root, variables=variables)
        voxmood = measure_command(ROOT / "steps" / str(step), *step_arguments, cwd=voxmood_root)
        times[name] = kaldi.seconds, voxmood.seconds
    times["all"] = sum(pair[0] for pair in times.values()), sum(pair[1] for pair in times.values())
    unnormalised = measure_command(
        ROOT / "steps/make_mfcc.sh", "--normalize-level", "false", "unnormalised", cwd=voxmood_root
    )
    times["level off"] = times["features"][0], unnormalised.seconds
    print(f"{gaussian_count} x {rank} on {count_cores()} cores")
    print(f"{'step':10} {'Kaldi s':>8} {'voxmood s':>9} {'ratio':>6}")
    for name, (kaldi_seconds, voxmood_seconds) in times.items():
        print(f"{name:10} {kaldi_seconds:8.1f} {voxmood_seconds:9.1f} {kaldi_seconds / voxmood_seconds:5.1f}x")
    compare_quality(voxmood_root, kaldi_root, arguments)


if __name__ == "__main__":
    main()
