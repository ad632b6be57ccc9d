"""The report's description of the study: participants (Table 1), exclusions, methods and software versions."""

import platform
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from importlib import metadata

import numpy as np

from voxmood import __version__
from voxmood.data.bags import Bag
from voxmood.data.columns import Label, parse_number
from voxmood.data.disclosure import MIN_SHARING_SPEAKERS, find_shared_texts
from voxmood.data.labels import get_cell
from voxmood.errors import format_count, join_phrases
from voxmood.evaluation.metric_tables import ALL, WITHIN
from voxmood.evaluation.summary import Summary
from voxmood.evaluation.verdicts import ADDED_TO_COVARIATES, ADDED_TO_SHORTCUT
from voxmood.experiment.experiment import Experiment
from voxmood.experiment.fits import is_background
from voxmood.intervals import CROSS_VALIDATION_DESIGN_EFFECT
from voxmood.model.schema import Model
from voxmood.options import get_tag
from voxmood.training.specs import BASELINE, CHANGE, FINAL
from voxmood.training.systems import VectorSystem
from voxmood.vectors.kinds import Encoder

MAX_CATEGORIES = 10  # of one variable in Table 1
_INPUT_DESCRIPTIONS = {
    "prosody": "measures of pitch, pauses, rate, response latency and voice quality",
    "contours": "statistics of the prosodic contours",
    "statistics": "cepstral means and deviations",
    "spectrum": "spectral percentiles of loud and weak frames",
    "texture": "spectro-temporal texture",
    "steady_texture": "noise-subtracted texture",
    "praat": "Praat's jitter, shimmer, harmonicity and formants",
    "lgbp_top": "LGBP-TOP descriptors of the face",
    "table": "precomputed features",
}
_LEARNER_DESCRIPTIONS = {
    "ridge": "ridge regression",
    "gated_ridge": "ridge regression with separate weights for degraded audio",
    "svm": "a support-vector machine",
    "rvm": "a relevance-vector machine",
    "glm": "a generalised linear model",
}
_LIBRARIES = ("numpy", "scipy", "scikit-learn", "torch", "soundfile", "soxr", "av", "scikit-image")


def get_labelled_sets(experiment: Experiment) -> dict[str, list[Bag]]:
    final_fit = experiment.fits[-1]
    splits = {"train" if len(experiment.fits) == 1 else "all": final_fit.train, **final_fit.held_out}
    sets = {name: [experiment.bags[key] for key in keys if key in experiment.labels] for name, keys in splits.items()}
    return {name: bags for name, bags in sets.items() if bags}


def build_participant_table(summary: Summary) -> list[list[str]]:
    """Return Table 1, with a column for each split. Ratings are counted by bag, and confounds by speaker."""
    experiment, sets = summary.experiment, get_labelled_sets(summary.experiment)
    splits, target, utterances = list(sets.values()), experiment.settings.target, experiment.utterances
    rows = [["", *sets], ["speakers", *(str(len({bag.speaker for bag in bags})) for bags in splits)]]
    rows.append(["rated recordings", *(str(len(bags)) for bags in splits)])
    if seconds := {key: quality.speech_seconds for key, quality in summary.quality.items()}:
        durations = [[sum(seconds.get(key, 0) for key in bag.utterances) for bag in bags] for bags in splits]
        rows += _summarise_variable("seconds of speech", [list(filter(None, split)) for split in durations])
    labels = [[experiment.labels[bag.key] for bag in bags] for bags in splits]
    rows += _summarise_variable(target, labels)
    if (condition := experiment.condition) and condition.cutoff is not None:
        positives = [_format_percentage(sum(map(condition.is_met_by, split)), len(split)) for split in labels]
        rows.append([f"{condition.format_description(target)}, n (%)", *positives])
    for column in experiment.config.confound_columns:
        cells = [{bag.speaker: get_cell(utterances[bag.key], column) for bag in bags[::-1]} for bags in splits]
        texts = [[text.casefold() for text in split.values() if text] for split in cells]
        numbers = [[number for text in split if (number := parse_number(text)) is not None] for split in texts]
        is_numeric = list(map(len, numbers)) == list(map(len, texts)) and len(set().union(*numbers)) > 4
        rows += _summarise_variable(column, numbers if is_numeric else texts)
        if any(missing := [len(split) - len(present) for split, present in zip(cells, texts, strict=True)]):
            rows.append([f"{column}: missing", *map(str, missing)])
    return rows


