"""Assembly of report.html, its figures as SVG and PDF files, and the model card."""

import base64
import logging
import shlex
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import matplotlib
import numpy as np
import yaml
from matplotlib.figure import Figure

from voxmood.data.disclosure import MIN_SHARING_SPEAKERS
from voxmood.evaluation.change import Observations
from voxmood.evaluation.metric_tables import WITHIN, Scope, build_tables, format_estimate, format_rows, format_value
from voxmood.evaluation.metrics import is_constant
from voxmood.evaluation.summary import SYNTHETIC_NOTICE, Summary
from voxmood.experiment.settings import to_arguments
from voxmood.model.directory import MODEL_CARD
from voxmood.model.scorer import Scorer, sample_units
from voxmood.report import breakdowns, figures, findings, methods, study_figures
from voxmood.report.templates import render_template
from voxmood.storage.files import write_text
from voxmood.training.specs import BASELINE, FINAL, WITH_COVARIATES
from voxmood.training.training_set import list_units
from voxmood.vectors.kinds import Encoder

MAX_PLOTTED_MATRICES, MAX_PLOTTED_INTERVIEWS = 6, 4

type NamedFigures = Iterator[tuple[str, Figure]]


def write_report(output_directory: Path, summary: Summary, scorer: Scorer) -> None:
    experiment, results, model, config = summary.experiment, summary.results, scorer.model, summary.experiment.config
    cases, final_fit, final = results.cases[results.headline], experiment.fits[-1], model.fusions[FINAL]
    durations = {key: quality.seconds for key, quality in summary.quality.items()}
    sample = sample_units(list_units(case.bag for case in cases[FINAL]), durations, *breakdowns.ROBUSTNESS_SAMPLE)
    matrices = {}
    for name, system_cases in cases.items():
        if not name.startswith(BASELINE) or name == results.best_baseline:
            output_type = config.get_output_type(name) if name in config.systems or name in config.fusions else "class"
            matrices[name] = figures.compute_confusion_matrix(system_cases, model.rating.get_class_names(output_type))
    scopes = [scope for scope in results.metrics if scope.set in (results.headline.set, "train")]
    chosen = [row for row in summary.sweeps if row.chosen and row.fit == final_fit.name]
    configuration = yaml.safe_dump(experiment.configuration, sort_keys=False, default_flow_style=None, width=100)
    named_figures = _plot_figures(summary, scorer, matrices)
    exclusions = methods.find_exclusions(summary)
    train_bags = [experiment.bags[key] for key in final_fit.train if key not in exclusions]
    context = {
        "summary": summary,
        "results": results,
        "conclusion": findings.state_conclusion(summary),
        "findings": findings.list_findings(summary),
        "treatment_table": breakdowns.build_treatment_table(summary),
        "headline": results.metrics[results.headline],
        "by_subset": {scope.subset: results.metrics[scope] for scope in reversed(scopes)},
        "settings": experiment.settings,
        "condition": experiment.condition,
        "rating": model.rating,
        "model": model,
        "synthetic": SYNTHETIC_NOTICE if experiment.is_synthetic else None,
        "is_cross_validated": len(experiment.fits) > 1,
        "train_bag_count": len(train_bags),
        "train_speaker_count": len({bag.speaker for bag in train_bags}),
        "participant_table": methods.build_participant_table(summary),
        "card_table": methods.build_card_table(summary, train_bags),
        "min_sharing_speakers": MIN_SHARING_SPEAKERS,
        "flow_table": methods.build_flow_table(summary),
        "methods": methods.describe_methods(summary, model),
        "vector_counts": {name: system.vectors_kept for name, system in model.systems.items() if system.vectors_kept},
        "part_names": methods.list_stored_parts(model),
        "stack": final.stack,
        "weights": dict(zip(final.members, final.stack.weights if final.stack else final.weights, strict=True)),
        "tables": build_tables(results.metrics, results.tuning_sets),
        "groups": list(format_rows(breakdowns.compute_subgroup_metrics(experiment, cases[FINAL]))),
        "matrices": matrices,
        "robustness_table": []
        if model.is_constant
        else breakdowns.build_robustness_table(scorer, experiment.utterances, sample),
        "images": _save_figures(output_directory / "figures", named_figures, experiment.is_synthetic),
        "choices": [row for row in chosen if not row.system.startswith(BASELINE)],
        "command": f"./run.sh {shlex.join(to_arguments(experiment.settings))}",
        "configuration": configuration.replace("'", ""),
        "versions": methods.format_versions(any(isinstance(vector, Encoder) for vector in config.vectors.values())),
        "format_estimate": format_estimate,
        "format_value": format_value,
        "training_audio": scorer.training_audio,
    }
    write_text(output_directory / "report.html", render_template("report.html", **context))
    write_text(output_directory / "model" / MODEL_CARD, render_template("model_card.md", **context))


