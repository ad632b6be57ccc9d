"""Stage 10: every system's held-out predictions, gathered over the fits, with their metrics, tables and report."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from voxmood.data.bags import Bag, average_parts
from voxmood.data.labels import Rating
from voxmood.data.turns import INTERVIEWER
from voxmood.evaluation import metric_tables
from voxmood.evaluation.associations import compute_associations, write_associations
from voxmood.evaluation.audit import audit_experiment, check_interviewer_confound, find_predictive_columns
from voxmood.evaluation.measure_tables import MeasureTable, build_measure_tables, encode_targets
from voxmood.evaluation.metric_tables import ALL, LATER, Scope
from voxmood.evaluation.metrics import is_constant
from voxmood.evaluation.predictions import Case, PredictionColumns
from voxmood.evaluation.results import Results, evaluate_predictions
from voxmood.evaluation.summary import ExcludedUtterance, Summary, Sweep, format_summary
from voxmood.evaluation.treatment import TreatmentAnalysis, analyse_outcome, write_treatment
from voxmood.evaluation.verdicts import Verdict, judge_results
from voxmood.experiment.experiment import Experiment
from voxmood.experiment.fits import is_background
from voxmood.formats.spreadsheets import write_tsv
from voxmood.intervals import Estimate
from voxmood.jobs.sharding import FAILED
from voxmood.jobs.targets import BuildTarget, list_transitive_dependencies, read_stamp
from voxmood.model.directory import MODEL_CARD, load_model
from voxmood.stages.feature_store import read_matrices, read_optional_table
from voxmood.stages.fit_targets import FitTargets
from voxmood.stages.held_out import HeldOutPredictions
from voxmood.stages.make_vectors import VectorsTarget
from voxmood.stages.train_nnets import LOSSES
from voxmood.storage.digests import compute_digest
from voxmood.storage.files import write_text
from voxmood.training import specs
from voxmood.training.specs import BASELINE, CONSTANT_BASELINES, FINAL
from voxmood.vectors.kinds import Columns, Duration


@dataclass(eq=False)
class ResultsTarget(BuildTarget):
    stage = 10
    file_names = (
        *("RESULTS", "report.html", f"model/{MODEL_CARD}", "figures/systems.svg"),
        *(f"{name}.tsv" for name in ("results", "predictions", "comparisons", "sweeps", "excluded", "duplicates")),
        "associations.tsv",
    )

    directory: Path
    experiment: Experiment
    fits: Sequence[FitTargets]
    model: BuildTarget
    measures: VectorsTarget | None  # the vector with named measures

    def describe_inputs(self) -> dict[str, Any]:
        experiment = self.experiment
        metadata = [(row.id, row.speaker, row.columns) for row in experiment.utterances.values()]
        options = [experiment.config.left_out, experiment.settings, experiment.configuration, experiment.shared_audio]
        return {"the labels or options": compute_digest([experiment.labels, metadata, *options])}

    def get_dependencies(self) -> dict[str, BuildTarget]:
        targets: dict[str, BuildTarget] = {}
        for fit in self.fits:
            for name, target in {**fit.systems, FINAL: fit.fusion}.items():
                targets[f"{fit.data.fit.name}/{name}"] = target
        return targets | {"the model": self.model} | ({"the measures": self.measures} if self.measures else {})

    def build_files(self) -> None:
        from voxmood.report.page import write_report

        experiment, last_fit, directory = self.experiment, self.fits[-1], self.staging_directory
        audit, model = audit_experiment(experiment), load_model(self.model.directory)[0]
        held_out = HeldOutPredictions(experiment, self.fits, audit.seen, model.is_constant)
        metric = "rmse" if experiment.task == "regress" else "uar"
        tuning_sets = {"dev"} if last_fit.data.fit.chooses_on_dev else set()
        detectors = {name for name, output_type in held_out.output_types.items() if output_type == "presence"}
        results = evaluate_predictions(held_out.cases, metric, tuning_sets, detectors, experiment.visits)
        if model.repeatability:
            estimates = {name: Estimate(*values) for name, values in model.repeatability.metrics.items()}
            scope = Scope("train", model.repeatability.source)
            results = replace(results, metrics={**results.metrics, scope: {FINAL: estimates}})
        interviewer_cases = results.cases[results.headline].get(BASELINE + INTERVIEWER, ())
        interviewer_findings = check_interviewer_confound(interviewer_cases, experiment.settings.target)
        stamps = [read_stamp(target.directory) for target in list_transitive_dependencies([last_fit.fusion])]
        tables, notice = self._export_measures(), model.no_signal_notice
        if not notice and is_constant(results.cases[results.headline][FINAL]):
            notice = "The evaluated models learnt nothing from speech: each predicts its training mean for everyone."
        summary = Summary(
            experiment=experiment,
            results=results,
            verdicts=self._judge_results(results),
            notice=notice,
            audit=audit,
            shortcuts=interviewer_findings + find_predictive_columns(experiment),
            excluded=self._list_excluded(),
            sweeps=held_out.sweeps,
            notes=list(dict.fromkeys(note for stamp in stamps if stamp for note in stamp.notes)),
            curves=self._read_training_curves(),
            associations=compute_associations(experiment, tables),
            treatment=_analyse_treatment(experiment, held_out, tables),
            flags=held_out.flags,
            quality=last_fit.quality,
            conversations=last_fit.conversations,
        )
        metric_tables.write_results(directory / "results.tsv", results.metrics)
        _write_predictions(directory, summary, held_out, last_fit.data.rating)
        _write_findings(directory, summary)
        write_text(directory / "RESULTS", format_summary(summary))
        write_report(directory, summary, last_fit.create_scorer(model))

    def _judge_results(self, results: Results) -> dict[str, Verdict]:
        config, confounds, covered = self.experiment.config, {}, set()
        bags = [case.bag for case in results.cases[results.headline][FINAL]]
        for name, vector in config.vectors.items():
            if isinstance(vector, Columns | Duration) and name in results.cases[results.headline]:
                matrices = read_matrices(self.fits[-1].vectors[name].read_specifiers())
                confounds[name] = {bag.key: row[0] for bag in bags if (row := average_parts(bag, matrices)) is not None}
            if isinstance(vector, Columns) and {code.column for code in vector.codes} <= {*config.covariate_columns}:
                covered.add(name)
        return judge_results(results, self.experiment.visits, confounds, covered)

    def _export_measures(self) -> list[MeasureTable]:
        """Write prosody.tsv, and return its values by part."""
        if not (self.measures and (titles := self.measures.vector.measure_names)):
            return []
        vectors = {key: rows[0] for key, rows in read_matrices(self.measures.read_specifiers()).items()}
        units = [(bag, unit) for bag in self.experiment.bags.values() for unit in bag.units if unit.key in vectors]
        rows = ([bag.name, unit.part, bag.speaker, *vectors[unit.key].tolist()] for bag, unit in units)
        write_tsv(self.staging_directory / "prosody.tsv", ["id", "part", "speaker", *titles], rows)
        return build_measure_tables(self.experiment, vectors, titles)

    def _list_excluded(self) -> list[ExcludedUtterance]:
        utterances, bags, fits = self.experiment.utterances, self.experiment.bags, self.experiment.fits
        bag_sets = {key: name for fit in fits for name, keys in fit.held_out.items() for key in keys}
        bag_sets |= {key: "background" for key in bags if is_background(key)}
        row_sets = {key: bag_sets.get(bag.key, "train") for bag in bags.values() for key in bag.utterances}
        tables = (read_optional_table(target.directory / FAILED) for target in list_transitive_dependencies([self]))
        failures = sorted({failure for table in tables for failure in table.items()})
        return [ExcludedUtterance(utterances[key], row_sets[key], reason) for key, reason in failures]

    def _read_training_curves(self) -> dict[str, list[float]]:
        """Return the EM objectives and network losses of the last fit, by directory."""
        last_fit, curves = self.fits[-1], {}
        for target in list_transitive_dependencies([last_fit.fusion]):
            for path in (target.directory / "objective", target.directory / LOSSES):
                if target.stage and path.exists():
                    title = str(target.directory).rpartition(f"/fits/{last_fit.data.fit.name}/")[2]
                    curves[title] = [float(line.split()[-1]) for line in path.read_text().splitlines()]
        return {title: values for title, values in sorted(curves.items()) if len(values) > 1}


def _analyse_treatment(
    experiment: Experiment, held_out: HeldOutPredictions, tables: Sequence[MeasureTable]
) -> dict[str, TreatmentAnalysis]:
    if not (arms := experiment.arms):
        return {}
    outcomes: dict[str, Iterable[tuple[Bag, float]]] = {}
    for class_name, values in encode_targets(experiment).items():
        name = experiment.settings.target + f"={class_name}" * bool(class_name)
        outcomes[name] = [(experiment.bags[key], value) for key, value in values.items()]
    outcomes[FINAL] = held_out.collect_out_of_fold_values()
    for part, bags, columns in tables:
        for measure, column in columns.items():
            name = f"{measure} ({part or 'measure'})" if len(tables) > 1 or measure in outcomes else measure
            outcomes[name] = zip(bags, column.tolist(), strict=True)
    analyses = {name: analyse_outcome(arms, experiment.visits, values) for name, values in outcomes.items()}
    return {name: analysis for name, analysis in analyses.items() if analysis}


def _write_predictions(directory: Path, summary: Summary, held_out: HeldOutPredictions, rating: Rating) -> None:
    """Write a row for every held-out bag to predictions.tsv for `final`, and to predictions/ for each other system."""
    experiment, reasons = summary.experiment, {row.utterance.id: row.reason for row in summary.excluded}
    entries = [(name, fit.name, key) for fit in experiment.fits for name, keys in fit.held_out.items() for key in keys]
    for system, output_type in held_out.output_types.items():
        subset = LATER if system in (specs.FOLLOW_UP, specs.CARRY_FORWARD, specs.TREND) else ALL
        scopes = [scope for scope in held_out.cases if scope.subset == subset]
        cases = {case.bag.key: case for scope in scopes for case in held_out.cases[scope].get(system, ())}
        has_intervals = system in (FINAL, specs.WITH_COVARIATES, CONSTANT_BASELINES["score"])
        columns = PredictionColumns.from_rating(rating, output_type, has_intervals)
        extras = ["flags", "group", "seen"] * (system == FINAL) + ["true_class"] * columns.is_score
        extras += ["screen", "risk", "true_screen"] * any(case.prediction.screen for case in cases.values())
        rows = []
        for set_name, fit_name, key in (entry for entry in entries if subset == ALL or entry[2] in cases):
            bag, case = experiment.bags[key], cases.get(key)
            bag_reasons = filter(None, (reasons.get(experiment.utterances[row_key].id) for row_key in bag.utterances))
            status = "ok" if case else next(bag_reasons, "this system does not cover its parts")
            cells = _get_extra_cells(case, held_out.flags[key], key in summary.audit.seen) if case else {}
            row = [bag.name, bag.speaker, set_name, fit_name, status, experiment.labels.get(key)]
            rows.append([*row, *columns.to_cells(case.prediction if case else None), *map(cells.get, extras)])
        path = directory / ("predictions.tsv" if system == FINAL else f"predictions/{system}.tsv")
        write_tsv(path, ["id", "speaker", "set", "fit", "status", "truth", *columns.header, *extras], rows)


def _get_extra_cells(case: Case, flags: Sequence[str], is_seen: bool) -> dict[str, object]:
    cells = {"flags": ",".join(flags), "group": case.bag.group.lstrip("\0"), "seen": "yes" if is_seen else "no"}
    truth = None if case.true_label is None else "positive" if case.is_positive else "negative"
    return {**cells, **case.prediction.screen_cells, "true_class": case.true_label, "true_screen": truth}


def _write_findings(directory: Path, summary: Summary) -> None:
    header = ["against", "set", "subset", "metric", "gain", "ci_low", "ci_high", "n", "p_value", "system"]
    comparisons = (
        [against, *scope, summary.results.metric, *astuple(comparison.gain), comparison.p_value, system]
        for system, against, scope, comparison in summary.results.comparisons
    )
    write_tsv(directory / "comparisons.tsv", header, comparisons)
    write_associations(directory / "associations.tsv", summary.associations)
    if summary.experiment.arms:
        write_treatment(directory / "treatment.tsv", summary.treatment)
    write_tsv(directory / "sweeps.tsv", Sweep._fields, summary.sweeps)
    excluded = ([row.utterance.id, row.utterance.origin, row.set, row.reason] for row in summary.excluded)
    write_tsv(directory / "excluded.tsv", ["id", "listed_at", "set", "reason"], excluded)
    groups = ([summary.experiment.utterances[key] for key in keys] for keys in summary.audit.duplicates)
    duplicates = ([number, row.id, row.speaker, row.origin] for number, rows in enumerate(groups, 1) for row in rows)
    write_tsv(directory / "duplicates.tsv", ["audio", "id", "speaker", "listed_at"], duplicates)
