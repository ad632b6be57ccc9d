"""Build and validate an `Experiment` from the settings and the corpus, before any expensive stage runs."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from voxmood.analysis.cache import digest_sources
from voxmood.clinical.screening import find_condition
from voxmood.corpora.inputs import read_input
from voxmood.corpora.interviews import apply_interview_options
from voxmood.data.arms import Arms, read_arms
from voxmood.data.bags import Bag, Pair, find_overlapping_rows, get_consistent_value, group_bags, link_bags
from voxmood.data.columns import Label, normalise_column, normalise_label
from voxmood.data.labels import OutputType, fill_missing_by_speaker, get_cell, infer_task, read_labels
from voxmood.data.utterances import Utterance
from voxmood.data.visits import Visit, read_visits
from voxmood.errors import UserError, suggest_name
from voxmood.experiment import adapt_config
from voxmood.experiment.conf_files import find_file, read_scale, read_yaml
from voxmood.experiment.config import Config
from voxmood.experiment.config_reader import ConfigReader
from voxmood.experiment.experiment import Experiment, FitData, load_experiment
from voxmood.experiment.fits import BACKGROUND_SUFFIX, Fit, FitPlanner
from voxmood.experiment.settings import Settings
from voxmood.formats.kaldi.tables import assign_keys
from voxmood.storage.digests import DigestCache, compute_digest
from voxmood.storage.directories import get_digest_cache
from voxmood.training.specs import VectorSystemSpec
from voxmood.vectors.kinds import apply_vector_paths, parse_vector_paths

DEFAULT_CONFOUNDS = ("age", "gender", "sex", "site", "device", "interviewer")
BACKGROUND = "background"


def build_experiment(
    settings: Settings,
    utterances: Mapping[str, Utterance],
    *,
    lists: str = "",
    dry_run: bool = False,
    duplicate_pairs: Sequence[Pair] = (),
) -> Experiment:
    """Build the experiment. `duplicate_pairs` holds the pairs of utterance keys that stage 1 detected as duplicates."""
    columns = sorted({column for row in utterances.values() for column in row.columns})
    target = _resolve_column(settings.target, columns, "--target", settings)
    covariates = [_resolve_column(name, columns, "--covariates", settings) for name in settings.covariates]
    named_confounds = [_resolve_column(name, columns, "--confounds", settings) for name in settings.confounds]
    if target in covariates:
        raise UserError(f"--covariates: {target} is the target itself. Remove it.")
    confounds = [name for name in dict.fromkeys([*DEFAULT_CONFOUNDS, *named_confounds, *covariates]) if name != target]
    utterances = fill_missing_by_speaker(utterances, [name for name in confounds if name in columns])

    conf, supplied = find_file(settings.conf), parse_vector_paths(settings.vectors)
    values = read_yaml(conf, settings.set)
    if not any(map(adapt_config.has_speech, utterances.values())):
        values = adapt_config.add_table_systems(values, supplied)
    scale = read_scale(settings.scale, values.get("scales")) if settings.scale else None
    task = infer_task(utterances, target, scale is not None) if settings.task == "auto" else settings.task
    config = ConfigReader(conf, values, task).read_config()
    labels = read_labels(utterances, group_bags(utterances), target, task, scale)

    utterances = apply_interview_options({**utterances, **_read_background(settings)}, settings, strict=True)
    bags, shared_audio = _make_linked_bags(utterances, duplicate_pairs, get_digest_cache(Path(settings.data), dry_run))
    has_reference = settings.folds_from and (Path(settings.folds_from).exists() or not dry_run)
    reference = load_experiment(Path(settings.folds_from)) if has_reference else None
    fits = _plan_fits(settings, config, utterances, bags, labels, reference)

    train = [utterances[key] for bag in fits[-1].train for key in bags[bag].utterances]
    vectors = apply_vector_paths(config.vectors, supplied, "the configuration", next(iter(config.front_ends)))
    config = adapt_config.select_systems(dataclasses.replace(config, vectors=vectors), settings.systems, train)
    predicts: OutputType = "score" if task == "regress" else "class"
    visits = read_visits(utterances, bags.values())
    if predicts == "score" and len(set(visits.values())) > 1:
        config = adapt_config.add_change_system(config)
    config = adapt_config.add_covariates(config, predicts, covariates, train)
    confounds = [name for name in confounds if name in named_confounds or any(get_cell(row, name) for row in train)]
    config = adapt_config.add_baselines(config, predicts, confounds, utterances.values())

    rated_visits = [(bags[key].speaker, visit) for key, visit in visits.items() if key in labels]  # not an enrolment
    experiment = Experiment(
        settings=dataclasses.replace(settings, target=target),
        config=config,
        task=task,
        scale=scale,
        utterances=utterances,
        bags=bags,
        labels=labels,
        fits=tuple(fits),
        lists=lists,
        shared_audio=shared_audio,
        condition=find_condition(settings.cutoff, (labels[key] for key in fits[-1].train), scale),
        visits=visits,
        configuration=values,
        arms=_read_arms(settings, utterances, rated_visits, columns, [target, *covariates]),
    )
    _check_labels(experiment)
    _check_sizes(experiment)
    is_shared = reference is not None and _digest_extractor_inputs(reference) == _digest_extractor_inputs(experiment)
    return dataclasses.replace(experiment, shares_extractors=is_shared)


def _read_arms(
    settings: Settings,
    utterances: Mapping[str, Utterance],
    rated_visits: Sequence[tuple[str, Visit]],
    columns: list[str],
    model_columns: Sequence[str],
) -> Arms | None:
    if not settings.arm:
        return None
    name, _, reference = settings.arm.partition("=")
    if (column := _resolve_column(name, columns, "--arm", settings)) in model_columns:
        raise UserError(
            f"--arm: {column} is also the target or a covariate, but no model may read the arm. Remove one."
        )
    return read_arms(utterances.values(), rated_visits, column, reference.strip())


def _digest_extractor_inputs(experiment: Experiment) -> str:
    settings, config = experiment.settings, experiment.config
    sets = [(fit.name, fit.train, fit.held_out, fit.background) for fit in experiment.fits]
    options = settings.data, settings.seed, settings.device, config.general, config.front_ends, config.extractors
    return compute_digest([sets, options, settings.interview, settings.interviewer_voices, settings.patient])


def _plan_fits(
    settings: Settings,
    config: Config,
    utterances: Mapping[str, Utterance],
    bags: Mapping[str, Bag],
    labels: Mapping[str, Label],
    reference: Experiment | None,
) -> list[Fit]:
    """Plan the fits. `reference` is the experiment of --folds-from."""
    splits, folds = _read_bag_column(utterances, bags, "split"), _read_bag_column(utterances, bags, "fold")
    groups = {key: bag.group for key, bag in bags.items()}
    planner = FitPlanner(groups, labels, splits, config.general.inner_folds, settings.seed)
    if settings.hold_out:
        columns = sorted({column for row in utterances.values() for column in row.columns})
        column = _resolve_column(settings.hold_out, columns, "--hold-out", settings)
        values = {key: str(normalise_label(text)) for key, text in _read_bag_column(utterances, bags, column).items()}
        if missing := labels.keys() - values.keys():
            origin = utterances[bags[min(missing)].utterances[0]].origin
            raise UserError(f"{origin}: its {column} is empty, so --hold-out can't assign it to a fold. Fill it in.")
        return planner.plan_hold_out(column, values)
    if settings.folds is None:
        _check_splits({key: utterances[bags[key].utterances[0]].origin for key in labels}, splits, folds)
    if reference and len(reference.fits) > 1 and (settings.folds or not set(splits.values()) & {"dev", "test"}):
        return planner.plan_fits(None, planner.copy_folds(reference.fits), False)
    return planner.plan_fits(settings.folds, folds, config.general.choose_on == "dev")


def _resolve_column(name: str, columns: list[str], flag: str, settings: Settings) -> str:
    """Return the normalised `name`, the value of the option `flag`, if it is one of `columns`."""
    if (column := normalise_column(name) if name else "") not in columns:
        cause = f"has no values in a column '{name}'" if name else "needs the name of its label column"
        candidates = [column for column in columns if column not in ("split", "bag", "part", "video", "turns")]
        if not candidates:
            remedy = "Add one; or, for measures that need no ratings, run steps/export_features.sh"
            raise UserError(f"{flag}: {settings.source} has no column of ratings. {remedy}.")
        raise UserError(f"{flag}: {settings.source or 'the demo'} {cause}. {suggest_name(column, candidates)}")
    return column


def _read_background(settings: Settings) -> dict[str, Utterance]:
    rows = assign_keys(read_input(Path(settings.background))) if settings.background else {}
    background = {}
    for key, row in rows.items():
        columns = {name: text for name, text in row.columns.items() if name.startswith("kaldi_")}
        background[key + BACKGROUND_SUFFIX] = dataclasses.replace(row, columns=columns | {"split": BACKGROUND})
    return background


def _read_bag_column(utterances: Mapping[str, Utterance], bags: Mapping[str, Bag], column: str) -> dict[str, str]:
    """Return the value of `column` by bag key, for the bags that have one. A bag's rows must agree."""
    values = {}
    for key, bag in bags.items():
        rows = [utterances[utterance_key] for utterance_key in bag.utterances]
        if value := get_consistent_value(bag.name, column, [(get_cell(row, column), row) for row in rows]):
            values[key] = value
    return values


