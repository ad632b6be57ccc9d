"""steps/score.sh: a model's predictions for any input, with optional timelines, explanations and measures."""

from functools import cached_property
from pathlib import Path
from typing import ClassVar

from voxmood.commands.arguments import create_step_parser, parse_path, read_options
from voxmood.commands.rows_step import RowsStep, get_exit_status
from voxmood.data.columns import normalise_column
from voxmood.data.labels import MissingCodeError
from voxmood.data.utterances import Utterance
from voxmood.errors import format_path, print_message
from voxmood.jobs.targets import JobOptions
from voxmood.scoring.batch import ScoreOptions, ScoresTarget, get_screening_rule, load_scorer, read_scoring_input
from voxmood.vectors.named_measures import RowMeasures


class Score(RowsStep):
    model: str
    options: ScoreOptions
    checksum: str  # of the model

    writer: ClassVar[str] = "scores"
    tables: ClassVar[tuple[str, ...]] = ("scores.tsv",)

    @cached_property
    def target(self) -> ScoresTarget:
        return ScoresTarget(self.private_directory, self.row_set, Path(self.model), self.checksum, self.options)

    def read_rows(self) -> dict[str, Utterance]:
        scorer = load_scorer(Path(self.model), self.options)[0]
        get_screening_rule(scorer.model, scorer.system, self.options.cutoff)  # validates --cutoff
        return read_scoring_input(Path(self.source), scorer, self.options)

    def finish_run(self) -> int:
        from voxmood.scoring.tables import ScoredCorpus
        from voxmood.scoring.timelines import write_timelines

        scorer, scores = self.target.load_scorer(), self.target.load_summaries()[0]
        model, system = scorer.model, scorer.system
        label_column = normalise_column(self.options.target or model.rating.name)
        rule = get_screening_rule(model, system, self.options.cutoff)
        corpus = ScoredCorpus(model, system, self.rows, scores, label_column, rule, scorer.training_audio)
        with self.owned_directory.stage_files() as staging_directory:
            written = corpus.write_tables(staging_directory)
            if self.options.timeline:
                written.append("timeline.tsv")
                if write_timelines(self.target, staging_directory, model):
                    written.append("textgrids/")
                else:
                    print_message(f"The timeline is empty: {system} reads more than audio, or nothing was scored.")
            if self.options.explain:
                from voxmood.scoring.explanations import write_explanations

                write_explanations(staging_directory, corpus)
                written.append("explanations/")
            if self.options.features:
                measures = {
                    key: row_measures
                    for unit in self.target.units.values()
                    for key, row_measures in zip(unit.utterances, scores[unit.key].details.rows, strict=True)
                }
                RowMeasures().write_tables(staging_directory, ((row, measures[key]) for key, row in self.rows.items()))
                written.append("features.tsv")
            written += corpus.report_metrics(staging_directory)

        print_message("\n".join(corpus.format_summary()))
        if model.synthetic:
            print_message("This model was trained on the synthetic demo: its scores do not apply to real speech.")
        print_message(f"Wrote {', '.join(written)} in {format_path(self.directory)}.")
        if isinstance(error := corpus.labels_or_error, MissingCodeError):
            raise error
        return get_exit_status(corpus.scored_count, len(self.rows))


AnyStep = Score


def parse_step(name: str, argv: list[str]) -> Score:
    parser = create_step_parser()
    parser.add_argument("model", metavar="MODEL", type=parse_path, help="a model folder, such as exp/demo/model")
    parser.add_argument("source", metavar="INPUT", type=parse_path)
    parser.add_argument("out", metavar="OUT", type=parse_path, help="the output directory")
    parser.add_options(ScoreOptions)
    arguments = parser.parse_arguments(argv)
    options = read_options(ScoreOptions, arguments)
    checksum = load_scorer(arguments.model, options)[1]
    paths = str(arguments.out), str(arguments.source), str(arguments.model)
    return Score(read_options(JobOptions, arguments), *paths, options, checksum)
