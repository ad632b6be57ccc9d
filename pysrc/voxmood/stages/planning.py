"""Planning an experiment, and writing it with each fit's sets as Kaldi data directories in fits/FIT/data/SET.

Stage 1 plans again if it finds rows that share audio.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from voxmood.corpora.export import NO_RECORDING
from voxmood.data.utterances import Utterance
from voxmood.errors import UserError
from voxmood.experiment.experiment import Experiment, FitData
from voxmood.experiment.settings import EXPERIMENT_FILE, Settings
from voxmood.experiment.setup import build_experiment
from voxmood.formats.kaldi.data_dir import LISTS_WRITER, format_data_dir
from voxmood.formats.kaldi.layout import encode_files, replace_tables
from voxmood.formats.kaldi.table_set import FEATURE_FILES, read_settings
from voxmood.formats.kaldi.tables import format_table, get_archive_path, read_table
from voxmood.jobs.sharding import FAILED
from voxmood.stages.feature_store import read_optional_table
from voxmood.stages.graph import StageGraph
from voxmood.storage.directories import OwnedDirectory

FITS_LIST = "fits/list"
_STRUCTURAL_COLUMNS = {"split", "bag", "part", "video", "turns", "patient", "visit"}
_KALDI_COLUMNS = {"kaldi_feats", "kaldi_vad", "kaldi_frame_shift"}


def plan_experiment(
    settings: Settings, utterances: Mapping[str, Utterance], lists: str = "", dry_run: bool = False
) -> StageGraph:
    graph = StageGraph(build_experiment(settings, utterances, lists=lists, dry_run=dry_run), dry_run=dry_run)
    if pairs := find_unplanned_duplicates(graph):
        experiment = build_experiment(settings, utterances, lists=lists, dry_run=dry_run, duplicate_pairs=pairs)
        return StageGraph(experiment, dry_run=dry_run)
    return graph


def find_unplanned_duplicates(graph: StageGraph) -> list[tuple[str, str]]:
    """Return the pairs of rows that share audio, if stage 1 has run and found a pair that the experiment lacks."""
    if graph.duplicates is None or graph.duplicates.get_stale_reason():
        return []
    pairs = graph.duplicates.read_pairs()
    return pairs if set(pairs) - set(graph.experiment.shared_audio) else []


def write_experiment(graph: StageGraph) -> None:
    experiment = graph.experiment
    names = "".join(f"{' '.join([fit.name, 'train', *fit.held_out])}\n" for fit in experiment.fits)
    files = {EXPERIMENT_FILE: msgspec.json.encode(experiment), FITS_LIST: names.encode()}
    paths = {experiment.directory / name: content for name, content in files.items()}
    if not all(path.is_file() and path.read_bytes() == content for path, content in paths.items()):
        owned = OwnedDirectory(experiment.directory, "experiment")
        owned.check_replaceable(files)
        owned.update_files({}, removed=owned.record.keys() & {FITS_LIST})  # rewritten last, so a kill is detected
        write_fit_lists(experiment)
        write_fit_features(graph)
        owned.replace_files(files)
    elif _has_missing_archives(experiment):  # another experiment on the same --data has recomputed the features
        write_fit_features(graph)


def _list_sets(experiment: Experiment) -> Iterator[tuple[Path, list[str]]]:
    """Yield the directory and the utterance keys of each set of each fit."""
    for fit in experiment.fits:
        for name, bags in {"train": fit.train, **fit.held_out}.items():
            keys = sorted(key for bag in bags for key in experiment.bags[bag].utterances)
            yield FitData(experiment, fit).directory / "data" / name, keys


def _has_missing_archives(experiment: Experiment) -> bool:
    """Return whether the last fit's feats.scp files name an archive that does not exist."""
    tables = FitData(experiment, experiment.fits[-1]).directory.glob("data/*/feats.scp")
    archives = {get_archive_path(specifier) for path in tables for specifier in read_table(path).values()}
    return not all(Path(archive).exists() for archive in archives)


def write_fit_lists(experiment: Experiment) -> None:
    """Write each set's lists, with only the columns that the experiment uses. Empty the sets of obsolete fits."""
    used = {experiment.settings.target, *experiment.config.confound_columns} | _STRUCTURAL_COLUMNS | _KALDI_COLUMNS
    rows = {
        key: dataclasses.replace(row, columns={name: cell for name, cell in row.columns.items() if name in used})
        for key, row in experiment.utterances.items()
    }
    sets = dict(_list_sets(experiment))
    for directory in sorted({*sets, *(experiment.directory / "fits").glob("*/data/*/")}):
        if directory in sets or OwnedDirectory(directory, LISTS_WRITER).record:
            files = format_data_dir({key: rows[key] for key in sets[directory]}) if directory in sets else {}
            replace_tables(directory, LISTS_WRITER, files, outdated=FEATURE_FILES)


def write_fit_features(graph: StageGraph) -> None:
    """Write each set's subset of the first front end's tables, if stage 1 is up to date. No archive is copied."""
    features = next(iter(graph.features.values()), None)
    if features is None or features.get_stale_reason():
        return
    settings = read_settings(features.directory)
    names = [name for name in FEATURE_FILES if name not in settings and (features.directory / name).exists()]
    tables = {name: read_table(features.directory / name) for name in names}
    for directory, keys in _list_sets(graph.experiment):
        texts = {name: format_table({key: rows[key] for key in keys if key in rows}) for name, rows in tables.items()}
        owned, files = OwnedDirectory(directory, "features"), encode_files(texts | settings)
        owned.back_up_unowned(files)  # such as those of steps/make_mfcc.sh, run on this set
        owned.replace_files(files)


def check_unusable_fraction(graph: StageGraph) -> None:
    """Raise `UserError` if the fraction of training bags without features exceeds the option `max_unusable`."""
    experiment = graph.experiment
    train = [key for key in experiment.fits[-1].train if experiment.utterances[key].problem != NO_RECORDING]
    max_unusable = experiment.config.general.max_unusable
    for features in graph.features.values():
        failed = {} if features.get_stale_reason() else read_optional_table(features.directory / FAILED)
        unusable = [key for key in train if all(row_key in failed for row_key in experiment.bags[key].utterances)]
        if len(unusable) > max_unusable * len(train):
            raise UserError(
                f"{len(unusable)} of {len(train)} training bags can't be used, such as "
                f"{experiment.utterances[unusable[0]].origin}: {failed[unusable[0]]}. "
                f"Fix those in {features.directory / FAILED}, or raise max_unusable from {max_unusable:g}."
            )
