"""Resolves the options of run.sh for utils/stages.sh.

With `--target a,b` there is an experiment for each target, in EXP/a and EXP/b, and a joint table of results in EXP.
"""

import argparse
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec

from voxmood.commands.arguments import Parser, get_given_options
from voxmood.data.columns import normalise_column
from voxmood.errors import UserError, format_path
from voxmood.experiment.conf_files import find_file, read_yaml, to_mapping
from voxmood.experiment.settings import (
    EXPERIMENT_FILE,
    TARGETS_FILE,
    Settings,
    load_saved_settings,
    resolve_settings,
    to_arguments,
)
from voxmood.formats.spreadsheets import align_columns, read_tsv, write_tsv
from voxmood.storage.directories import OwnedDirectory
from voxmood.storage.files import write_text

_DESCRIPTION = """Train and evaluate the systems of a configuration on a corpus. With no options: the synthetic demo.

  ./run.sh --corpus sheet --source ratings.csv --target bdi --scale bdi2 --exp exp/mine

An experiment stores its options, so `./run.sh --exp exp/mine` reruns it and rebuilds only what is stale."""
_SHELL_OPTIONS = {
    "--stage": "rerun from this stage, 0 to 10, even if it is up to date",
    "--stop-stage": "stop after this stage",
    "--nj": "the maximum number of parallel jobs (default: the number of cores)",
    "--cmd": "the job launcher, such as utils/slurm.sh (default: set in cmd.sh)",
    "--gpu-cmd": "the launcher for the stages that can use a GPU (default: --cmd, or set in cmd.sh)",
    "--config": "a file of these options, as name=value lines",
}


def parse_settings(argv: list[str], parser: Parser | None = None) -> tuple[Settings, argparse.Namespace]:
    """Return the resolved settings, and the parsed `argv`, which also has the options that the shell handles."""
    parser = parser or Parser(_DESCRIPTION, "%(prog)s [options]")
    parser.add_options(Settings, list_flags=["--target"])
    for flag, description in _SHELL_OPTIONS.items():
        parser.add_argument(flag, metavar="X", help=description)
    parser.add_argument("--dry-run", action="store_true", help="show what would run, and change nothing")
    arguments = parser.parse_arguments(argv)
    return resolve_settings(get_given_options(Settings, arguments), int(arguments.stage or 0) > 0), arguments


def main(argv: list[str]) -> None:
    """Validate run.sh's options, and print the values that utils/stages.sh reads by position."""
    settings, arguments = parse_settings(argv or ["--corpus", "demo"])
    saved = load_saved_settings(Path(settings.exp))
    vectors = to_mapping(read_yaml(find_file(settings.conf), settings.set).get("vectors"), f"{settings.conf}: vectors")
    if int(arguments.stage or 0) > 0:
        if saved is None:
            raise UserError(f"stage 0 must run first: {settings.exp} holds no experiment. Run without --stage.")
        if (saved.corpus, saved.source) != (settings.corpus, settings.source):
            raise UserError(f"{settings.exp} was made from {saved.source or 'the demo'}. Run without --stage.")
    elif settings.source and not Path(settings.source).exists():
        raise UserError(f"{settings.source} does not exist. Check --source.")
    needs_encoders = any(isinstance(spec, dict) and "encoder" in spec for spec in vectors.values())
    needs_encoders |= any(Path(assignment.partition("=")[2]).is_dir() for assignment in settings.vectors)
    switches = ["yes" if is_set else "" for is_set in (arguments.dry_run, needs_encoders)]
    _print_fields([settings.corpus, settings.source, settings.data, settings.exp, settings.device, *switches])
    _print_fields([len(settings.targets), settings.audio, ",".join(settings.columns), *to_arguments(settings)])