def _check_splits(origins: Mapping[str, str], splits: Mapping[str, str], folds: Mapping[str, str]) -> None:
    """Reject columns that could put a test row in the training set. `origins` has an entry for each labelled bag."""
    if set(splits.values()) - {BACKGROUND} and (unsplit := origins.keys() - splits.keys()):
        origin = origins[min(unsplit)]
        raise UserError(f"{origin}: the split is empty, though other rows have one. Write train, dev or test.")
    if folds and (held_out := sorted(key for key in origins if splits.get(key, "train") != "train")):
        raise UserError(
            f"{origins[held_out[0]]}: its split is {splits[held_out[0]]}, but the corpus also has a fold column, and "
            "cross-validation would train on it. Remove or rename one of the columns `split` and `fold`."
        )


def _make_linked_bags(
    utterances: Mapping[str, Utterance], duplicate_pairs: Sequence[Pair], cache: DigestCache
) -> tuple[dict[str, Bag], tuple[Pair, ...]]:
    """Return the bags with their groups assigned, and the pairs of utterance keys that share audio."""
    digests = digest_sources(utterances.values(), cache)
    shared = sorted({*find_overlapping_rows(utterances, digests.__getitem__), *duplicate_pairs})
    return {bag.key: bag for bag in link_bags(group_bags(utterances), shared)}, tuple(shared)


