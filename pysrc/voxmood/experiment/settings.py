"""The options of run.sh that define an experiment."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec

from voxmood.corpora.export import ExportOptions
from voxmood.data.turns import InterviewOptions
from voxmood.errors import UserError
from voxmood.formats.kaldi.tables import make_absolute
from voxmood.options import build_options, option
from voxmood.storage.serialization import join_arrays
from voxmood.vectors.kinds import parse_vector_paths

CorpusName = Literal["demo", "sheet", "kaldi", "avec2014", "avec2018", "daic_woz", "edaic", "emodb", "ravdess"]
EXPERIMENT_FILE = "experiment.json"
TARGETS_FILE = "targets.json"  # replaces EXPERIMENT_FILE in a directory with one experiment per target

# Each published corpus's default label column, and the scale of each column that has one.
_DEFAULT_TARGETS = {"demo": "score", "avec2014": "bdi", "avec2018": "level", "daic_woz": "phq8", "edaic": "phq8"}
_DEFAULT_TARGETS |= {"emodb": "emotion", "ravdess": "emotion"}
_DEFAULT_SCALES = {"bdi": "bdi2", "ymrs": "ymrs", "phq8": "phq8"}


@dataclass(frozen=True)
class Settings(InterviewOptions, ExportOptions):
    corpus: Annotated[CorpusName, option(", ".join(get_args(CorpusName)))] = "demo"
    source: Annotated[str, option("the sheet, Kaldi data directory or corpus directory")] = ""
    target: Annotated[str, option("the label column; a,b makes an experiment for each")] = ""
    task: Annotated[
        Literal["auto", "classify", "regress"], option("auto: numbers regress; text, or 0 and 1, classifies")
    ] = "auto"
    scale: Annotated[str, option("the score's range and classes, from conf/scales.yaml, such as phq9 or madrs")] = ""
    cutoff: Annotated[str, option("for screening: the lowest positive score, or the positive one of two classes")] = ""
    conf: Annotated[str, option("the systems to train (default: conf/default.yaml; demo: conf/networks.yaml)")] = ""
    exp: Annotated[str, option("the experiment directory (default: exp/CORPUS)")] = ""
    data: Annotated[str, option("the directory for lists and features (default: EXP/data)")] = ""
    folds: Annotated[int, option("cross-validate by speaker in this many folds", ge=2, le=200)] | None = None
    hold_out: Annotated[str, option("cross-validate by holding out each value of this column, such as site")] = ""
    folds_from: Annotated[str, option("another experiment on this corpus, whose folds and extractors to use")] = ""
    seed: Annotated[int, option("seed of folds and of training", ge=0, le=2**31)] = 0
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        option("cuda uses a GPU for i-vectors, networks and encoders; auto, for networks and encoders if there is one"),
    ] = "auto"
    background: Annotated[str, option("unlabelled speech for the UBM and T: a sheet, directory or data directory")] = ""
    confounds: Annotated[
        tuple[str, ...], option("columns, besides age, gender, site, device and interviewer, to try as baselines: a,b")
    ] = ()
    covariates: Annotated[tuple[str, ...], option("columns to predict from, alone and with speech: age,gender")] = ()
    arm: Annotated[str, option("the column of treatment arms, to compare; COLUMN=NAME also names the reference")] = ""
    systems: Annotated[tuple[str, ...], option("run only these systems or fusions: a,b")] = ()
    vectors: Annotated[
        tuple[str, ...], option("NAME=PATH: precomputed vectors, or an encoder's directory; may be repeated")
    ] = ()
    set: Annotated[tuple[str, ...], option("section.name.option=value: override the YAML; may be repeated")] = ()

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(name.strip() for name in self.target.split(",")))


@dataclass
class _SavedExperiment:
    settings: dict[str, Any]


def load_saved_settings(exp: Path) -> Settings | None:
    """Return the settings stored in the experiment directory `exp`, or None if they are missing or unreadable."""
    try:
        path = exp / (EXPERIMENT_FILE if (exp / EXPERIMENT_FILE).exists() else TARGETS_FILE)
        data = msgspec.json.decode(path.read_bytes(), type=_SavedExperiment).settings
    except OSError, msgspec.MsgspecError:
        return None
    try:
        return join_arrays(Settings, data, {})
    except msgspec.ValidationError as error:
        raise UserError(f"{path} has invalid settings ({error}). Upgrade voxmood, or give another --exp.") from None


def resolve_settings(given: Mapping[str, Any], resuming: bool = False) -> Settings:
    """Build settings from the `given` command-line options, with defaults filled in and absolute paths.

    Stored settings are the defaults if --exp is given or `resuming` (a later --stage), and no --corpus or --source is.
    """
    if "source" in given and "corpus" not in given:
        if not os.path.isfile(given["source"]):
            raise UserError(
                f"--source {given['source']} is not a file. Training needs ratings: give a sheet of them, with paths "
                "or with --audio. For a data directory or a published corpus, set --corpus, such as --corpus kaldi."
            )
        given = {**given, "corpus": "sheet"}
    settings = build_options(Settings, given, "command line")
    exp = make_absolute(settings.exp or f"exp/{settings.corpus}")
    saved = load_saved_settings(Path(exp))
    if saved and (resuming or "exp" in given) and "corpus" not in given:
        defaults = dataclasses.asdict(saved)
        if saved.data == os.path.join(saved.exp, "data"):
            del defaults["data"]  # it moves with the experiment
        if given.get("target", saved.target) != saved.target:
            del defaults["scale"], defaults["task"], defaults["cutoff"]
        if given.keys() & {"folds", "hold-out"}:
            del defaults["folds"], defaults["hold_out"]
        settings = build_options(Settings, defaults | dict(given), "command line")
    if (settings.corpus == "demo") == bool(settings.source):
        remedy = "Remove --source." if settings.source else "Give its path with --source."
        raise UserError(f"--corpus {settings.corpus}: {remedy}")
    if settings.folds and settings.hold_out:
        raise UserError("--folds and --hold-out are two ways to cross-validate. Give one of them.")
    target = ",".join(settings.targets) or _DEFAULT_TARGETS.get(settings.corpus, "")
    conf = settings.conf or ("conf/networks.yaml" if settings.corpus == "demo" else "conf/default.yaml")
    is_published = settings.corpus not in ("sheet", "kaldi")
    return dataclasses.replace(
        settings,
        source=settings.source and make_absolute(settings.source),
        target=target,
        scale=settings.scale or (_DEFAULT_SCALES.get(target, "") if is_published else ""),
        conf=conf,
        exp=exp,
        data=make_absolute(settings.data) if settings.data else os.path.join(exp, "data"),
        interviewer_voices=settings.interviewer_voices and make_absolute(settings.interviewer_voices),
        folds_from=settings.folds_from and make_absolute(settings.folds_from),
        background=settings.background and make_absolute(settings.background),
        vectors=tuple(f"{name}={path}" for name, path in parse_vector_paths(settings.vectors).items()),
    )


def to_arguments(settings: Settings) -> list[str]:
    """Return the command-line arguments that reproduce `settings`."""
    arguments = []
    for field in dataclasses.fields(settings):
        value, flag = getattr(settings, field.name), f"--{field.name.replace('_', '-')}"
        if field.name in ("set", "vectors"):
            arguments += [argument for assignment in value for argument in (flag, assignment)]
        elif field.name == "data" and value == f"{settings.exp}/data":
            continue
        elif value != field.default or field.name in ("corpus", "conf", "seed"):
            arguments += [flag, ",".join(value) if isinstance(value, tuple) else str(value)]
    return arguments
