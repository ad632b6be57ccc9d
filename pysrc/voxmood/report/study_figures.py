"""Figures of the study's own statistics: a forest plot of associations, and each treatment arm's course."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from voxmood.data.arms import Arms
from voxmood.evaluation.associations import FALSE_DISCOVERY_RATE, Association
from voxmood.evaluation.treatment import TreatmentAnalysis
from voxmood.report.figures import BLUE, GREY, ORANGE, create_panels
from voxmood.report.templates import truncate_text
from voxmood.vectors.named_measures import read_measure_dictionary

MAX_PLOTTED_ASSOCIATIONS = 15  # at each level
_ARM_COLOURS = GREY, ORANGE, BLUE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#882255", "#999933"


def describe_association(row: Association) -> str:
    """Return the measure's title, followed by any part and class."""
    titles = (title for title, entry in read_measure_dictionary().items() if entry["name"] == row.measure)
    return "; ".join([next(titles, row.measure), *(truncate_text(t, 16) for t in (row.part, row.class_name) if t)])


def plot_associations(associations: Sequence[Association]) -> Figure:
    """Draw the first of `associations` at each level. A filled marker has a q-value under the threshold."""
    levels = sorted({row.level for row in associations})
    rows_by_level = [[row for row in associations if row.level == level][:MAX_PLOTTED_ASSOCIATIONS] for level in levels]
    figure, panels = create_panels(len(levels), 1, 8.5, 0.8 + 0.2 * max(map(len, rows_by_level)))
    for axes, level, rows in zip(panels, levels, rows_by_level, strict=True):
        for index, row in enumerate(rows):
            colour, fill = (BLUE, BLUE) if row.q < FALSE_DISCOVERY_RATE else (GREY, "white")
            axes.plot([row.ci_low, row.ci_high], [index, index], color=colour)
            axes.plot(row.estimate, index, "s", color=colour, markerfacecolor=fill, markersize=5)
            text = f"{row.estimate:.2f} [{row.ci_low:.2f}, {row.ci_high:.2f}]   q = {row.q:.2g}".replace("-", "−")
            axes.text(1.03, index, text, va="center", fontsize=8)
        axes.axvline(0, color="black", linewidth=0.6)
        axes.set_yticks(range(len(rows)), [truncate_text(describe_association(row), 70) for row in rows], fontsize=8)
        axes.set(title=f"{level} speakers", xlabel="rank correlation", xlim=(-1, 1), ylim=(len(rows) - 0.5, -0.5))
    return figure


def plot_arms(arms: Arms, analyses: Mapping[str, TreatmentAnalysis]) -> Figure:
    """Draw a panel for each of `analyses`, which are keyed by title, with each arm's mean and interval by visit."""
    figure, panels = create_panels(len(analyses), 2, 4.2, 3.0)
    for axes, (title, analysis) in zip(panels, analyses.items(), strict=True):
        visits = sorted({visit for _, visit in analysis.means})
        for index, arm in enumerate(arms.names):
            means = {visits.index(visit): mean[:3] for (name, visit), mean in analysis.means.items() if name == arm}
            value, low, high = np.array(list(means.values())).reshape(-1, 3).T
            positions = np.array(list(means)) + 0.2 * ((index + 0.5) / len(arms.names) - 0.5)
            errors, label = [value - low, high - value], truncate_text(arm, 20)
            axes.errorbar(positions, value, errors, fmt="o-", color=_ARM_COLOURS[index], markersize=4, label=label)
        step = -(-len(visits) // 8)
        axes.set_xticks(range(0, len(visits), step), [truncate_text(visit.name, 12) for visit in visits[::step]])
        axes.tick_params("x", labelrotation=20 * (len(visits) > 4))
        axes.set(title=truncate_text(title, 50), ylabel="mean, with its 95% interval")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, fontsize=8)
    return figure
