"""`steps/NAME.sh --exp EXP`: one stage, for every fit of an experiment."""

import argparse
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from voxmood.commands.arguments import create_step_parser, get_given_options, parse_path, read_options
from voxmood.errors import UserError, format_path, print_message
from voxmood.jobs.targets import BuildTarget, JobOptions, Step
from voxmood.storage.digests import digest_file

if TYPE_CHECKING:
    from voxmood.stages.graph import StageGraph

STAGE_SCRIPTS = (
    *("make_mfcc", "train_ubm", "train_ivector_extractor", "extract_ivectors", "make_vectors"),
    *("train_nnets", "pool_chunks", "train_backends", "fuse", "evaluate"),
)


class ExperimentStage(Step):
    """Its imports are deferred, because the standalone steps import this module too."""

    stage: int
    experiment_digest: str

    @cached_property
    def _graph(self) -> StageGraph:
        from voxmood.experiment.experiment import load_experiment
        from voxmood.stages.graph import StageGraph

        return StageGraph(load_experiment(self.directory))

    def get_targets(self) -> list[BuildTarget]:
        return self._graph.get_grouped_targets(self.stage)

    def validate_inputs(self) -> None:
        from voxmood.stages.planning import check_unusable_fraction

        if self.stage > 1:
            check_unusable_fraction(self._graph)
            self._group_duplicates()  # stage 1 may have been interrupted just before doing this

    def check_unchanged(self) -> None:
        if _digest_experiment(self.directory) != self.experiment_digest:
            cause = f"another run changed {format_path(self.directory)} while this step ran"
            raise UserError(f"{cause}. Run the step again.")

    def finish_run(self) -> int:
        if self.stage == 1:
            from voxmood.stages.feature_store import report_failures
            from voxmood.stages.planning import check_unusable_fraction, write_fit_features

            for features in dict.fromkeys(self._graph.features.values()):
                report_failures(features.directory, len(self._graph.experiment.utterances))
            write_fit_features(self._graph)
            check_unusable_fraction(self._graph)
            self._group_duplicates()
        return 0

    def _group_duplicates(self) -> None:
        from voxmood.formats.kaldi.data_dir import read_data_dir
        from voxmood.stages.planning import find_unplanned_duplicates, plan_experiment, write_experiment

        if find_unplanned_duplicates(self._graph):
            settings, lists = self._graph.experiment.settings, self._graph.experiment.lists
            print_message("  Some rows share audio, so the folds are planned again to keep them together.")
            self._graph = plan_experiment(settings, read_data_dir(Path(settings.data) / "all"), lists)
            write_experiment(self._graph)
            self.experiment_digest = _digest_experiment(self.directory)


AnyStep = ExperimentStage


def parse_step(name: str, argv: list[str]) -> ExperimentStage:
    stage = parse_stage_arguments(name, argv)
    assert isinstance(stage, ExperimentStage)  # without positional arguments, --exp is required
    return stage


def parse_stage_arguments(
    name: str, argv: list[str], positionals: Sequence[str] = (), classes: Sequence[type] = (), skip: Sequence[str] = ()
) -> ExperimentStage | argparse.Namespace:
    """Return the stage of the script `name` if `argv` has --exp, or else the arguments of a standalone run.

    A standalone run takes `positionals`, returned as `paths`, and the fields of the options `classes` except `skip`.
    """
    parser = create_step_parser()
    parser.add_argument("paths", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--exp", metavar="EXP", help="run for every fit of this experiment, with its YAML's options")
    for cls in classes:
        parser.add_options(cls, skip)
    arguments = parser.parse_arguments(argv)
    if arguments.exp is None:
        if not positionals or len(arguments.paths) != len(positionals):
            raise UserError(f"expected {' '.join(positionals) or '--exp EXP'}. See --help.")
        return arguments
    if arguments.paths or vars(arguments).keys() - {"exp", "paths", *get_given_options(JobOptions, arguments)}:
        raise UserError("with --exp, the experiment's YAML gives the options. Remove the other arguments.")
    exp, job_options = parse_path(arguments.exp), read_options(JobOptions, arguments)
    return ExperimentStage(job_options, str(exp), STAGE_SCRIPTS.index(name) + 1, _digest_experiment(exp))


def _digest_experiment(exp: Path) -> str:
    return digest_file(exp / "experiment.json")
