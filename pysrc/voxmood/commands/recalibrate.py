"""steps/recalibrate.sh: a copy of a model that is recalibrated on one site's labelled recordings."""

import re
from pathlib import Path

from voxmood.commands.arguments import create_script_parser, read_options
from voxmood.errors import UserError, format_path, print_message
from voxmood.model.directory import ARRAYS, MANIFEST, MODEL_CARD, save_model
from voxmood.scoring.batch import ScoreOptions, load_scorer
from voxmood.scoring.recalibration import LocalSite
from voxmood.storage.directories import OwnedDirectory
from voxmood.storage.files import read_text, write_text

_OLD_PRIVACY_CLAIM = "The folder holds no audio, names or paths."  # in the cards of voxmood 0.2.0 and 0.3.0
_OLD_PRIVACY_NOTICE = (
    "The model folder holds no audio or paths. It was trained with voxmood 0.3.0 or older, so it may hold digests of "
    "every value of a covariate, even a name or a birth date, which a guess can confirm; rare visit names; and exact "
    "extremes of the training set. Train it again before you share it."
)


def main(argv: list[str]) -> None:
    parser = create_script_parser()
    parser.add_paths(model="MODEL", source="LABELLED_INPUT", out="NEW_MODEL")
    parser.add_options(ScoreOptions, skip=["system", "timeline", "explain", "features", "cutoff"])
    arguments = parser.parse_arguments(argv)
    options, out = read_options(ScoreOptions, arguments), arguments.out
    scorer = load_scorer(arguments.model, options)[0]
    if out.resolve() == arguments.model.resolve():
        raise UserError(f"{format_path(out)} is the model being read. Give another directory for the new one.")
    owned_directory = OwnedDirectory(out, "recalibration")
    owned_directory.check_conflicts([MANIFEST, ARRAYS, MODEL_CARD])

    site = LocalSite.from_input(scorer, arguments.source, options)
    comparison = site.format_comparison()
    with owned_directory.stage_files() as staging_directory:
        save_model(staging_directory, site.recalibrate_model())
        write_text(staging_directory / MODEL_CARD, _format_card(arguments.model, comparison))
    print(comparison)
    print_message(f"Wrote {format_path(out)}.")


def _format_card(old_model: Path, comparison: str) -> str:
    """Return a section on the recalibration, with its `comparison`, followed by the card of `old_model`, if any."""
    old_card = read_text(old_model / MODEL_CARD) if (old_model / MODEL_CARD).exists() else ""
    if _OLD_PRIVACY_CLAIM in old_card:  # its table of participants may list names and birth dates
        old_card = re.sub(r"(?m)^\|.*\n", "", old_card).replace(_OLD_PRIVACY_CLAIM, _OLD_PRIVACY_NOTICE)
    indented = "".join(f"    {line}".rstrip() + "\n" for line in comparison.splitlines())
    return (
        "# Recalibrated for one site\n\n"
        f"Use this model only for recordings like that site's.\n\n{indented}\n"
        f"What follows describes the model before this recalibration.\n\n{old_card}"
    )
