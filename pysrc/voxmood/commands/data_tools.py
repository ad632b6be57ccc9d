"""The commands behind the data directory scripts in utils/. Each function's docstring is its script's help text."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from voxmood.commands.arguments import Parser
from voxmood.errors import UserError
from voxmood.formats.kaldi import table_set
from voxmood.formats.kaldi.data_dir import parse_wav_entry
from voxmood.formats.kaldi.layout import Tables, format_tables, group_by_speaker, list_tables, parse_segment
from voxmood.formats.kaldi.table_set import read_settings, select_utterances, summarise_keys, write_copy
from voxmood.formats.kaldi.tables import split_specifier, unquote_value, write_table
from voxmood.storage.directories import BACKUP_DIRECTORY, prepare_backup_path
from voxmood.storage.files import read_text, write_bytes, write_text


def combine_data(argv: list[str]) -> None:
    """Combine Kaldi data directories into DEST. Features are kept if all have them, from the same front end."""
    parser = Parser(combine_data.__doc__)
    parser.add_argument("destination", metavar="DEST", type=Path)
    parser.add_argument("sources", metavar="DATA", type=Path, nargs="+")
    arguments = parser.parse_arguments(argv)
    destination, sources = arguments.destination, arguments.sources
    if destination.resolve() in {source.resolve() for source in sources}:
        raise UserError(f"{destination} is one of the input directories. Choose another DEST.")
    tables, settings = table_set.combine_tables({source: table_set.read_valid_tables(source) for source in sources})
    write_copy(destination, tables, settings)
    print(f"{destination}: {_format_counts(tables['utt2spk'])}")


def fix_data_dir(argv: list[str]) -> None:
    """Sort a Kaldi data directory's tables, regenerate spk2utt, and drop incomplete utterances.

    The original tables are saved in DATA/.backup, and the dropped utterances are listed in DATA/.backup/dropped.
    """
    parser = Parser(fix_data_dir.__doc__)
    parser.add_argument("directory", metavar="DATA", type=Path)
    directory = parser.parse_arguments(argv).directory
    result = table_set.validate_tables(directory)
    failed = result.tables.get("failed", {})
    kept = [key for key in result.tables["utt2spk"] if key not in failed]
    errors = [*result.format_errors, *result.data_errors]
    if failed:
        errors.append(f"feature extraction failed for {summarise_keys(failed)}")
    if not kept:
        cause = errors[-1] if errors else "utt2spk is empty"
        raise UserError(f"{directory}: no utterance would remain, so nothing was changed: {cause}. Correct that.")
    if not errors:
        print(f"{directory}: nothing to fix; kept all {len(kept)} utterances")
        return

    dropped = result.dropped | failed
    for name in list_tables(directory):
        write_bytes(prepare_backup_path(directory, name), (directory / name).read_bytes())
    write_table(prepare_backup_path(directory, "dropped"), dropped)
    for name, text in format_tables(select_utterances(result.tables, kept)).items():
        if not (directory / name).is_file() or (directory / name).read_bytes() != text.encode():
            write_text(directory / name, text)
    for error in errors:
        print(f"{directory}: {'fixed' if error in result.format_errors else 'dropped'}: {error}")
    total_count, backup_directory = len(kept) + len(dropped), directory / BACKUP_DIRECTORY
    print(f"{directory}: kept {len(kept)} of {total_count} utterances; the old tables are in {backup_directory}")


def split_data(argv: list[str]) -> None:
    """Split a Kaldi data directory by speaker into DATA/splitN/1 to DATA/splitN/N."""
    parser = Parser(split_data.__doc__)
    parser.add_argument("directory", metavar="DATA", type=Path)
    parser.add_argument("part_count", metavar="N", type=int)
    parser.add_argument("--per-utt", action="store_true", help="split by utterance, not by speaker; writes splitNutt")
    arguments = parser.parse_arguments(argv)
    directory, part_count = arguments.directory, arguments.part_count
    tables, settings = table_set.read_valid_tables(directory), read_settings(directory)
    if arguments.per_utt:
        groups, unit = [[key] for key in sorted(tables["utt2spk"])], "utterances"
    else:
        groups, unit = list(group_by_speaker(tables["utt2spk"]).values()), "speakers"
    if not 1 <= part_count <= len(groups):
        raise UserError(f"{directory} has {len(groups)} {unit}, so N cannot be {part_count}. Give 1 to {len(groups)}.")
    output_directory = directory / f"split{part_count}{'utt' if arguments.per_utt else ''}"
    for part_number, keys in enumerate(table_set.partition_groups(groups, part_count), start=1):
        write_copy(output_directory / str(part_number), select_utterances(tables, keys), settings)
    print(f"{output_directory}: {len(groups)} {unit} in {part_count} parts")


def subset_data_dir(argv: list[str]) -> None:
    """Copy a subset of a Kaldi data directory: N evenly spaced utterances, or the listed speakers or utterances."""
    usage = "%(prog)s DATA N DEST | %(prog)s (--spk-list | --utt-list) FILE DATA DEST"
    parser = Parser(subset_data_dir.__doc__, usage)
    parser.add_argument("operands", nargs="*", metavar="DATA [N] DEST")
    parser.add_argument("--spk-list", type=Path, metavar="FILE", help="speakers to keep, one per line")
    parser.add_argument("--utt-list", type=Path, metavar="FILE", help="utterances to keep, one per line")
    arguments = parser.parse_arguments(argv)
    operands, speaker_list, utterance_list = arguments.operands, arguments.spk_list, arguments.utt_list
    if len(operands) < 2 or len(operands) + bool(speaker_list) + bool(utterance_list) != 3:
        parser.error("give DATA and DEST, with one of N, --spk-list and --utt-list")
    directory, destination = Path(operands[0]), Path(operands[-1])
    if directory.resolve() == destination.resolve():
        raise UserError(f"{destination} is the input directory. Choose another DEST.")
    tables = table_set.read_valid_tables(directory)
    keys = sorted(tables["utt2spk"])
    if speaker_list:
        selected = _read_selection(speaker_list, tables["utt2spk"], tables.get("utt2.speaker", {}), directory)
    elif utterance_list:
        selected = _read_selection(utterance_list, {key: key for key in keys}, tables.get("utt2.id", {}), directory)
    elif operands[1].isdecimal() and 1 <= (count := int(operands[1])) <= len(keys):
        selected = [keys[(2 * index + 1) * len(keys) // (2 * count)] for index in range(count)]
    else:
        raise UserError(f"{directory} has {len(keys)} utterances, so N cannot be {operands[1]}. Give 1 to {len(keys)}.")
    write_copy(destination, select_utterances(tables, selected), read_settings(directory))
    print(f"{destination}: {len(selected)} of {len(keys)} utterances")


def _read_selection(path: Path, kaldi_names: dict[str, str], user_names: dict[str, str], directory: Path) -> list[str]:
    """Return the utterance keys selected by `path`. A line is in `user_names`, or starts with one of `kaldi_names`."""
    lookup = {name: name for name in kaldi_names.values()}
    lookup |= {unquote_value(name): kaldi_names[key] for key, name in user_names.items()}
    lines = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    requested = {line: lookup.get(line) or lookup.get(line.split()[0]) for line in lines}
    if unknown := [line for line, name in requested.items() if name is None]:
        raise UserError(f"{path} lists {summarise_keys(unknown)}, which {directory} does not have. Correct the list.")
    if not (requested_names := set(requested.values())):
        raise UserError(f"{path} is empty. Write one name per line.")
    return [key for key, name in kaldi_names.items() if name in requested_names]


def validate_data_dir(argv: list[str]) -> int:
    """Report every error in a Kaldi data directory, with its remedy. The exit status is 1 if there are errors."""
    parser = Parser(validate_data_dir.__doc__)
    parser.add_argument("directory", metavar="DATA", type=Path)
    parser.add_argument("--no-wav", action="store_true", help="do not check that the audio files exist")
    parser.add_argument("--no-feats", action="store_true", help="do not check that features are complete")
    parser.add_argument("--no-text", action="store_true", help="no effect: transcripts are never required")
    arguments = parser.parse_arguments(argv)
    result = table_set.validate_tables(arguments.directory, check_features=not arguments.no_feats)
    errors = [f"{error}. Run utils/fix_data_dir.sh to fix it." for error in result.format_errors]
    errors += [f"{error}. Correct it, or run utils/fix_data_dir.sh to drop it." for error in result.data_errors]
    if not result.tables["utt2spk"]:
        errors.append("no utterance is complete. Give the tables the same keys.")
    feature_tables = [] if arguments.no_feats else ["feats.scp", "vad.scp"]
    for name in feature_tables if arguments.no_wav else ["wav.scp", *feature_tables]:
        if missing := _find_missing_files(result.tables.get(name, {})):
            remedy = "Correct the paths; relative paths start from the working directory."
            errors.append(f"{name} refers to files that do not exist: {summarise_keys(missing)}. {remedy}")
    for message in errors + [f"warning: {warning}" for warning in _collect_warnings(result.tables)]:
        print(f"{arguments.directory}: {message}", file=sys.stderr)
    if not errors:
        print(f"{arguments.directory} is valid: {_format_counts(result.tables['utt2spk'])}")
    return 1 if errors else 0


def _format_counts(utt2spk: dict[str, str]) -> str:
    return f"{len(utt2spk)} utterances of {len(set(utt2spk.values()))} speakers"


def _find_missing_files(scp: dict[str, str]) -> list[str]:
    specifiers = [unquote_value(parse_wav_entry(value).audio) for value in scp.values()]
    specifiers_by_path = {split_specifier(specifier)[0]: specifier for specifier in specifiers}
    return [
        path
        for path, specifier in specifiers_by_path.items()
        if not (path.endswith("|") or any(os.path.exists(os.path.expanduser(name)) for name in (path, specifier)))
    ]


def _collect_warnings(tables: Tables) -> Iterator[str]:
    speakers = [tables["utt2spk"][key] for key in sorted(tables["utt2spk"])]
    if speakers != sorted(speakers):
        yield (
            "sorted by utterance, utt2spk is not sorted by speaker. voxmood accepts that; "
            "for Kaldi's scripts, start each utterance's key with 'speaker-'."
        )
    segments = tables.get("segments", {})
    if keys := [key for key, value in segments.items() if parse_segment(value).end is None or len(value.split()) > 3]:
        yield (
            f"segments has the end -1 or a channel for {summarise_keys(keys)}. "
            "voxmood and extract-segments accept that; Kaldi's validator does not."
        )
    if failed := tables.get("failed"):
        yield f"feature extraction failed for {summarise_keys(failed)}; see 'failed'. utils/fix_data_dir.sh drops them."
