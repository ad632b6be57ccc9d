"""steps/make_mfcc.sh, and the base classes of stages 1 to 4 when they run standalone on a Kaldi data directory."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from voxmood.analysis.cache import RowSet
from voxmood.analysis.front_end import Mfcc
from voxmood.analysis.options import FrontEnd
from voxmood.commands.arguments import parse_path, read_options
from voxmood.commands.experiment_stage import ExperimentStage, parse_stage_arguments
from voxmood.corpora.interviews import apply_interview_options
from voxmood.data.bags import Unit
from voxmood.data.turns import InterviewOptions
from voxmood.data.utterances import Utterance
from voxmood.errors import UserError, format_path, print_message
from voxmood.formats.kaldi.data_dir import read_data_dir
from voxmood.jobs.sharding import FAILED
from voxmood.jobs.targets import BuildTarget, ExternalInput, JobOptions, Step, read_stamp
from voxmood.stages.feature_store import FeatureStore, read_optional_table, report_failures
from voxmood.stages.make_mfcc import OPTIONAL_FILES, FeaturesTarget
from voxmood.storage.directories import get_digest_cache


class DataStep(Step):
    data: str

    def make_targets(self) -> Sequence[BuildTarget]:
        raise NotImplementedError

    @cached_property
    def _targets(self) -> Sequence[BuildTarget]:
        return self.make_targets()

    def get_targets(self) -> Sequence[BuildTarget]:
        return self._targets

    def validate_inputs(self) -> None:
        """Reject a directory that has another stage's output, which this step would delete."""
        for target in self.get_targets():
            if (stamp := read_stamp(target.directory)) and stamp.stage != target.stage:
                cause = f"{format_path(target.directory)} holds the output of stage {stamp.stage}"
                raise UserError(f"{cause}. Give another directory.")


class FeaturesStep(DataStep):
    """A step that reads the features in `data`, with each utterance as a unit."""

    @cached_property
    def _store(self) -> FeatureStore:
        return FeatureStore(Path(self.data))

    @cached_property
    def features(self) -> ExternalInput:
        return ExternalInput(self._store.directory, self._store.describe_contents)

    @cached_property
    def units(self) -> list[Unit]:
        keys = self._store.feats.keys() | read_optional_table(self._store.directory / "utt2spk").keys()
        return [Unit(key, "", (key,)) for key in sorted(keys)]

    def validate_inputs(self) -> None:
        directory = self._store.directory
        if not self._store.feats:
            raise UserError(f"{directory / 'feats.scp'} is empty. See {directory / FAILED} for the reasons.")
        if not self._store.vad:
            print_message(f"  {format_path(directory)} has no vad.scp, so every frame counts as speech.")
        super().validate_inputs()


class MakeMfcc(DataStep):
    front_end: FrontEnd

    @cached_property
    def _utterances(self) -> dict[str, Utterance]:
        rows = read_data_dir(self.directory, need_speakers=False)
        return apply_interview_options(rows, InterviewOptions(), auto="never")

    def make_targets(self) -> list[BuildTarget]:
        row_set = RowSet(self._utterances, get_digest_cache(self.directory))
        return [FeaturesTarget(self.directory, Mfcc(self.front_end), row_set, stage=1)]

    def validate_inputs(self) -> None:
        if not any(row.source for row in self._utterances.values()):
            raise UserError(f"{self.directory} lists no audio. Write wav.scp, with a line 'utterance path' for each.")
        super().validate_inputs()

    def begin_run(self) -> bool:
        (target,) = self.get_targets()
        target.owned_directory.back_up_unowned([*target.file_names, FAILED, *OPTIONAL_FILES])
        return True

    def finish_run(self) -> int:
        if report_failures(self.directory, len(self._utterances)) == len(self._utterances):
            raise UserError(f"no utterance of {self.directory} could be used.")
        return 0


AnyStep = MakeMfcc | ExperimentStage


def parse_step(name: str, argv: list[str]) -> AnyStep:
    from voxmood.experiment.conf_files import FrontEndSource

    arguments = parse_stage_arguments(name, argv, ["DATA"], [FrontEndSource])
    if isinstance(arguments, ExperimentStage):
        return arguments
    data, front_end = str(parse_path(arguments.paths[0])), read_options(FrontEndSource, arguments).read_front_end()
    return MakeMfcc(read_options(JobOptions, arguments), data, data, front_end)
