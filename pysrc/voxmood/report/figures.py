"""The report's figures, drawn with Matplotlib's object interface. User-supplied text is never parsed as mathtext."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from voxmood.data.turns import INTERVIEWER, PATIENT, Turn
from voxmood.evaluation.calibration import fit_calibration_curve
from voxmood.evaluation.change import Observations
from voxmood.evaluation.metrics import LOWER_IS_BETTER, create_sample
from voxmood.evaluation.predictions import Case
from voxmood.intervals import Estimate
from voxmood.nnet.trained import STEPS_PER_LOSS
from voxmood.numerics import compute_balanced_weights
from voxmood.report.templates import truncate_text
from voxmood.training.specs import BASELINE, FINAL

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#767676"
STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "voxmood",
    "pdf.fonttype": 42,
}
MAX_POINTS, MAX_TRAJECTORIES = 2000, 6
_CURVE_LABELS = {  # by stage directory: the title, the x label and the y label
    "ubm": ("UBM", "EM iteration", "log-likelihood per frame"),
    "extractor": ("T matrix", "EM iteration", "gain per frame"),
    "nnet": ("Networks", "step", "training loss"),
}

type ConfusionMatrix = tuple[np.ndarray, list[str]]  # (true, predicted) counts, and the class names


def create_panels(
    count: int = 1, columns: int = 1, width: float = 3.2, height: float = 3.1
) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _draw_diagonal(axes: Axes, low: float, high: float) -> None:
    axes.plot([low, high], [low, high], color=GREY, linestyle=":", linewidth=1)


def _draw_calibration(axes: Axes, cases: Sequence[Case], rows: Sequence[Sequence[float]], is_binary: bool) -> None:
    """Draw the curve of (predicted, observed, weight) `rows`, each of which belongs to one of `cases`, over a rug."""
    predicted, observed, weights = np.array(rows, float).T
    curve = fit_calibration_curve(create_sample(cases), predicted, observed, weights, is_binary)
    low, high = (0, 1) if is_binary else (observed.min(), observed.max())
    _draw_diagonal(axes, low, high)
    axes.fill_between(
        curve.predicted, curve.low.clip(low, high), curve.high.clip(low, high), color=BLUE, alpha=0.2, lw=0
    )
    axes.plot(curve.predicted, curve.observed, color=BLUE)
    rug = predicted[:: -(-len(predicted) // MAX_POINTS)]
    axes.plot(rug, np.zeros(len(rug)), "|", color=GREY, alpha=0.5, transform=axes.get_xaxis_transform())


def plot_systems(by_system: Mapping[str, Estimate], metric: str, best_baseline: str) -> Figure:
    figure, (axes,) = create_panels(width=6.5, height=0.8 + 0.21 * len(by_system))
    for row, (name, estimate) in enumerate(by_system.items()):
        colour = ORANGE if name == FINAL else GREY if name.startswith(BASELINE) else BLUE
        axes.plot(np.array([estimate.low, estimate.high], float), [row, row], color=colour)
        axes.plot(estimate.value, row, "o", color=colour, markersize=5)
    axes.axvline(by_system[best_baseline].value, color=GREY, linestyle=":", linewidth=1)
    axes.set_yticks(range(len(by_system)), [truncate_text(name, 36) for name in by_system])
    axes.set_ylim(len(by_system) - 0.5, -0.5)
    direction = "lower" if metric in LOWER_IS_BETTER else "higher"
    axes.set_xlabel(f"{metric.upper()} ({direction} is better), with its 95% interval")
    return figure


def compute_confusion_matrix(cases: Sequence[Case], classes: Sequence[str]) -> ConfusionMatrix:
    """Count `cases` over `classes`, followed by any other class that occurs."""
    labels = [str(label) for case in cases for label in (case.true_label, case.prediction.label)]
    names = list(dict.fromkeys([*classes, *labels]))
    counts = np.zeros((len(names), len(names)), int)
    for case in cases:
        counts[names.index(str(case.true_label)), names.index(case.prediction.label)] += 1
    return counts, names


def plot_confusion_matrices(matrices: Mapping[str, ConfusionMatrix]) -> Figure:
    size = min(6.0, 1.9 + 0.25 * max(len(names) for _, names in matrices.values()))
    figure, panels = create_panels(len(matrices), 3 if size < 3.5 else 2, size + 0.3, size)
    for axes, (title, (counts, names)) in zip(panels, matrices.items(), strict=True):
        fractions = counts / counts.sum(axis=1, keepdims=True).clip(1)
        axes.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1)
        for (row, column), count in np.ndenumerate(counts if len(names) <= 12 else []):
            colour = "white" if fractions[row, column] > 0.55 else "black"
            axes.text(column + 0.5, row + 0.5, count, ha="center", va="center", color=colour)
        ticks, labels = np.arange(len(names)) + 0.5, [truncate_text(name, 14) for name in names]
        axes.set_xticks(ticks, labels, rotation=35, ha="right")
        axes.set_yticks(ticks, labels)
        axes.set(title=truncate_text(title), xlabel="predicted", ylabel="true", ylim=(len(names), 0))
    return figure


def plot_predicted_against_true(cases: Sequence[Case], target: str) -> Figure:
    figure, (axes,) = create_panels()
    rows = [(case.true_score, case.prediction.score, case.prediction.low, case.prediction.high) for case in cases]
    truth, score, low, high = np.array(rows[:: -(-len(rows) // MAX_POINTS)]).T
    axes.vlines(truth, low, high, color=BLUE, alpha=0.15, linewidth=1)
    axes.plot(truth, score, "o", color=BLUE, markersize=3.5, alpha=0.8)
    _draw_diagonal(axes, min(truth.min(), low.min()), max(truth.max(), high.max()))
    axes.set(xlabel=f"true {truncate_text(target)}", ylabel="predicted, with its 90% interval")
    return figure


def plot_calibration(cases: Sequence[Case], is_score: bool) -> Figure:
    figure, (axes,) = create_panels()
    if is_score:
        _draw_calibration(axes, cases, [(case.prediction.score, case.true_score, 1) for case in cases], False)
        axes.set(xlabel="predicted score", ylabel="mean true score")
        return figure
    true_classes = np.unique([str(case.true_label) for case in cases], return_inverse=True)[1]
    pairs = [
        (case, (probability, name == case.true_label, weight))
        for case, weight in zip(cases, compute_balanced_weights(true_classes), strict=True)
        for name, probability in case.prediction.probabilities.items()
    ]
    _draw_calibration(axes, [case for case, _ in pairs], [row for _, row in pairs], True)
    axes.set(xlabel="predicted probability", ylabel="observed rate, classes weighted equally")
    return figure


def plot_confounds(columns: Mapping[str, Sequence[tuple[float, float | str]]], target: str) -> Figure:
    """Plot the rating against each numeric confound in `columns`, from its (value, label) pairs."""
    figure, panels = create_panels(len(columns), 2, 4.2, 2.8)
    for axes, (name, pairs) in zip(panels, columns.items(), strict=True):
        values, labels = map(np.array, zip(*pairs[:: -(-len(pairs) // MAX_POINTS)], strict=True))
        if labels.dtype.kind == "U":
            classes, rows = np.unique(labels, return_inverse=True)
            labels = rows + np.random.default_rng(0).uniform(-0.2, 0.2, len(rows))
            axes.set_yticks(range(len(classes)), [truncate_text(label, 14) for label in classes])
            medians = [np.median(values[rows == index]) for index in range(len(classes))]
            axes.plot(medians, range(len(classes)), "|", color=ORANGE, markersize=28, mew=2)
        axes.plot(values, labels, "o", color=BLUE, markersize=3, alpha=0.5)
        axes.set(xlabel=truncate_text(name), ylabel=truncate_text(target))
    return figure


def plot_training_curves(curves: Mapping[str, Sequence[float]]) -> Figure:
    """Plot `curves`, keyed by paths such as "ubm/NAME", with a panel for each stage directory."""
    stages = [stage for stage in _CURVE_LABELS if any(path.partition("/")[0] == stage for path in curves)]
    figure, panels = create_panels(len(stages), 3, 3.1, 2.7)
    for axes, stage in zip(panels, stages, strict=True):
        colours: dict[str, str] = {}
        for path, values in curves.items():
            directory, _, name = path.partition("/")
            if directory == stage:
                family = name.partition("/")[0]
                label = None if family in colours else truncate_text(family, 20)
                colour = colours.setdefault(family, f"C{len(colours)}")
                steps = np.arange(1, len(values) + 1) * (STEPS_PER_LOSS if stage == "nnet" else 1)
                axes.plot(steps, values, ".-" if len(values) < 12 else "-", color=colour, linewidth=1, label=label)
        axes.xaxis.get_major_locator().set_params(integer=True, nbins=5)  # type: ignore[call-arg]
        title, x_label, y_label = _CURVE_LABELS[stage]
        axes.set(title=title, xlabel=x_label, ylabel=y_label)
        if len(colours) <= 8:
            axes.legend(fontsize=7)
    return figure


def plot_timelines(examples: Mapping[str, Mapping[str, np.ndarray]], y_label: str) -> Figure:
    """Plot a panel for each of `examples`, with each system's (points, 2) times and values."""
    figure, panels = create_panels(len(examples), 1, 8.5, 1.8)
    for axes, (title, lines) in zip(panels, examples.items(), strict=True):
        for name, points in lines.items():
            axes.plot(*points.T, ".-" if len(points) < 60 else "-", linewidth=1, label=truncate_text(name))
        axes.set(title=truncate_text(title, 80), xlabel="seconds", ylabel=y_label)
        axes.legend(fontsize=7, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _stack_screens(cases: Sequence[Case]) -> np.ndarray:
    """Return (4, cases): the screening score, the decision, the risk and the ground truth."""
    return np.array([(*case.prediction.screen, case.is_positive) for case in cases if case.prediction.screen], float).T


def plot_roc(systems: Mapping[str, Sequence[Case]]) -> Figure:
    figure, (axes,) = create_panels()
    _draw_diagonal(axes, 0, 100)
    for (name, cases), colour in zip(systems.items(), (ORANGE, GREY, BLUE), strict=False):
        scores, predicted, _, true = _stack_screens(cases)
        ranks, masks = np.unique(-scores, return_inverse=True)[1], (1 - true, true)
        rates = [100 * np.cumulative_sum(np.bincount(ranks, mask), include_initial=True) / mask.sum() for mask in masks]
        axes.plot(*rates, color=colour, label=truncate_text(name))
        axes.plot(*(100 * predicted @ mask / mask.sum() for mask in masks), "o", color=colour)
    axes.set(xlabel="100 − specificity (%)", ylabel="sensitivity (%)")
    axes.legend(fontsize=7, loc="lower right")
    return figure


def plot_risk_calibration(cases: Sequence[Case]) -> Figure:
    _, _, risk, true = _stack_screens(cases)
    figure, (axes,) = create_panels()
    _draw_calibration(axes, cases, np.column_stack([risk, true, np.ones(len(true))]).tolist(), True)
    axes.set(xlabel="predicted risk", ylabel="observed fraction of positives")
    return figure


def _compute_net_benefit(risk: np.ndarray, true: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return (true positives - false positives * odds of the threshold) per person (Vickers and Elkin 2006)."""
    is_referred = risk >= thresholds[:, None]
    return (is_referred @ true - is_referred @ (1 - true) * thresholds / (1 - thresholds)) / len(true)


def plot_decision_curve(systems: Mapping[str, Sequence[Case]]) -> Figure:
    figure, (axes,) = create_panels()
    thresholds = np.linspace(0.01, 0.9, 90)
    for (name, cases), colour in zip(systems.items(), (ORANGE, GREY, BLUE), strict=False):
        _, _, risk, true = _stack_screens(cases)
        axes.plot(thresholds, _compute_net_benefit(risk, true, thresholds), color=colour, label=truncate_text(name))
    refer_all = _compute_net_benefit(np.ones(len(true)), true, thresholds)
    axes.plot(thresholds, refer_all, "k--", linewidth=1, label="refer everyone")
    axes.axhline(0, color="black", linestyle=":", linewidth=1, label="refer no one")
    axes.set(xlabel="risk threshold for referral", ylabel="net benefit", ylim=(-0.15 * true.mean(), 1.35 * true.mean()))
    axes.legend(fontsize=7, loc="upper right")
    return figure


def _split_by_speaker(data: Observations) -> list[np.ndarray]:
    """Return the row indices, in visit order, of each speaker who has several rows."""
    order = np.lexsort((np.array([visit.position if visit else 0 for visit in data.visits]), data.speakers))
    return [rows for rows in np.split(order, 1 + np.flatnonzero(np.diff(data.speakers[order]))) if len(rows) > 1]


def plot_change(data: Observations, target: str) -> Figure:
    """Plot the predicted against the true change from each speaker's first visit."""
    speaker_scores = [data.scores[rows] for rows in _split_by_speaker(data)]
    changes = np.concatenate([scores[1:] - scores[0] for scores in speaker_scores])
    (predicted, true), limit = changes[:: -(-len(changes) // MAX_POINTS)].T, np.abs(changes[:, 1]).max()
    figure, (axes,) = create_panels()
    _draw_diagonal(axes, -limit, limit)
    axes.axhline(0, color=GREY, linewidth=0.5)
    axes.plot(true, predicted, "o", color=BLUE, markersize=3, alpha=0.5)
    axes.set(xlabel=f"true change of {truncate_text(target)}", ylabel="predicted change")
    return figure


def plot_trajectories(data: Observations, target: str) -> Figure:
    """Plot speakers evenly spaced in the order of their true change, so that predictions do not affect the sample."""
    ratings: list[float] = data.scores[:, 1].tolist()
    ordered = sorted(_split_by_speaker(data), key=lambda rows: ratings[rows.item(-1)] - ratings[rows.item(0)])
    indices = np.linspace(0, len(ordered) - 1, MAX_TRAJECTORIES).round().astype(int)
    sample = [ordered[index] for index in sorted(set(indices))]
    figure, panels = create_panels(len(sample), 3, 2.8, 2.0)
    margin = 0.05 * np.ptp(data.scores)
    y_limits = data.scores.min() - margin, data.scores.max() + margin
    for axes, rows in zip(panels, sample, strict=True):
        visits = [visit for row in rows if (visit := data.visits[row])]
        times = [visit.position for visit in visits] if len(visits) == len(rows) else range(len(rows))
        axes.plot(times, data.scores[rows, 1], "s-", color="black", markersize=3, linewidth=1, label="rating")
        axes.plot(times, data.scores[rows, 0], "o-", color=BLUE, markersize=3, linewidth=1, label="prediction")
        ticks = visits[:: -(-len(rows) // 5)]
        labels = [truncate_text(visit.name, 10) for visit in ticks]
        axes.set_xticks([visit.position for visit in ticks], labels, fontsize=7, rotation=20)
        axes.set(title=truncate_text(data.groups[rows[0]]), ylim=y_limits)
    panels[0].set_ylabel(truncate_text(target))
    panels[0].legend(fontsize=7)
    return figure


def plot_turns(interviews: Mapping[str, Sequence[Turn]]) -> Figure:
    figure, panels = create_panels(len(interviews), 1, 8.5, 0.95)
    for axes, (title, turns) in zip(panels, interviews.items(), strict=True):
        for row, (role, colour) in enumerate(((INTERVIEWER, GREY), (PATIENT, BLUE))):
            spans = [(turn.start, turn.end - turn.start) for turn in turns if turn.role == role]
            axes.broken_barh(spans, (row - 0.4, 0.8), facecolor=colour)
        axes.set_yticks([0, 1], [INTERVIEWER, PATIENT])
        axes.set_title(truncate_text(title, 80), loc="left")
    panels[-1].set_xlabel("seconds")
    return figure