def print_target(argv: list[str]) -> None:
    """Print run.sh's arguments for the target whose zero-based index is `argv[0]`. The rest of `argv` are options."""
    settings, arguments = parse_settings(argv[1:])
    experiments, directory = _split_by_target(settings), Path(settings.exp)
    if (directory / EXPERIMENT_FILE).exists():
        raise UserError(f"{format_path(directory)} holds an experiment with one target. Give another --exp.")
    if not arguments.dry_run:
        OwnedDirectory(directory, "targets").replace_files({TARGETS_FILE: msgspec.json.encode({"settings": settings})})
    _print_fields(to_arguments(experiments[int(argv[0])]))


def write_joint_results(argv: list[str]) -> None:
    """Write EXP/results.tsv and EXP/RESULTS from the finished experiments of all targets."""
    from voxmood.evaluation.metric_tables import RESULTS_HEADER

    settings = parse_settings(argv)[0]
    joint_rows, summary = [], [["target", "n", "metric", "final", "best baseline", "gain over it", "final is"]]
    for experiment in _split_by_target(settings):
        results = read_tsv(Path(experiment.exp) / "results.tsv")
        joint_rows += [[experiment.target, *row.values()] for row in results]
        summary.append([experiment.target, *_summarise_results(Path(experiment.exp), results)])
    text = (
        f"{align_columns(summary)}\n\nBrackets hold 95% intervals over speakers. No correction is made for trying "
        f"{len(settings.targets)} targets. Each has its own RESULTS, report.html and model in its directory.\n"
    )
    with OwnedDirectory(Path(settings.exp), "joint").stage_files() as staging_directory:
        write_tsv(staging_directory / "results.tsv", ["target", *RESULTS_HEADER], joint_rows)
        write_text(staging_directory / "RESULTS", text)
    print(f"\n== All targets, in {format_path(Path(settings.exp))}\n{text}", end="")


def _print_fields(fields: Iterable[object]) -> None:
    """Terminate each field with a NUL, the only character that no path or argument contains."""
    sys.stdout.write("".join(f"{field}\0" for field in fields))


def _split_by_target(settings: Settings) -> list[Settings]:
    """Return the settings of each target's experiment. Later experiments reuse the first one's folds."""
    targets = [normalise_column(name) for name in settings.targets]
    if len(set(targets)) < len(targets) or {"", "data"} & set(targets):
        raise UserError(f"--target {settings.target}: name each column once, and rename any that is called data.")

    def split_values(flag: str, text: str) -> list[str]:
        values = [value.strip() for value in text.split(",")] if text else [""] * len(targets)
        if len(values) != len(targets):
            remedy = "give one for each target, in order, and leave empty any that has none: a,,c"
            raise UserError(f"{flag} {text}: {remedy}")
        return values

    scales, cutoffs = split_values("--scale", settings.scale), split_values("--cutoff", settings.cutoff)
    first, *others = (
        replace(settings, target=target, scale=scale, cutoff=cutoff, exp=f"{settings.exp}/{target}")
        for target, scale, cutoff in zip(targets, scales, cutoffs, strict=True)
    )
    return [first, *(replace(experiment, folds_from=first.exp) for experiment in others)]


def _summarise_results(exp: Path, results: list[dict[str, str]]) -> list[str]:
    """Return the joint table's cells for the experiment `exp`, whose results.tsv has the rows `results`."""
    from voxmood.evaluation.metric_tables import format_estimate
    from voxmood.intervals import Estimate

    def format_cell(row: dict[str, str], column: str) -> str:
        low, high = (float(row[bound]) if row[bound] else None for bound in ("ci_low", "ci_high"))
        return format_estimate(row["metric"], Estimate(float(row[column]), low, high, 0))

    comparisons = [row for row in read_tsv(exp / "comparisons.tsv") if row["system"] == "final"]
    best = min((row for row in comparisons if row["against"].startswith("baseline-")), key=lambda r: float(r["gain"]))
    final = next(row for row in results if all(row[key] == best[key] for key in ("system", "set", "subset", "metric")))
    verdict = (exp / "RESULTS").read_text().partition("Verdict: final is ")[2].partition(" than")[0]
    value, gain = format_cell(final, "value"), format_cell(best, "gain")
    return [final["n"], final["metric"], value, best["against"], gain, verdict]