def _check_labels(experiment: Experiment) -> None:
    target = experiment.settings.target
    for fit in reversed(experiment.fits):
        counts = Counter(experiment.labels[key] for key in fit.train)
        if len(counts) < 2:
            raise UserError(
                f"every training bag of fit '{fit.name}' has {target} '{next(iter(counts))}', so there is "
                "nothing to learn. Add speakers with other labels, or check --target and the split column."
            )
        if experiment.task == "classify" and fit is experiment.fits[-1]:
            speakers = defaultdict(set)
            for key in fit.train:
                speakers[experiment.labels[key]].add(experiment.bags[key].group)
            if singletons := sorted(str(label) for label, groups in speakers.items() if len(groups) < 2):
                raise UserError(
                    f"{target} '{singletons[0]}' has one training speaker, so the class is confounded with that "
                    "speaker. Correct its spelling, merge it with another class, add speakers, or empty its cells."
                )


def _check_sizes(experiment: Experiment) -> None:
    config = experiment.config
    if any(spec.front_end is None for spec in config.front_ends.values()):
        if not any("kaldi_feats" in row.columns for row in experiment.utterances.values()):
            raise UserError("a front end has `existing: true`, but the corpus has no feats.scp. Use --corpus kaldi.")
    elif config.front_ends and not any(row.source for row in experiment.utterances.values()):
        raise UserError("the corpus has features but no wav.scp. Give the front end `existing: true`.")
    if config.general.size_to_data:
        return
    min_train_size = min(len(FitData(experiment, fit).train) for fit in experiment.fits)
    for name, system in config.systems.items():
        for candidate in system.candidates if isinstance(system, VectorSystemSpec) else ():
            spec, pca = config.extractors.get(candidate.input), candidate.learner.pca
            limits = {} if candidate.use.windows else {min_train_size - 1: f"{min_train_size} training recordings"}
            if spec and not spec.imported:
                limits[spec.options.ivector_dim] = f"i-vectors of {spec.options.ivector_dim} dimensions"
            if limits and pca > (rank := min(limits)):
                cause = f"system {name} has pca {pca}, but {limits[rank]} allow at most {rank}"
                raise UserError(f"{cause}. Set pca to {rank} or less, or set size_to_data: true.")
