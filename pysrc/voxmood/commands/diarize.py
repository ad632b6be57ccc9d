"""steps/diarize.sh: each row's speaker turns, as an RTTM file, TextGrids and a sheet that can be scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np

from voxmood.analysis.cache import AnalysisFailure
from voxmood.analysis.diarization.diarizer import Diarization
from voxmood.analysis.diarization.speech_blocks import RATE
from voxmood.analysis.graph import Decoding, Node, RowAnalysis
from voxmood.audio.recording import copy_recording, is_plain_file
from voxmood.commands.arguments import create_step_parser, get_given_options, read_options
from voxmood.commands.rows_step import RowsStep, report_statuses
from voxmood.corpora.inputs import read_keyed_input
from voxmood.corpora.interviews import TURNS_COLUMN, apply_interview_options, get_rttm_name
from voxmood.data.turns import UNASSIGNED_ROLES, InterviewOptions, Turn
from voxmood.data.utterances import AudioSource, Utterance
from voxmood.errors import UnusableError, UserError, format_path, print_message
from voxmood.formats.spreadsheets import write_tsv
from voxmood.formats.turns.textgrid import format_textgrid, reserve_textgrid_path
from voxmood.jobs.targets import JobOptions
from voxmood.options import build_options
from voxmood.stages.analysis_targets import NodeTarget
from voxmood.storage.files import FileNameAllocator, write_text

_OK, _ONE_VOICE = "ok", "one voice"
_UNCLEAR_ROLES = "no sign of which voice is the patient; rename that tier of the TextGrid to patient"


@dataclass(frozen=True)
class _RowResult:
    status: str
    turns: tuple[Turn, ...] = ()
    seconds: float = 0  # the duration of the whole recording
    is_readable: bool = True


@dataclass(frozen=True)
class _RowDiarization(Node[_RowResult]):
    @property
    def inputs(self) -> Sequence[Node]:
        return Decoding(RATE), Diarization()

    def compute(self, analysis: RowAnalysis) -> _RowResult:
        analysis.get_segment(RATE)  # raises if the row's start or end is invalid
        turns = analysis[Diarization()].turns
        status = _ONE_VOICE if not turns else _UNCLEAR_ROLES if turns[0].role in UNASSIGNED_ROLES else _OK
        return _RowResult(status, turns, analysis[Decoding(RATE)].seconds)


class Diarize(RowsStep):
    options: InterviewOptions

    writer: ClassVar[str] = "turns"
    tables: ClassVar[tuple[str, ...]] = ("rttm", "recordings.tsv")

    def read_rows(self) -> dict[str, Utterance]:
        rows = read_keyed_input(Path(self.source))
        for row in rows.values():
            row.columns.pop(TURNS_COLUMN, None)
        if outputs := {(self.directory / name).resolve() for name in self.owned_directory.record if "audio/" in name}:
            for source in {row.source for row in rows.values() if row.source and not row.problem}:
                if not source.is_pipe and (path := Path(source.location)).resolve() in outputs:
                    cause = f"{format_path(path)} is an input, and this step would delete it"
                    raise UserError(f"{cause}. Give another OUT.")
        return apply_interview_options(rows, self.options)

    @cached_property
    def target(self) -> NodeTarget[_RowResult]:
        return NodeTarget(self.private_directory, _RowDiarization(), self.row_set)

    def finish_run(self) -> int:
        results = {key: self._load_result(key) for key in self.rows}
        with self.owned_directory.stage_files() as staging_directory:
            textgrids = _allocate_textgrids(self.rows, results)
            paths = _export_audio(staging_directory, self.rows, results, textgrids)
            _write_turns(staging_directory, self.rows, results, textgrids, paths)
            outputs = "audio/, rttm" if (staging_directory / "audio").exists() else "rttm"
        statuses = [result.status for result in results.values()]
        exit_status = report_statuses(statuses, (_OK, _ONE_VOICE), "Diarised")
        if _ONE_VOICE in statuses:
            print_message(f"  {statuses.count(_ONE_VOICE)} have one voice, and so no turns.")
        print_message(f"Wrote {outputs}, textgrids/ and recordings.tsv in {format_path(self.directory)}.")
        return exit_status

    def _load_result(self, key: str) -> _RowResult:
        if isinstance(result := self.target.cache.load_result(key), AnalysisFailure):
            return _RowResult(" ".join(result.reason.split()), is_readable=not result.is_unreadable)
        return result


AnyStep = Diarize


def parse_step(name: str, argv: list[str]) -> Diarize:
    parser, defaults = create_step_parser(), {"interview": "true"}
    parser.add_paths(source="INPUT", out="OUT")
    parser.add_options(InterviewOptions, skip=["patient"], defaults=defaults)
    arguments = parser.parse_arguments(argv)
    options = build_options(InterviewOptions, defaults | get_given_options(InterviewOptions, arguments), "command line")
    return Diarize(read_options(JobOptions, arguments), str(arguments.out), str(arguments.source), options)


def _allocate_textgrids(rows: Mapping[str, Utterance], results: Mapping[str, _RowResult]) -> dict[str, str]:
    """Return a relative TextGrid path for every row, first for those with turns. Without a file, the id is its stem."""
    names, textgrids = FileNameAllocator(), {}
    for key in sorted(rows, key=lambda key: not results[key].turns):
        row = rows[key]
        has_file = row.source and is_plain_file(row.source)
        textgrids[key] = reserve_textgrid_path(row if has_file else replace(row, source=None), names)
    return textgrids


def _export_audio(
    directory: Path, rows: Mapping[str, Utterance], results: dict[str, _RowResult], textgrids: Mapping[str, str]
) -> dict[str, str]:
    """Return the sheet's `path` cell of each row that has one. If a copy fails, store the error in `results`.

    A sheet never runs a command and Praat opens only files, so each pipe or archive entry is copied once to
    `directory`/audio, with the stem of its first TextGrid. A row with a `problem` gets no path, since the sheet would
    otherwise present it as valid.
    """
    stems: dict[AudioSource, str] = {}

    @cache
    def copy_source(source: AudioSource) -> Path | UnusableError:
        try:
            return copy_recording(source, directory / "audio", stems[source])
        except UnusableError as error:
            return error

    paths = {}
    for key, textgrid in textgrids.items():
        if (source := rows[key].source) is None or rows[key].problem:
            continue
        if is_plain_file(source):
            paths[key] = source.location
        elif results[key].is_readable:
            stems.setdefault(source, Path(textgrid).stem)
            if isinstance(outcome := copy_source(source), Path):
                paths[key] = str(outcome.relative_to(directory))
            else:
                results[key] = _RowResult(str(outcome), is_readable=False)
    return paths


def _write_turns(
    directory: Path,
    rows: Mapping[str, Utterance],
    results: Mapping[str, _RowResult],
    textgrids: Mapping[str, str],
    paths: Mapping[str, str],
) -> None:
    """Write rttm, recordings.tsv, and the TextGrid of each row that has turns."""
    columns = list(dict.fromkeys(name for row in rows.values() for name in row.columns if name != "status"))
    rttm_lines, sheet_rows = [], []
    for key, row in rows.items():
        turns, textgrid = results[key].turns, None
        for start, end, role in turns:
            rttm_lines += [f"SPEAKER {get_rttm_name(row)} 1 {start:.2f} {end - start:.2f} <NA> <NA> {role} <NA> <NA>\n"]
        if turns:
            textgrid, roles = textgrids[key], sorted({turn.role for turn in turns})
            tiers = {role: [turn for turn in turns if turn.role == role] for role in roles}
            write_text(directory / textgrid, format_textgrid(tiers, results[key].seconds))
        # `write_tsv` rounds floats, which would move a segment's boundaries.
        span = [np.format_float_positional(seconds, trim="-") if seconds else None for seconds in (row.start, row.end)]
        cells = [row.id, paths.get(key), row.speaker, *span, row.channel, textgrid, results[key].status]
        sheet_rows.append([*cells, *map(row.columns.get, columns)])
    write_text(directory / "rttm", "".join(rttm_lines))
    header = ["id", "path", "speaker", "start", "end", "channel", TURNS_COLUMN, "status", *columns]
    write_tsv(directory / "recordings.tsv", header, sheet_rows)
