"""The tables of a scored corpus: a row for each input, bag and speaker, and metrics where there are labels."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from voxmood.clinical.follow_up import VisitRecord, build_trajectories
from voxmood.clinical.screening import ScreeningRule
from voxmood.data.bags import Bag, average_parts, find_overlapping_rows, group_bags, link_bags
from voxmood.data.columns import Label
from voxmood.data.labels import MissingCodeError, read_labels
from voxmood.data.utterances import Utterance
from voxmood.data.visits import read_visits
from voxmood.errors import UserError, print_message
from voxmood.evaluation.change import make_follow_up_cases
from voxmood.evaluation.metric_tables import ALL, LATER, Scope, format_tables, group_by_site, write_results
from voxmood.evaluation.predictions import Case, Prediction, PredictionColumns, make_cases, to_predictions
from voxmood.evaluation.results import compute_all_metrics, filter_labelled
from voxmood.formats.spreadsheets import write_tsv
from voxmood.model.flags import Conditions, TrainingAudio, describe_shift
from voxmood.model.schema import Model
from voxmood.model.scorer import UnitScore
from voxmood.training.degradation import average_interval_scales
from voxmood.training.specs import CONSTANT_BASELINES, FINAL
from voxmood.training.training_set import list_units

OK = "ok"
_BagGroups = list[tuple[tuple[str, ...], list[Bag]]]  # the cells that identify each group, and its bags


@dataclass(eq=False)
class ScoredCorpus:
    model: Model
    system: str
    utterances: Mapping[str, Utterance]  # in the input's order
    scores: Mapping[str, UnitScore]  # by unit key
    target: str  # the label column, which the input may lack
    rule: ScreeningRule | None
    training_audio: TrainingAudio | None  # as the front end of `system` measured it

    def __post_init__(self) -> None:
        model, rows, scores = self.model, self.utterances, self.scores
        self.bags = link_bags(group_bags(rows), find_overlapping_rows(rows, lambda source: source))
        self._output_type, self._margin = model.get_output_type(self.system), model.get_margin(self.system)
        self._columns = PredictionColumns.from_rating(model.rating, self._output_type, self._margin is not None)
        self._visits = read_visits(rows, self.bags, model.follow_up.named_visits if model.follow_up else ())
        # By unit key:
        self._outputs = {key: np.array(score.output) for key, score in scores.items() if score.output is not None}
        self._interval_scales = {key: np.array([scores[key].interval_scale]) for key in self._outputs}
        self._conditions = {key: score.conditions for key, score in scores.items() if score.conditions}
        self.predictions = self._to_predictions(self._outputs, [scores[key].interval_scale for key in self._outputs])
        # By row key:
        self._unit_keys, self._statuses = dict[str, str](), dict[str, str]()
        for unit in list_units(self.bags):
            for key, reason in zip(unit.utterances, scores[unit.key].reasons, strict=True):
                self._unit_keys[key], self._statuses[key] = unit.key, reason or OK

    @cached_property
    def labels_or_error(self) -> dict[str, Label] | UserError:
        """The labels by bag key. An error is returned, not raised, since it prevents only the metrics."""
        rating = self.model.rating
        try:
            labels = read_labels(self.utterances, self.bags, self.target, rating.task, rating.source_scale)
        except UserError as error:
            return error
        if labels and not rating.scale and max(rating.encode_labels(list(labels.values()), "class")) < 0:
            classes = ", ".join(rating.classes)
            return UserError(f"no value of {self.target} is one of the model's classes, {classes}. Rename the values.")
        return labels

    @cached_property
    def _trajectories(self) -> dict[str, list[VisitRecord]]:
        if not self.model.rating.scale:
            return {}
        changes = {key: score.details.change for key, score in self.scores.items()}
        change_outputs = {key: np.array([change]) for key, change in changes.items() if change is not None}
        labels = {} if isinstance(self.labels_or_error, UserError) else self.labels_or_error
        return build_trajectories(self.bags, self._visits, labels, self._outputs, change_outputs)

    @property
    def scored_count(self) -> int:
        return sum(status == OK for status in self._statuses.values())

    def write_tables(self, output_directory: Path) -> list[str]:
        """Write the tables that apply to the input, and return their names."""
        written = [self._write_scores(output_directory / "scores.tsv")]
        if self._conditions:
            written.append(self._write_conditions(output_directory / "conditions.tsv"))
        if any("bag" in row.columns for row in self.utterances.values()):
            groups: _BagGroups = [((bag.name, bag.speaker), [bag]) for bag in self.bags]
            written.append(self._write_groups(output_directory / "bags.tsv", ["bag", "speaker"], groups, self._columns))
        if groups := _group_by_cells(((bag.speaker,), bag) for bag in self.bags if bag.speaker):
            # An interval is calibrated for one bag, not for a mean of several.
            columns = PredictionColumns(self._columns.is_score, False, self._columns.classes)
            written.append(self._write_groups(output_directory / "speakers.tsv", ["speaker"], groups, columns))
        return written + (self._write_visits(output_directory) if self._visits else [])

    def report_metrics(self, output_directory: Path) -> list[str]:
        """Print and write the metrics if the input has labels, and return the names of the written tables."""
        if isinstance(labels := self.labels_or_error, UserError):
            print_message("No metrics." if isinstance(labels, MissingCodeError) else f"No metrics: {labels}")
            return []
        if not (metrics := compute_all_metrics(filter_labelled(self._make_cases(labels)), self._visits)):
            return []
        write_results(output_directory / "results.tsv", metrics)
        print_message(format_tables(metrics, set()))
        print_message("The model stores no speaker names, so overlap with its training speakers was not checked.")
        return ["results.tsv"]

    def format_summary(self) -> list[str]:
        reasons = Counter(status.split(";")[0].split(":")[0] for status in self._statuses.values() if status != OK)
        scored_units = [self._unit_keys[key] for key, status in self._statuses.items() if status == OK]
        flags = Counter(flag for unit_key in scored_units for flag in self.scores[unit_key].flags)
        lines = [f"Scored {self.scored_count} of {len(self.utterances)} inputs."]
        lines += [f"  {count} without a score: {reason}" for reason, count in reasons.most_common(8)]
        lines += [f"  {count} flagged: {flag}" for flag, count in flags.most_common()]
        if self.system == FINAL and self.model.no_signal_notice:
            lines.append(self.model.no_signal_notice)
        training = self.training_audio
        if training and (shifts := describe_shift(list(self._conditions.values()), training)):
            lines.append(
                f"This batch as a whole differs from the training audio. It is {'; and '.join(shifts)}. Its scores "
                "may be biased: steps/recalibrate.sh estimates and corrects a bias from ten rated speakers."
            )
        return lines

    def _to_predictions(self, outputs: Mapping[str, np.ndarray], scales: Sequence[float]) -> dict[str, Prediction]:
        rows = np.array(list(outputs.values()))
        predictions = to_predictions(self.model.rating, self._output_type, rows, self._margin, scales, self.rule)
        return dict(zip(outputs, predictions, strict=True))

    def _write_scores(self, path: Path) -> str:
        table, screen_columns = [], ["screen", "risk"] if self.rule else []
        for key, row in self.utterances.items():
            unit, status = self._unit_keys[key], self._statuses[key]
            prediction, flags = (self.predictions[unit], self.scores[unit].flags) if status == OK else (None, [])
            screen = prediction.screen_cells if prediction else {}
            cells = [*self._columns.to_cells(prediction), ",".join(flags), *map(screen.get, screen_columns)]
            table.append([row.id, row.path, row.speaker, status, *cells])
        header = ["id", "path", "speaker", "status", *self._columns.header, "flags", *screen_columns]
        write_tsv(path, header, table)
        return path.name

    def _write_conditions(self, path: Path) -> str:
        units = [(bag.name, unit.part, self.scores[unit.key]) for bag in self.bags for unit in bag.units]
        rows = (
            [name, part, *score.conditions, score.interval_scale] for name, part, score in units if score.conditions
        )
        write_tsv(path, ["id", "part", *Conditions._fields, "widening"], rows)
        return path.name

    def _write_groups(self, path: Path, key_columns: list[str], groups: _BagGroups, columns: PredictionColumns) -> str:
        """Write the mean prediction of each of `groups`, whose cells fill `key_columns`."""
        means, scales = {}, []
        for index, (_, bags) in enumerate(groups):
            if outputs := [output for bag in bags if (output := average_parts(bag, self._outputs)) is not None]:
                means[str(index)] = sum(outputs[1:], outputs[0]) / len(outputs)
                scales.append(average_interval_scales(bags[0], self._interval_scales))
        table, predictions = [], self._to_predictions(means, scales)
        for index, (key_cells, bags) in enumerate(groups):
            prediction = predictions.get(str(index))
            statuses = [self._statuses[key] for bag in bags for key in bag.utterances]
            flags = ",".join(sorted({flag for unit in list_units(bags) for flag in self.scores[unit.key].flags}))
            status = OK if prediction else statuses[0]
            table.append([*key_cells, status, *columns.to_cells(prediction), flags, statuses.count(OK), len(statuses)])
        write_tsv(path, [*key_columns, "status", *columns.header, "flags", "rows_used", "rows"], table)
        return path.name

    def _write_visits(self, output_directory: Path) -> list[str]:
        if not self._columns.is_score:
            bags = [bag for bag in self.bags if bag.key in self._visits]
            bags.sort(key=lambda bag: (bag.speaker, self._visits[bag.key]))
            groups = _group_by_cells(((bag.speaker, self._visits[bag.key].name), bag) for bag in bags)
            return [self._write_groups(output_directory / "visits.tsv", ["speaker", "visit"], groups, self._columns)]
        from voxmood.scoring.visits import write_visits  # imports Jinja

        model = self.model if self.system == FINAL else replace(self.model, follow_up=None, repeatability=None)
        cases = make_cases(
            self.bags, self._outputs, {}, model.rating, self._output_type, None, self._margin, self._interval_scales
        )
        predictions = {case.bag.key: case.prediction for case in cases}
        write_visits(output_directory, model, self._trajectories, predictions, self._statuses)
        return ["visits.tsv", "courses/"]

    def _make_cases(self, labels: Mapping[str, Label]) -> dict[Scope, dict[str, list[Case]]]:
        """Return the labelled cases of the system and of the training set's constant baseline, by scope and name."""
        model, rating, output_type = self.model, self.model.rating, self._output_type
        baseline, constant = CONSTANT_BASELINES[rating.predicts], dict.fromkeys(self._outputs, np.array(model.constant))
        bags_by_split, cases = defaultdict(list), {}
        for bag in self.bags:
            if bag.key in labels:
                bags_by_split[self.utterances[bag.key].columns.get("split", "test")].append(bag)
        for split, split_bags in sorted(bags_by_split.items()):
            for subset, bags in ({ALL: split_bags} | group_by_site(split_bags, self.utterances)).items():
                system_cases = make_cases(bags, self._outputs, labels, rating, output_type, rule=self.rule)
                cases[scope := Scope(split, subset)] = {self.system: system_cases}
                if output_type != "presence":
                    cases[scope][baseline] = make_cases(bags, constant, labels, rating, rating.predicts)
            if model.follow_up and self.system == FINAL:
                final = cases[Scope(split, ALL)][FINAL]
                cases[Scope(split, LATER)] = make_follow_up_cases(model.follow_up, self._trajectories, final, rating)
        return cases


def _group_by_cells(pairs: Iterable[tuple[tuple[str, ...], Bag]]) -> _BagGroups:
    groups = defaultdict(list)
    for cells, bag in pairs:
        groups[cells].append(bag)
    return list(groups.items())
