"""steps/export_features.sh: the named measures of each row, with no model."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar

from voxmood.analysis.cache import AnalysisFailure
from voxmood.commands.arguments import create_step_parser, read_options
from voxmood.commands.rows_step import RowsStep, report_statuses
from voxmood.corpora.inputs import read_keyed_input
from voxmood.corpora.interviews import apply_interview_options
from voxmood.data.turns import InterviewOptions
from voxmood.data.utterances import Utterance
from voxmood.errors import format_path, print_message
from voxmood.jobs.targets import JobOptions
from voxmood.options import option
from voxmood.stages.analysis_targets import NodeTarget
from voxmood.vectors.named_measures import RowMeasures
from voxmood.vectors.praat import import_parselmouth


@dataclass(frozen=True)
class FeatureOptions(InterviewOptions):
    praat: Annotated[bool, option("add jitter, shimmer, HNR, CPPS and formants, from Praat; far slower")] = False


class ExportFeatures(RowsStep):
    options: FeatureOptions

    writer: ClassVar[str] = "measures"
    tables: ClassVar[tuple[str, ...]] = ("features.tsv", "dictionary.tsv")

    def read_rows(self) -> dict[str, Utterance]:
        return apply_interview_options(read_keyed_input(Path(self.source)), self.options)

    @cached_property
    def target(self) -> NodeTarget[list[float]]:
        return NodeTarget(self.private_directory, RowMeasures(self.options.praat), self.row_set)

    def finish_run(self) -> int:
        results = [(row, self.target.cache.load_result(key)) for key, row in self.rows.items()]
        with self.owned_directory.stage_files() as staging_directory:
            RowMeasures(self.options.praat).write_tables(staging_directory, results)
        statuses = [result.reason if isinstance(result, AnalysisFailure) else "ok" for _, result in results]
        exit_status = report_statuses(statuses, ["ok"], "Measured")
        print_message(f"Wrote features.tsv and dictionary.tsv in {format_path(self.directory)}.")
        return exit_status


AnyStep = ExportFeatures


def parse_step(name: str, argv: list[str]) -> ExportFeatures:
    parser = create_step_parser()
    parser.add_paths(source="INPUT", out="OUT")
    parser.add_options(FeatureOptions)
    arguments = parser.parse_arguments(argv)
    if (options := read_options(FeatureOptions, arguments)).praat:
        import_parselmouth()
    return ExportFeatures(read_options(JobOptions, arguments), str(arguments.out), str(arguments.source), options)