def build_card_table(summary: Summary, bags: Sequence[Bag]) -> dict[str, str]:
    """Describe the training `bags` for the model card, which is shared, unlike Table 1.

    It has no extremes and no count of too few speakers, and reads no column but the rating, age and gender.
    """
    experiment, target = summary.experiment, summary.experiment.settings.target
    rows = {"speakers": str(len({bag.speaker or bag.key for bag in bags})), "rated recordings": str(len(bags))}

    def add_variable(name: str, pairs: Sequence[tuple[str, Label]]) -> None:
        """Add the rows for the (group, value) `pairs`."""
        values = [value for _, value in pairs]
        if any(isinstance(value, str) for value in values):
            for text in sorted(find_shared_texts((group, str(value)) for group, value in pairs)):
                rows[f"{name}: {text}, n (%)"] = _format_percentage(values.count(text), len(values))
        elif len({group for group, _ in pairs}) >= MIN_SHARING_SPEAKERS:
            numbers = np.array(values, float)
            rows[f"{name}, mean (SD)"] = f"{numbers.mean():.3g} ({numbers.std(ddof=1):.2g})"

    if seconds := {key: quality.speech_seconds for key, quality in summary.quality.items()}:
        add_variable("seconds of speech", [(bag.group, sum(seconds.get(k, 0) for k in bag.utterances)) for bag in bags])
    add_variable(target, [(bag.group, experiment.labels[bag.key]) for bag in bags])
    if (condition := experiment.condition) and condition.cutoff is not None:
        positives = [bag for bag in bags if condition.is_met_by(experiment.labels[bag.key])]
        if len({bag.group for bag in positives}) >= MIN_SHARING_SPEAKERS:
            rows[f"{condition.format_description(target)}, n (%)"] = _format_percentage(len(positives), len(bags))
    for column in (name for name in ("age", "gender", "sex") if name in experiment.config.confound_columns):
        cells = {bag.speaker or bag.key: get_cell(experiment.utterances[bag.key], column) for bag in bags[::-1]}
        texts = [(speaker, text.casefold()) for speaker, text in cells.items() if text]
        ages = [(speaker, age) for speaker, text in texts if (age := parse_number(text)) is not None]
        add_variable(column, ages if column == "age" and ages else texts)
    return rows


def list_stored_parts(model: Model) -> list[str]:
    """Return the values of the column `part` that the systems of `model` store."""
    systems = model.systems.values()
    parts = {part for system in systems for part in system.parts}
    parts |= {part for system in systems if isinstance(system, VectorSystem) for part in system.predictors}
    return sorted(filter(None, parts))


def _format_percentage(count: int, total: int) -> str:
    return f"{count} ({count / max(total, 1):.0%})"


def _format_distribution(values: np.ndarray) -> str:
    if not len(values):
        return "-"
    return f"{values.mean():.3g} ({values.std(ddof=len(values) > 1):.2g}); {values.min():.3g} to {values.max():.3g}"


def _summarise_variable(name: str, splits: Sequence[Sequence[Label]]) -> list[list[str]]:
    """Return one table row for a numeric variable, or a row for each common category and one for the rest."""
    counts = Counter(value for split in splits for value in split)
    if not any(isinstance(value, str) for value in counts):
        return [[f"{name}, mean (SD); range", *(_format_distribution(np.array(split, float)) for split in splits)]]
    common = sorted(value for value, _ in counts.most_common(MAX_CATEGORIES))
    rows = [
        [f"{name}: {value}, n (%)", *(_format_percentage(s.count(value), len(s)) for s in splits)] for value in common
    ]
    if len(counts) > len(common):
        others = [_format_percentage(sum(value not in common for value in split), len(split)) for split in splits]
        rows.append([f"{name}: {len(counts) - len(common)} others, n (%)", *others])
    return rows


def find_exclusions(summary: Summary) -> dict[str, str]:
    """Return, by key, the reason for each listed bag that the final system neither trained on nor scored."""
    experiment, reasons = summary.experiment, {row.utterance.id: row.reason for row in summary.excluded}
    final_cases = [systems.get(FINAL, ()) for scope, systems in summary.results.cases.items() if scope.subset == ALL]
    scored = {case.bag.key for cases in final_cases for case in cases}
    held_out = {key for fit in experiment.fits for keys in fit.held_out.values() for key in keys}
    exclusions = {}
    for bag in _list_corpus_bags(experiment):
        bag_reasons = [reasons.get(experiment.utterances[key].id) for key in bag.utterances]
        if bag.key not in experiment.labels:
            exclusions[bag.key] = "no rating"
        elif bag.key not in scored and (all(bag_reasons) or bag.key in held_out):
            reason = next(filter(None, bag_reasons), "not covered")
            exclusions[bag.key] = reason.split(";")[0].split(":")[0]
    return exclusions


