"""Kaldi-style command lines: `--name value` options, usage when there are no arguments, and one-line errors."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn, get_args

from voxmood.errors import UserError, suggest_name
from voxmood.formats.kaldi.tables import make_absolute
from voxmood.jobs.targets import JobOptions
from voxmood.options import BOOLEANS, build_options, get_option_fields

_ASSIGNMENT_OPTIONS = ("set", "vectors")  # repeated once for each NAME=VALUE, since a value may contain commas


def get_script_name() -> str:
    return os.environ.get("VOXMOOD_SCRIPT", "voxmood")


class _StoreOnce(argparse.Action):
    """Rejects two different values of one option. argparse would silently keep the last."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if (previous := getattr(namespace, self.dest, value)) != value:
            cause = f"{flag} is given twice, as '{previous}' and '{value}'"
            raise UserError(f"{cause}. Give one, and run again for the other.")
        setattr(namespace, self.dest, value)


class _AddToList(argparse.Action):
    """Treats `--confounds a --confounds b` as `--confounds a,b`."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, ",".join(filter(None, [getattr(namespace, self.dest, ""), value])))


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None, usage: str | None = None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(get_script_name(), usage, description, formatter_class=formatter, allow_abbrev=False)
        self._switches: dict[str, set[str]] = {}  # by flag: the values that it accepts; with none, it means true

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message.rstrip('.')}. See {self.prog} --help.")

    def add_paths(self, **metavars: str) -> None:
        """Add a positional argument for each name in `metavars`, which is parsed as an absolute path."""
        for name, metavar in metavars.items():
            self.add_argument(name, metavar=metavar, type=parse_path)

    def add_options(
        self, cls: type, skip: Sequence[str] = (), defaults: Mapping[str, str] = {}, list_flags: Sequence[str] = ()
    ) -> None:
        """Add a flag for each field of the options class `cls` that is not in `skip`, inherited fields last.

        `defaults` overrides the defaults shown in the help. `list_flags` are text options that may be repeated.
        """
        for field in sorted(dataclasses.fields(cls), key=lambda field: field.name not in cls.__annotations__):
            if field.name not in skip:
                default = str(field.default).lower() if isinstance(field.default, bool) else field.default
                default = defaults.get(field.name, default)
                suffix = "" if default in (None, "", ()) else f" (default: {default})"
                flag = f"--{field.name.replace('_', '-')}"
                hint, annotation = get_option_fields(cls)[field.name]
                if hint is bool or "true" in get_args(hint):
                    self._switches[flag] = {*BOOLEANS, *get_args(hint)}
                if field.name in _ASSIGNMENT_OPTIONS:
                    action: Any = "append"
                else:
                    action = _AddToList if isinstance(field.default, tuple) or flag in list_flags else _StoreOnce
                text = f"{annotation.description}{suffix}".replace("%", "%%")
                self.add_argument(flag, action=action, default=argparse.SUPPRESS, metavar="X", help=text)

    def parse_arguments(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parse `argv`, in which a flag may be spelt with underscores, and a switch may lack its value."""
        if not argv:
            self.print_help(sys.stderr)
            raise SystemExit(2)
        flags = [flag for action in self._actions for flag in action.option_strings if flag != "-h"]
        normalised = []
        for argument, next_argument in zip(argv, [*argv[1:], ""], strict=True):
            if argument.startswith("--"):
                name, equals, value = argument.partition("=")
                if name.replace("_", "-") not in flags:
                    raise UserError(f"unknown option {name}. {suggest_name(name, flags)}")
                argument = name.replace("_", "-") + equals + value
                if argument in self._switches and next_argument.lower() not in self._switches[argument]:
                    argument += "=true"
            normalised.append(argument)
        return self.parse_intermixed_args(normalised)


def create_script_parser() -> Parser:
    """Return a parser whose help text is the header comment of the running script in steps/."""
    script = Path(os.environ["VOXMOOD_SCRIPT_FILE"])
    comment = takewhile(lambda line: line.startswith("#"), script.read_text().splitlines()[1:])
    lines = [line[2:] for line in comment if not line.startswith("# shellcheck")]
    return Parser("\n".join(lines).replace(f"steps/{script.name}", get_script_name()), argparse.SUPPRESS)


def create_step_parser() -> Parser:
    parser = create_script_parser()
    parser.add_options(JobOptions)
    return parser


def parse_path(text: str) -> Path:
    """Return the path argument `text` as an absolute path."""
    if not text:
        raise UserError("a path is empty. Check the arguments.")
    return Path(make_absolute(text))


def get_given_options(cls: type, arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the unparsed values that `arguments` has for fields of the options class `cls`, by option name."""
    names = {field.name for field in dataclasses.fields(cls)}
    return {name.replace("_", "-"): value for name, value in vars(arguments).items() if name in names}


def read_options[T](cls: type[T], arguments: argparse.Namespace) -> T:
    return build_options(cls, get_given_options(cls, arguments), "command line")
