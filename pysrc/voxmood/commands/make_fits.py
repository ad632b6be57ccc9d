"""steps/make_fits.sh, the part of stage 0 that plans an experiment, and `run.sh --dry-run`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from voxmood.commands.arguments import create_script_parser
from voxmood.commands.settings import parse_settings
from voxmood.corpora.inputs import read_corpus
from voxmood.data.columns import normalise_column
from voxmood.data.labels import fill_missing_by_speaker
from voxmood.data.utterances import Utterance
from voxmood.data.visits import get_visit_order
from voxmood.errors import UserError, format_path, print_message
from voxmood.evaluation.summary import describe_skipped_systems
from voxmood.experiment.experiment import Experiment
from voxmood.experiment.fits import is_background
from voxmood.experiment.settings import EXPERIMENT_FILE, Settings, load_saved_settings
from voxmood.experiment.setup import DEFAULT_CONFOUNDS
from voxmood.formats.kaldi.data_dir import LISTS_WRITER, read_data_dir
from voxmood.formats.kaldi.tables import assign_keys
from voxmood.jobs.scheduler import describe_work
from voxmood.stages.graph import STAGES
from voxmood.stages.planning import plan_experiment, write_experiment
from voxmood.storage.digests import compute_digest
from voxmood.storage.directories import OwnedDirectory
from voxmood.training.specs import COVARIATES
from voxmood.vectors.kinds import Columns


@dataclass
class _SavedInputs:
    """The fields of experiment.json that identify its data directory."""

    lists: str = ""  # a digest; empty in an experiment of 0.2.0, whose rows are compared instead
    utterances: dict[str, Utterance] = field(default_factory=dict)


def main(argv: list[str]) -> None:
    """Plan the experiment. Print `unused` and the stages without targets, then `fresh` if no target is stale."""
    settings, arguments = parse_settings(argv, create_script_parser())
    if not (data := Path(settings.data) / "all").is_dir():
        raise UserError(f"there is no data directory {data}. Run ./run.sh without --stage, or a script of local/.")
    utterances, lists_digest = read_data_dir(data), compute_digest(OwnedDirectory(data, LISTS_WRITER).record)
    if int(arguments.stage or 0) > 0 or not vars(arguments).keys() & {"corpus", "source"}:
        _check_data_not_replaced(settings, utterances, lists_digest)
    graph = plan_experiment(settings, utterances, lists_digest)
    stale_targets = [target for stage in STAGES for target in graph.get_targets(stage) if target.get_stale_reason()]
    for target in stale_targets:
        target.owned_directory.check_conflicts(target.file_names)
    write_experiment(graph)
    print_message(_describe_experiment(graph.experiment))
    print("unused", *(stage for stage in STAGES if not graph.get_targets(stage)))
    if not stale_targets:
        print("fresh")


def dry_run(argv: list[str]) -> None:
    """Print what run.sh would do with the options `argv`, without writing anything."""
    settings, arguments = parse_settings(argv)
    first_stage, last_stage = int(arguments.stage or 0), int(arguments.stop_stage or STAGES[-1])
    if first_stage > 0:
        utterances = read_data_dir(Path(settings.data) / "all")
    elif settings.corpus != "demo":
        utterances = assign_keys(read_corpus(settings.corpus, Path(settings.source), settings.audio, settings.columns))
    elif (demo_sheet := Path(settings.data) / "demo" / "recordings.csv").exists():
        utterances = assign_keys(read_corpus("sheet", demo_sheet))
    else:
        print("Stage 0 would synthesise the demo corpus, and every later stage would run.")
        return
    graph = plan_experiment(settings, utterances, dry_run=True)
    print("Stage 0", _describe_experiment(graph.experiment), sep="\n")
    forced_reason = "--stage asks for it" if arguments.stage else None
    for stage in (stage for stage in STAGES if first_stage <= stage <= last_stage):
        reasons = {target: target.get_stale_reason() or forced_reason for target in graph.get_targets(stage)}
        print(f"Stage {stage}", describe_work(reasons) if reasons else "  Not needed.", sep="\n")


def _check_data_not_replaced(settings: Settings, utterances: Mapping[str, Utterance], lists_digest: str) -> None:
    """Raise `UserError` if another experiment's stage 0 rewrote the shared --data. A user's edits are accepted."""
    exp = Path(settings.exp)
    if load_saved_settings(exp) is None:
        return
    saved = msgspec.json.decode((exp / EXPERIMENT_FILE).read_bytes(), type=_SavedInputs)
    saved_rows = {
        key: replace(row, turns=(), diarize="never", enrollment_paths=())
        for key, row in saved.utterances.items()
        if not is_background(key)
    }
    columns = {*DEFAULT_CONFOUNDS, *map(normalise_column, settings.confounds + settings.covariates)}
    filled_rows = fill_missing_by_speaker(utterances, columns)
    if saved.lists != lists_digest and saved_rows not in (utterances, filled_rows):
        raise UserError(
            f"{format_path(Path(settings.data) / 'all')} was written anew after {format_path(exp)} last ran, "
            "perhaps by another experiment with the same --data. Run ./run.sh without --stage, to read its own corpus."
        )


def _describe_experiment(experiment: Experiment) -> str:
    """Return indented lines on the task, the screening condition, the visits and the evaluation protocol."""
    settings, final_fit, labels = experiment.settings, experiment.fits[-1], experiment.labels.values()
    label_type = "numbers" if experiment.task == "regress" else "0 and 1" if set(labels) == {"0", "1"} else "text"
    reason = f"it holds {label_type}" if settings.task == "auto" else "--task says so"
    if experiment.task == "regress":
        default = f"no scale: the training range and {'--cutoff' if experiment.condition else 'median'} serve"
        scale = f"the scale {settings.scale}" if settings.scale else default
        lines = [f"Regressing {settings.target} ({reason}), from {min(labels):g} to {max(labels):g}, with {scale}."]
    else:
        counts = ", ".join(f"{name} {count}" for name, count in sorted(Counter(labels).items()))
        lines = [f"Classifying {settings.target} ({reason}): {counts}."]
    if condition := experiment.condition:
        lines.append(f"Screening for: {condition.format_description(settings.target)}. Change that with --cutoff.")
    if visits := get_visit_order(experiment.visits.values()):
        listed = visits if len(visits) < 12 else [*visits[:5], "...", visits[-1]]
        lines.append(f"Visits, in order: {', '.join(listed)}.")
    if arms := experiment.arms:
        arm_sizes = Counter(arms.by_speaker.values())
        sizes = ", ".join(f"{name} ({arm_sizes[name]})" for name in arms.names)
        lines.append(f"Arms: {sizes}. The reference is {arms.names[0]}, and change is from {arms.first_visit.name}.")
        if missing := sorted({experiment.bags[key].speaker for key in experiment.visits} - arms.by_speaker.keys()):
            lines.append(f"Speakers with no arm, who are left out of that comparison: {', '.join(missing)}.")
    covariates = experiment.config.vectors.get(COVARIATES)
    for code in covariates.codes if isinstance(covariates, Columns) else ():
        if code.is_personal:
            lines.append(
                f"The values of {code.column} may identify people. The evaluation uses them, but the saved model "
                "neither stores nor reads them. To score with them, replace them with codes such as r1 and r2."
            )
    sets = {"train": final_fit.train, **final_fit.held_out, "background": final_fit.background}
    sizes = ", ".join(f"{name} {len(keys)}" for name, keys in sets.items() if keys)
    fold_count = len(experiment.fits) - 1
    method = f"Holding out one {settings.hold_out} at a time" if settings.hold_out else "Cross-validating by speaker"
    protocol = f"{method} in {fold_count} folds; then one model on everything" if fold_count else "A fixed split"
    validation = "dev" if final_fit.chooses_on_dev else f"{len(final_fit.inner)} inner folds by speaker"
    lines.append(f"{protocol}. Bags: {sizes}. Choices are made on {validation}.")
    return "\n".join(f"  {line}" for line in [*lines, *describe_skipped_systems(experiment)])
