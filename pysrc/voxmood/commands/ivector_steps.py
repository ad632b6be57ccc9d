"""steps/train_ubm.sh, train_ivector_extractor.sh, extract_ivectors.sh and export_extractor.sh."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from voxmood.analysis.options import FrameOptions
from voxmood.commands.arguments import create_script_parser, get_given_options, parse_path, read_options
from voxmood.commands.experiment_stage import ExperimentStage, parse_stage_arguments
from voxmood.commands.make_mfcc import FeaturesStep
from voxmood.ivector import extractor
from voxmood.ivector.extractor import read_extractor_window, resolve_frame_options
from voxmood.ivector.options import DeviceOptions, ExtractorOptions, SeedOptions, UbmOptions
from voxmood.jobs.targets import BuildTarget, JobOptions
from voxmood.options import option
from voxmood.stages.extract_ivectors import IvectorsTarget, reference_extractor, reference_ubm
from voxmood.stages.feature_store import report_failures
from voxmood.stages.train_ivector_extractor import ExtractorTarget, StatisticsTarget
from voxmood.stages.train_ubm import UbmTarget
from voxmood.storage.directories import OwnedDirectory


@dataclass(frozen=True)
class WindowOptions:
    windows: Annotated[bool, option("also write window_ivector.scp: a matrix with a row for each window")] = False


class IvectorStep(FeaturesStep):
    frames: FrameOptions
    device: str

    def make_statistics_target(self, parent: Path, ubm_directory: str, window: float) -> StatisticsTarget:
        ubm = reference_ubm(Path(ubm_directory))
        return StatisticsTarget(parent / "stats", self.features, ubm, self.frames, self.units, window, self.device)


class TrainUbm(IvectorStep):
    options: UbmOptions
    seed: int

    def make_targets(self) -> list[BuildTarget]:
        inputs = self.features, self.units, self.frames
        return [UbmTarget(self.directory, *inputs, self.options, self.seed, device=self.device)]


class TrainExtractor(IvectorStep):
    ubm: str
    options: ExtractorOptions
    seed: int

    def make_targets(self) -> list[BuildTarget]:
        statistics = self.make_statistics_target(self.directory, self.ubm, self.options.window)
        target = ExtractorTarget(self.directory, statistics, self.units, self.options, self.seed, device=self.device)
        return [statistics, target]

    def finish_run(self) -> int:
        report_failures(self.directory / "stats", len(self.units))
        return 0


class ExtractIvectors(IvectorStep):
    extractor: str
    window: float
    per_window: bool
    reuses_statistics: bool = False  # DATA is the extractor's training data, so EXTRACTOR_DIR has its statistics

    def make_targets(self) -> list[BuildTarget]:
        model = Path(self.extractor)
        parent = model if self.reuses_statistics else self.directory
        statistics = self.make_statistics_target(parent, self.extractor, self.window)
        ivectors = IvectorsTarget(self.directory, statistics, reference_extractor(model), self.per_window, self.device)
        return [ivectors] if self.reuses_statistics else [statistics, ivectors]

    def finish_run(self) -> int:
        report_failures(self.directory, len(self.units))
        return 0


AnyStep = TrainUbm | TrainExtractor | ExtractIvectors | ExperimentStage

_STANDALONE_ARGUMENTS: dict[str, tuple[list[str], list[type]]] = {  # by script: positionals, and option classes
    "train_ubm": (["DATA", "NUM_GAUSS", "UBM_DIR"], [UbmOptions, FrameOptions, SeedOptions]),
    "train_ivector_extractor": (["UBM_DIR", "DATA", "EXTRACTOR_DIR"], [ExtractorOptions, SeedOptions, FrameOptions]),
    "extract_ivectors": (["EXTRACTOR_DIR", "DATA", "OUT_DIR"], [WindowOptions, FrameOptions]),
}


def parse_step(name: str, argv: list[str]) -> AnyStep:
    positionals, classes = _STANDALONE_ARGUMENTS[name]
    arguments = parse_stage_arguments(name, argv, positionals, [*classes, DeviceOptions], skip=["num_gauss"])
    if isinstance(arguments, ExperimentStage):
        return arguments
    job_options, out = read_options(JobOptions, arguments), str(parse_path(arguments.paths[2]))
    seed, device = read_options(SeedOptions, arguments).seed, read_options(DeviceOptions, arguments).device
    if name == "train_ubm":
        data, arguments.num_gauss = str(parse_path(arguments.paths[0])), arguments.paths[1]
        frames = read_options(FrameOptions, arguments)
        return TrainUbm(job_options, out, data, frames, device, read_options(UbmOptions, arguments), seed)

    model, data = parse_path(arguments.paths[0]), str(parse_path(arguments.paths[1]))  # the UBM, or the extractor
    if name == "train_ivector_extractor":
        frames = resolve_frame_options(model, get_given_options(FrameOptions, arguments))
        options = read_options(ExtractorOptions, arguments)
        return TrainExtractor(job_options, out, data, frames, device, str(model), options, seed)

    window, per_window = read_extractor_window(model), read_options(WindowOptions, arguments).windows
    frames = resolve_frame_options(model, get_given_options(FrameOptions, arguments))
    step = ExtractIvectors(job_options, out, data, frames, device, str(model), window, per_window)
    step.reuses_statistics = not step.make_statistics_target(model, step.extractor, window).get_stale_reason()
    return step


def export_extractor(argv: list[str]) -> None:
    parser = create_script_parser()
    parser.add_paths(extractor="EXTRACTOR_DIR", out="OUT_DIR")
    arguments = parser.parse_arguments(argv)
    model = extractor.load_extractor(arguments.extractor, resolve_frame_options(arguments.extractor, {}))
    with OwnedDirectory(arguments.out, "export").stage_files() as staging_directory:
        extractor.write_kaldi_extractor(staging_directory, model)
    print(f"Wrote {arguments.out / 'final.ie'}.")
