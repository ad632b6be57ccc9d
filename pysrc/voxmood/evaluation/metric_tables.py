"""The subsets on which metrics are computed, and the metrics' formats: results.tsv and text tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from voxmood.clinical.reliability import DETECTABLE_CHANGE_METRIC
from voxmood.data.bags import Bag
from voxmood.data.columns import Label, normalise_label
from voxmood.data.labels import get_cell
from voxmood.data.utterances import Utterance
from voxmood.evaluation.change import CHANGE_METRICS
from voxmood.evaluation.metrics import PERCENT_METRICS
from voxmood.formats.spreadsheets import align_columns, write_tsv
from voxmood.intervals import Estimate

ALL, UNSEEN, BETWEEN, WITHIN, LATER = "all", "unseen", "between", "within", "later"
TEST_RETEST, SPLIT_HALF = "takes", "halves"
SITE_PREFIX = "site="  # prefix of the subset name for one site's bags
MAX_SITES = 100
SUBSET_TITLES = {
    ALL: "",
    UNSEEN: ", unseen speakers",
    BETWEEN: ", between speakers",
    WITHIN: ", within speakers",
    LATER: ", later visits",
    TEST_RETEST: ", repeated takes",
    SPLIT_HALF: ", halves of recordings",
}
RESULTS_HEADER = ["system", "set", "subset", "metric", "value", "ci_low", "ci_high", "n"]
MAIN_METRICS = ("rmse", "mae", "bias", "pearson", "ccc", "uar", "accuracy", "icc", DETECTABLE_CHANGE_METRIC)
SCREENING_METRICS = ("auc", "sensitivity", "specificity", "ppv", "npv", "slope")
_INTERVAL_METRICS = ("rmse", "uar", "auc", "icc", DETECTABLE_CHANGE_METRIC)


class Scope(NamedTuple):
    set: str
    subset: str

    def __str__(self) -> str:
        return self.set + SUBSET_TITLES.get(self.subset, f", {self.subset}")


MetricsBySystem = Mapping[str, Mapping[str, Estimate]]  # by system, then by metric name
MetricsByScope = Mapping[Scope, MetricsBySystem]


def group_by_site(bags: Iterable[Bag], utterances: Mapping[str, Utterance]) -> dict[str, list[Bag]]:
    """Group `bags` under subset names such as "site=Leiden". Empty unless there are 2 to `MAX_SITES` sites."""
    names: dict[Label, str] = {}
    subsets = defaultdict(list)
    for bag in bags:
        name = get_bag_cell(bag, utterances, "site") or "unknown"
        subsets[SITE_PREFIX + names.setdefault(normalise_label(name), name)].append(bag)
    return dict(sorted(subsets.items())) if 1 < len(subsets) <= MAX_SITES else {}


def get_bag_cell(bag: Bag, utterances: Mapping[str, Utterance], column: str) -> str | None:
    """Return the first non-empty value of `column` among the utterances of `bag`."""
    return next(filter(None, (get_cell(utterances[key], column) for key in bag.utterances)), None)


def format_value(metric: str, value: float) -> str:
    digits = 1 if metric in PERCENT_METRICS else 3
    return f"{round(value, digits) + 0.0:.{digits}f}"


def format_estimate(metric: str, estimate: Estimate | None, with_interval: bool = True) -> str:
    if estimate is None:
        return "-"
    if not with_interval or estimate.low is None or estimate.high is None:
        return format_value(metric, estimate.value)
    return "{} [{}, {}]".format(*(format_value(metric, v) for v in (estimate.value, estimate.low, estimate.high)))


def write_results(path: Path, metrics: MetricsByScope) -> None:
    rows = (
        [system, *scope, metric, estimate.value, estimate.low, estimate.high, estimate.n]
        for scope, systems in metrics.items()
        for system, by_metric in systems.items()
        for metric, estimate in by_metric.items()
    )
    write_tsv(path, RESULTS_HEADER, rows)


def format_rows(
    systems: MetricsBySystem, names: Sequence[str] = MAIN_METRICS, with_intervals: Sequence[str] = _INTERVAL_METRICS
) -> Iterator[list[str]]:
    """Yield a header and a row for each system, with a column for each metric in `names` that any system has."""
    names = [name for name in names if any(name in metrics for metrics in systems.values())]
    yield ["system", "n", *names]
    for system, metrics in systems.items():
        cells = [format_estimate(name, metrics.get(name), name in with_intervals) for name in names]
        yield [system, str(next(iter(metrics.values())).n), *cells]


def build_tables(metrics: MetricsByScope, tuning_sets: set[str]) -> dict[str, list[list[str]]]:
    """Return tables by title: one for each scope, one for screening, and one of the first system at a set's sites."""
    tables, site_scopes = {}, [scope for scope in metrics if scope.subset.startswith(SITE_PREFIX)]
    for scope, systems in metrics.items():
        warning = " (choices were made on this set, so these metrics are optimistic)" * (scope.set in tuning_sets)
        if scope in site_scopes:
            system, set_sites = next(iter(systems)), [site for site in site_scopes if site.set == scope.set]
            sites = {site.subset: metrics[site][system] for site in set_sites if system in metrics[site]}
            tables[f"{scope.set}, {system} at each site{warning}"] = format_rows(sites)
        elif scope.subset in (BETWEEN, WITHIN):
            tables[f"{scope}{warning}"] = format_rows(systems, CHANGE_METRICS, ("pearson", "responsiveness"))
        else:
            tables[f"{scope}{warning}"] = format_rows(systems)
            screening = {system: by_metric for system, by_metric in systems.items() if "auc" in by_metric}
            if scope.subset in (ALL, UNSEEN) and screening:
                tables[f"{scope}, screening{warning}"] = format_rows(screening, SCREENING_METRICS)
    return {title: list(rows) for title, rows in tables.items()}


def format_tables(metrics: MetricsByScope, tuning_sets: set[str]) -> str:
    tables = build_tables(metrics, tuning_sets)
    return "\n\n".join(f"== {title}\n{align_columns(rows)}" for title, rows in tables.items())