def _plot_figures(summary: Summary, scorer: Scorer, matrices: Mapping[str, figures.ConfusionMatrix]) -> NamedFigures:
    """Yield each figure with its file stem. Lazy, so that figures are drawn under the style of `_save_figures`."""
    experiment, results, model = summary.experiment, summary.results, scorer.model
    cases, target, is_score = results.cases[results.headline][FINAL], model.rating.name, model.rating.scale is not None
    metrics = results.metrics[results.headline]
    comparable = {name: metrics[name][results.metric] for name in [FINAL, *results.final_differences]}
    yield "systems", figures.plot_systems(comparable, results.metric, results.best_baseline)
    names = list(dict.fromkeys([FINAL, results.best_baseline, *model.fusions[FINAL].members, *matrices]))
    plotted = {name: matrices[name] for name in names[:MAX_PLOTTED_MATRICES] if name in matrices}
    yield "confusion", figures.plot_confusion_matrices(plotted)
    if is_score:
        yield "predicted_against_true", figures.plot_predicted_against_true(cases, target)
    if not is_constant(cases):
        yield "calibration", figures.plot_calibration(cases, is_score)
    if summary.associations:
        yield "associations", study_figures.plot_associations(summary.associations)
    titles = {target: f"{target}, as rated", FINAL: f"{target}, as predicted from speech"}
    if experiment.arms and (analyses := {t: summary.treatment[n] for n, t in titles.items() if n in summary.treatment}):
        yield "treatment", study_figures.plot_arms(experiment.arms, analyses)
    yield from _plot_clinical_figures(summary)
    if confounds := breakdowns.collect_numeric_confounds(experiment):
        yield "confounds", figures.plot_confounds(confounds, target)
    if summary.curves:
        yield "training", figures.plot_training_curves(summary.curves)
    if examples := breakdowns.compute_example_timelines(experiment, scorer, cases):
        yield "timelines", figures.plot_timelines(examples, "score" if is_score else "P(true class)")


def _plot_clinical_figures(summary: Summary) -> NamedFigures:
    experiment, results = summary.experiment, summary.results
    cases, metrics = results.cases[results.headline], results.metrics[results.headline]
    if "auc" in metrics[FINAL]:
        names = FINAL, results.best_baseline, WITH_COVARIATES
        screened = {name: cases[name] for name in names if "auc" in metrics.get(name, ())}
        yield "roc", figures.plot_roc(screened)
        if not any(case.prediction.screen and np.isnan(case.prediction.screen.risk) for case in cases[FINAL]):
            yield "risk_calibration", figures.plot_risk_calibration(cases[FINAL])
            yield "decision_curve", figures.plot_decision_curve(screened)
    if experiment.visits and FINAL in results.metrics.get(Scope(results.headline.set, WITHIN), ()):
        observations = Observations.from_cases(cases[FINAL], experiment.visits)
        yield "change", figures.plot_change(observations, experiment.settings.target)
        yield "courses", figures.plot_trajectories(observations, experiment.settings.target)
    if keys := [key for key, conversation in summary.conversations.items() if conversation.is_interview]:
        sample = keys[:: -(-len(keys) // MAX_PLOTTED_INTERVIEWS)]
        turns = {experiment.utterances[key].id: summary.conversations[key].turns for key in sample}
        yield "turns", figures.plot_turns(turns)


def _save_figures(directory: Path, named_figures: NamedFigures, is_synthetic: bool) -> dict[str, str]:
    """Save each figure as SVG and PDF, and return the SVGs as data URIs: in an <img>, an SVG cannot run scripts."""
    directory.mkdir(exist_ok=True)
    images = {}
    logging.getLogger("fontTools").setLevel(logging.ERROR)
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the SVG's text
        for name, figure in named_figures:
            if is_synthetic:
                figure.suptitle("synthetic data", color=figures.ORANGE, fontsize=8, x=0.99, ha="right")
            svg_path = directory / f"{name}.svg"
            figure.savefig(svg_path, metadata={"Date": None})
            figure.set_layout_engine("none")
            figure.savefig(directory / f"{name}.pdf", metadata={"CreationDate": None})
            images[name] = "data:image/svg+xml;base64," + base64.b64encode(svg_path.read_bytes()).decode()
    return images