def _list_corpus_bags(experiment: Experiment) -> list[Bag]:
    return [bag for key, bag in experiment.bags.items() if not is_background(key)]


def build_flow_table(summary: Summary) -> list[list[str]]:
    """Count the bags and speakers that were listed, excluded for each reason, and analysed in each split."""
    experiment, exclusions = summary.experiment, find_exclusions(summary)
    steps = defaultdict(list, listed=_list_corpus_bags(experiment))
    for key, reason in exclusions.items():
        steps[f"excluded: {reason}"].append(experiment.bags[key])
    for name, bags in get_labelled_sets(experiment).items():
        steps[f"analysed: {name}"] = [bag for bag in bags if bag.key not in exclusions]
    rows = [[name, str(len(bags)), str(len({bag.speaker or bag.key for bag in bags}))] for name, bags in steps.items()]
    return [["", "recordings", "speakers"], *rows]


def _describe_input(model: Model, name: str) -> list[str]:
    if name in model.extractors:
        return [f"i-vectors from a background model of {len(model.ubms[name].ubm.gmm.means)} Gaussians"]
    vector = model.vectors[name].vector
    if isinstance(vector, Encoder):
        return [f"the layer means and deviations of the frozen encoder {vector.encoder or '(local)'}"]
    phrases = [phrase for part in vector.parts for phrase in _describe_input(model, part)]
    return phrases or [_INPUT_DESCRIPTIONS.get(get_tag(vector), get_tag(vector))]


def _describe_system(model: Model, name: str) -> str:
    if name in model.fusions:
        members = [_describe_system(model, member) for member in model.fusions[name].members]
        return f"a weighted mean of {join_phrases(members)}"
    system = model.systems[name]
    if not isinstance(system, VectorSystem):
        network, pooling = model.networks[system.input].members[0].options, system.options.pooling
        return f"a {network.architecture.upper()} on chunks of {network.width} frames, with {pooling} pooling"
    learner = next(iter(system.predictors.values()))[0].learner
    description = _LEARNER_DESCRIPTIONS.get(get_tag(learner), get_tag(learner))
    if (kernel := getattr(learner, "kernel", "linear")) != "linear":
        description += f" with an {kernel} kernel"
    return f"{description} on {join_phrases(_describe_input(model, system.input))}"


def _describe_preprocessing(summary: Summary) -> list[str]:
    config, settings = summary.experiment.config, summary.experiment.settings
    if not (front_end := next((spec.front_end for spec in config.front_ends.values()), None)):
        return []
    steps = [f"resampled to {front_end.mfcc.sample_frequency / 1000:g} kHz"]
    steps += ["trimmed of silence, with pauses shortened to 0.3 s"] * front_end.cut_silence
    steps += ["normalised to a fixed speech level"] * front_end.normalize_level
    sentences = [f"Audio was {join_phrases(steps)}."]
    if interviews := [conversation for conversation in summary.conversations.values() if conversation.is_interview]:
        enrollment = ", with voice samples of the interviewers" * bool(settings.interviewer_voices)
        estimated_count = sum(interview.is_estimated for interview in interviews)
        sentences.append(
            f"In {format_count(len(interviews), 'interview')}, only the patient's turns were kept; turns were found "
            f"by automatic diarisation in {estimated_count}{enrollment}."
        )
    if copy_count := config.general.degraded_copies:
        sentences.append(
            f"Training recordings were augmented with simulated rooms, noise and channels ({copy_count} for each "
            "of at most 400 recordings), to favour models that are invariant to these."
        )
    return sentences


