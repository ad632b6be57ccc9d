"""The installed `voxmood` command. It has minimal imports, so that --help is fast."""

import argparse
import os
import shutil
import sys
from pathlib import Path

from voxmood import __version__
from voxmood.runtime import get_bundled_recipe_root

RECIPE_FILES = ("run.sh", "path.sh", "cmd.sh", "conf", "local", "steps", "utils")
SCRIPTS = {"features": "export_features"}  # every other subcommand runs steps/SUBCOMMAND.sh
STEP_COMMANDS = {
    "score": "score recordings with a model: voxmood score MODEL INPUT OUT",
    "features": "measure pitch, pauses, rate and voice, with no model: voxmood features INPUT OUT",
    "diarize": "find who spoke when in interviews: voxmood diarize INPUT OUT",
    "recalibrate": "correct a model for a new site: voxmood recalibrate MODEL LABELLED_INPUT NEW_MODEL",
    "compare": "compare two experiments on the bags that they share: voxmood compare EXP_A EXP_B",
}


def main() -> int:
    if sys.argv[1:] and (command := sys.argv[1]) in STEP_COMMANDS:
        script = get_bundled_recipe_root() / "steps" / f"{SCRIPTS.get(command, command)}.sh"
        environment = os.environ | {"VOXMOOD_PYTHON": sys.executable, "VOXMOOD_CALLER": f"voxmood {command}"}
        os.execvpe("bash", ["bash", str(script), *sys.argv[2:]], environment)
    description = "Clinical ratings from speech. Research software, not a diagnostic device."
    parser = argparse.ArgumentParser(prog="voxmood", description=description)
    parser.add_argument("--version", action="version", version=f"voxmood {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command, help_text in STEP_COMMANDS.items():
        subparsers.add_parser(command, help=help_text)
    init = subparsers.add_parser("init", help="create a recipe directory for training models: voxmood init DIR")
    init.add_argument("directory", metavar="DIR", type=Path)
    directory = parser.parse_args().directory
    try:
        write_recipe(directory)
    except OSError as error:
        init.exit(2, f"voxmood init: error: {error.filename}: {error.strerror}. Give a new or empty directory.\n")
    print(f"Created a recipe in {directory}. Run ./run.sh there to try the synthetic demo.")
    return 0


def write_recipe(directory: Path) -> None:
    """Copy the recipe into `directory`, and record this interpreter so that the recipe uses this installation."""
    for name in RECIPE_FILES:
        if (directory / name).exists():
            raise FileExistsError(0, "it exists already", str(directory / name))
    directory.mkdir(parents=True, exist_ok=True)
    root = get_bundled_recipe_root()
    for source in (root / name for name in RECIPE_FILES):
        for path in [source] if source.is_file() else filter(Path.is_file, source.rglob("*")):
            destination = directory / path.relative_to(root)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination)
            if destination.read_bytes().startswith(b"#!"):
                destination.chmod(destination.stat().st_mode | 0o111)
    (directory / ".python").write_bytes(os.fsencode(sys.executable) + b"\n")
