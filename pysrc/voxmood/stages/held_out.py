"""Every system's held-out predictions, gathered over the fits as cases."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from voxmood.data.bags import Bag
from voxmood.data.labels import OutputType
from voxmood.data.turns import INTERVIEWER
from voxmood.errors import UserError
from voxmood.evaluation import baselines
from voxmood.evaluation.change import make_follow_up_cases
from voxmood.evaluation.metric_tables import ALL, LATER, SITE_PREFIX, SUBSET_TITLES, UNSEEN, Scope, group_by_site
from voxmood.evaluation.predictions import Case, make_cases
from voxmood.evaluation.summary import Sweep
from voxmood.experiment.experiment import Experiment, FitData
from voxmood.jobs.sharding import FAILED
from voxmood.stages.fit_targets import FitTargets
from voxmood.stages.fuse import FusionResult
from voxmood.stages.systems import SystemResult
from voxmood.training.specs import BASELINE, CHANGE, CONSTANT_BASELINES, FINAL
from voxmood.training.training_set import UnitPredictions


class HeldOutPredictions:
    """The cases of all `fits`. `seen` holds the keys of the held-out bags whose speaker or audio was trained on."""

    def __init__(
        self, experiment: Experiment, fits: Sequence[FitTargets], seen: set[str], is_model_constant: bool
    ) -> None:
        self._experiment, self._fits, self._seen = experiment, fits, seen
        self._is_model_constant = is_model_constant
        self.cases: dict[Scope, dict[str, list[Case]]] = defaultdict(lambda: defaultdict(list))
        self.output_types: dict[str, OutputType] = {}  # by system
        self.sweeps: list[Sweep] = []
        self.flags: dict[str, list[str]] = {}  # of `final`, by bag key
        has_interviews = any(conversation.is_interview for conversation in fits[-1].conversations.values())
        for fit in fits:
            systems = {name: target.load_result() for name, target in fit.systems.items()}
            if not has_interviews:
                systems.pop(BASELINE + INTERVIEWER, None)
            fused = fit.fusion.load_result()
            self._add_fit(fit, systems, fused)
            self._add_later_visits(fit.data, systems, fused)
        if not any(case.true_label is not None for systems in self.cases.values() for case in systems[FINAL]):
            raise UserError(f"no labelled held-out recording could be scored. The `{FAILED}` files give the reasons.")
        for scope, cases_by_system in list(self.cases.items()):
            if scope.subset == LATER:
                self.output_types |= dict.fromkeys(cases_by_system, "score")
            elif scope.subset == ALL:
                self._add_subsets(scope)
        order = {ALL: 1, UNSEEN: 2, LATER: 4}
        order |= {scope.subset: 3 for scope in self.cases if scope.subset.startswith(SITE_PREFIX)}
        self.cases = dict(sorted(self.cases.items(), key=lambda item: (item[0].set, order.get(item[0].subset, 0))))

    def _add_fit(self, fit: FitTargets, systems: Mapping[str, SystemResult], fused: FusionResult) -> None:
        all_bags, labels, data = self._experiment.bags, self._experiment.labels, fit.data
        searches = [(name, result.search_result) for name, result in systems.items()] + [(FINAL, fused.search_result)]
        self.sweeps += [
            Sweep(data.fit.name, name, score.description, score.metric, score.value, index == search.best_index)
            for name, search in searches
            for index, score in enumerate(search.candidate_scores)
        ]
        bags_by_set = {name: [all_bags[key] for key in keys] for name, keys in data.fit.held_out.items()}
        unit_flags = fit.compute_held_out_flags(fused)
        for bag in (bag for bags in bags_by_set.values() for bag in bags):
            self.flags[bag.key] = list(dict.fromkeys(flag for unit in bag.units for flag in unit_flags[unit.key]))
        parts = sorted({unit.part for bag in all_bags.values() for unit in bag.units} - {"", *SUBSET_TITLES})
        constant_baseline = CONSTANT_BASELINES[data.rating.predicts]
        for name, output_type, outputs, margin in _list_outputs(data, systems, fused):
            self.output_types[name], scales = output_type, fused.interval_scales.to_dict() if name == FINAL else None
            rule = fit.fit_screening_rule(outputs, output_type) if name in systems or name in fused.fusions else None
            is_constant = fused.fusions[name].is_constant if name in fused.fusions else name == constant_baseline
            is_constant |= name == FINAL and self._is_model_constant  # the folds' variation says nothing of that model
            for set_name, bags in bags_by_set.items():
                for part in [None, *parts]:
                    arguments = bags, outputs, labels, data.rating, output_type, part, margin, scales, rule
                    cases = make_cases(*arguments, is_cross_validated=set_name == "cv", is_constant=is_constant)
                    self.cases[Scope(set_name, part or ALL)][name] += cases

    def collect_out_of_fold_values(self) -> list[tuple[Bag, float]]:
        """Return the score of `final`, or its probability of the positive class, from models not fitted to the speaker.

        With a fixed split, the training bags have the predictions of the inner folds.
        """
        last_fit, condition = self._fits[-1], self._experiment.condition
        rating, scopes = last_fit.data.rating, [scope for scope in self.cases if scope.subset == ALL]
        cases = [case for scope in scopes for case in self.cases[scope][FINAL] if case.bag.key not in self._seen]
        if len(self._fits) == 1 and not last_fit.data.fit.chooses_on_dev:
            outputs = last_fit.fusion.load_result().predictions[FINAL].to_dict()
            cases += make_cases(last_fit.data.training.validation_bags, outputs, {}, rating, rating.predicts)
        if self._is_model_constant or not (rating.scale or condition):
            return []
        if condition and not rating.scale:
            return [
                (c.bag, sum(p for k, p in c.prediction.probabilities.items() if condition.is_met_by(k))) for c in cases
            ]
        return [(case.bag, case.prediction.score) for case in cases]

    def _add_later_visits(self, data: FitData, systems: Mapping[str, SystemResult], fused: FusionResult) -> None:
        """Add the follow-up cases of unseen speakers. For the others, `final` was trained on later ratings."""
        if not fused.follow_up:
            return
        predictions = {FINAL: fused.predictions[FINAL].to_dict()}
        predictions |= {CHANGE: systems[CHANGE].predictions.to_dict()} if CHANGE in systems else {}
        for set_name, keys in data.fit.held_out.items():
            bags = {key: data.experiment.bags[key] for key in keys if key not in self._seen}
            final_cases = [case for case in self.cases[Scope(set_name, ALL)][FINAL] if case.bag.key in bags]
            trajectories = data.build_trajectories(list(bags.values()), predictions)
            for name, cases in make_follow_up_cases(fused.follow_up, trajectories, final_cases, data.rating).items():
                self.cases[Scope(set_name, LATER)][name] += cases

    def _add_subsets(self, scope: Scope) -> None:
        """Add the cases of `scope` again for its unseen speakers and for each site."""
        experiment = self._experiment
        keys = {key for fit in experiment.fits for key in fit.held_out.get(scope.set, ())}
        subsets = {UNSEEN: keys - self._seen} if keys & self._seen else {}
        sites = group_by_site([experiment.bags[key] for key in sorted(keys)], experiment.utterances)
        subsets |= {subset: {bag.key for bag in bags} for subset, bags in sites.items()}
        for subset, subset_keys in subsets.items():
            self.cases[Scope(scope.set, subset)] = {
                name: [case for case in cases if case.bag.key in subset_keys]
                for name, cases in self.cases[scope].items()
            }


def _list_outputs(
    data: FitData, systems: Mapping[str, SystemResult], fused: FusionResult
) -> Iterator[tuple[str, OutputType, UnitPredictions, float | None]]:
    """Yield (name, output type, predictions, margin) in table order: `final`, systems, fusions, baselines."""
    predicts = data.rating.predicts
    trained = [(name, result.system.predicts, result.predictions.to_dict(), None) for name, result in systems.items()]
    yield FINAL, predicts, fused.predictions[FINAL].to_dict(), fused.margin
    yield from (row for row in trained if not row[0].startswith(BASELINE))
    for name, fusion in fused.fusions.items():
        if name != FINAL:
            yield name, fusion.predicts, fused.predictions[name].to_dict(), fusion.margin
    constant = baselines.predict_constant(data)
    yield CONSTANT_BASELINES[predicts], predicts, constant, baselines.compute_constant_margin(data)
    yield from (row for row in trained if row[0].startswith(BASELINE))
    if speaker_means := baselines.predict_speaker_means(data):
        yield BASELINE + "speaker", predicts, speaker_means, None
