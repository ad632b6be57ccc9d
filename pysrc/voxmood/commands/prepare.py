"""The scripts in local/: conversion of a corpus to a Kaldi data directory, and the tutorial's synthetic trial."""

from voxmood.commands.arguments import Parser, parse_path, read_options
from voxmood.corpora.export import ExportOptions
from voxmood.corpora.inputs import read_corpus
from voxmood.corpora.synthetic.demo import write_demo, write_trial
from voxmood.errors import format_path, print_message
from voxmood.formats.kaldi.data_dir import write_data_dir
from voxmood.formats.kaldi.tables import assign_keys
from voxmood.storage.directories import OwnedDirectory


def main(argv: list[str]) -> None:
    """Write the data directory of the corpus whose --corpus name is `argv[0]`."""
    corpus = argv[0]
    parser = Parser(f"Write the Kaldi data directory of a corpus of the kind '{corpus}'.")
    source_help = "the output directory of the demo's audio" if corpus == "demo" else "the corpus"
    parser.add_argument("source", metavar="SOURCE", help=source_help)
    parser.add_argument("data", metavar="DATA", help="the data directory to write")
    parser.add_options(ExportOptions)
    arguments = parser.parse_arguments(argv[1:])
    options = read_options(ExportOptions, arguments)
    source, data = parse_path(arguments.source), parse_path(arguments.data)
    if corpus == "demo":
        if not (source / "recordings.csv").exists():
            print_message("  Synthesising the demo corpus. Its voices and ratings are synthetic.")
            with OwnedDirectory(source, "demo").stage_files() as staging_directory:
                write_demo(staging_directory)
        corpus, source = "sheet", source / "recordings.csv"
    utterances = read_corpus(corpus, source, options.audio, options.columns)
    write_data_dir(data, assign_keys(utterances))
    speaker_count = len({row.speaker for row in utterances} - {""})
    print_message(f"  {format_path(data)}: {len(utterances)} utterances of {speaker_count} speakers.")


def make_demo_trial(argv: list[str]) -> None:
    parser = Parser("Write the synthetic trial of docs/tutorial.md.")
    parser.add_paths(out="OUT")
    out = parser.parse_arguments(argv).out
    with OwnedDirectory(out, "demo").stage_files() as staging_directory:
        write_trial(staging_directory)
    print_message(f"Wrote a trial in {format_path(out)}. Its voices and ratings are synthetic.")
