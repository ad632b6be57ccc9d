"""Errors caused by user input, which are printed without a traceback, and helpers for user-facing messages."""

import difflib
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path


class UserError(Exception):
    """Invalid input. The message names the file, the cause and the remedy."""


class UnusableError(UserError):
    """One recording cannot be analysed. The message is the reason; the rest of the batch continues."""


class StoppedError(UserError):
    """A signal interrupted a task. The recording is not marked as failed, so a rerun repeats the task."""


def describe_error(error: UserError | OSError) -> str:
    if isinstance(error, UserError):
        return str(error)
    prefix = f"{error.filename}: " if error.filename else ""
    return f"{prefix}{error.strerror or error}. Check the path, its permissions and the free space."


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `name`, or lists `valid_names` if none is close."""
    names = list(valid_names)
    if matches := difflib.get_close_matches(name, names, n=1, cutoff=0.6):
        return f"Did you mean '{matches[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "None is defined."


def print_message(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def format_path(path: Path) -> str:
    """Return `path` as text, relative to the working directory if it is inside it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def format_count(count: int, noun: str) -> str:
    """Return `count` and the regular `noun`, as in "1 speaker" or "2 speakers"."""
    return f"{count} {noun}{'s' * (count != 1)}"


def join_phrases(phrases: Sequence[str]) -> str:
    """Return the non-empty `phrases` as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