def describe_methods(summary: Summary, model: Model) -> str:
    experiment, results = summary.experiment, summary.results
    settings, final_fit, is_score = experiment.settings, experiment.fits[-1], experiment.task == "regress"
    sizes = [
        f"{format_count(len(bags), 'recording')} of {format_count(len({bag.speaker for bag in bags}), 'speaker')}"
        + f" ({name})" * (name != "all")
        for name, bags in get_labelled_sets(experiment).items()
    ]
    descriptions = Counter(_describe_system(model, name) for name in model.fusions[FINAL].members)
    members = [f"{count} differently weighted fits of " * (count > 1) + text for text, count in descriptions.items()]
    baselines = [name.removeprefix(BASELINE) for name in results.final_differences if name.startswith(BASELINE)]
    inner_folds = f"{len(final_fit.inner)}-fold cross-validation inside the training data, grouped by speaker"
    metric = "root mean squared error (RMSE)" if is_score else "unweighted average recall (UAR)"
    weighting = "" if is_score else ", and classes were weighted equally"
    sentences = [
        f"We predicted {settings.target}{f' ({settings.scale})' * bool(settings.scale)} with voxmood {__version__}, "
        f"from {join_phrases(sizes)}.",
        *_describe_preprocessing(summary),
        f"The model was {'a non-negative stack of: ' * (descriptions.total() != 1)}{'; '.join(members)}.",
        *filter(None, [summary.notice]),
        f"Missing feature values were set to the training mean{weighting}.",
        f"All tuning and calibration used {'the development set' if final_fit.chooses_on_dev else inner_folds}.",
        f"Performance was measured by {summary.protocol} (seed {settings.seed}), as {metric}.",
        "Recordings that shared a speaker or audio formed one group in folds and in intervals.",
        *_describe_intervals(summary),
        "The model was compared, in pairs on the same recordings, with baselines that do not use the patient's speech "
        f"({', '.join(baselines)}); success required a gain over each.",
    ]
    if experiment.condition:
        condition = experiment.condition.format_description(settings.target)
        threshold = "; the threshold on the predicted score was chosen inside the training data" * is_score
        sentences.append(f"For screening, a recording was positive if {condition}{threshold}.")
    if summary.verdicts.keys() & {ADDED_TO_SHORTCUT, ADDED_TO_COVARIATES}:
        sentences.append(
            "The added value of speech was tested by the partial correlation of held-out predictions with the rating "
            "(Pepe et al. 2013)."
        )
    if model.follow_up:
        differences = ", partly trained on differences within speakers" * (CHANGE in model.systems)
        sentences.append(
            "Change was measured by the correlation within speakers. Later ratings were also predicted from the first "
            f"rating and the speech of both visits{differences}, and compared with carrying the first rating forward, "
            "and with that rating shrunk to the mean plus the average trend."
        )
    return " ".join([*sentences, *_describe_study_statistics(summary)])


def _describe_intervals(summary: Summary) -> Iterator[str]:
    if summary.experiment.task == "regress":
        yield (
            "The 95% intervals came from a leave-one-group-out jackknife with Student's t (Miller 1974; Hinkley 1977), "
            "on the log scale for the RMSE (Bonett 2006). Systems were compared by a paired t-test on squared errors, "
            "with Fieller's interval for the gain in RMSE."
        )
    yield (
        "Proportions had Wilson intervals at the effective sample size (Korn and Graubard 1998), combined for UAR and "
        "its differences by the method of variance estimates recovery (Newcombe 1998)."
    )
    if len(summary.experiment.fits) > 1:
        yield f"Variances were multiplied by {CROSS_VALIDATION_DESIGN_EFFECT:.2f}, since folds share training data."


def _describe_study_statistics(summary: Summary) -> Iterator[str]:
    covariates, arms = summary.experiment.config.covariate_columns, summary.experiment.arms
    if summary.associations:
        has_within = any(row.level == WITHIN for row in summary.associations)
        within = ", and within speakers by the repeated-measures correlation of ranks, after removing any visit effect"
        yield (
            f"In all rated recordings, each speech measure was related to the rating between speakers by Spearman's "
            f"correlation{within * has_within}{f', adjusted for {join_phrases(covariates)}' if covariates else ''}. "
            f"The false discovery rate was controlled over all {len(summary.associations)} tests (Benjamini and "
            "Hochberg 1995)."
        )
    if arms:
        yield (
            f"Treatment effects were differences from {arms.names[0]} in the change since {arms.first_visit.name}, "
            "from linear mixed models with arm, visit, their interaction and a random intercept for each speaker "
            "(REML), with cluster-robust standard errors and Satterthwaite's degrees of freedom (Bell and McCaffrey "
            "2002). The prediction model did not read the arm."
        )


def format_versions(with_encoders: bool) -> str:
    libraries = (f"{name} {metadata.version(name)}" for name in (*_LIBRARIES, *["transformers"] * with_encoders))
    return ", ".join([f"voxmood {__version__}", f"Python {platform.python_version()}", *libraries])
