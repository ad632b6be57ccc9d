"""steps/compare.sh: a paired comparison of two experiments' `final` on the held-out bags that they have in common."""

import math
import textwrap
from dataclasses import replace

from voxmood.commands.arguments import create_script_parser
from voxmood.data.bags import find_connected_components
from voxmood.data.columns import normalise_label
from voxmood.errors import UserError, format_path
from voxmood.evaluation.metric_tables import format_estimate
from voxmood.evaluation.metrics import compare_systems, compute_metrics
from voxmood.evaluation.predictions import Case, is_tuned_on_headline, read_cases
from voxmood.evaluation.verdicts import OUTCOME_DESCRIPTIONS, get_outcome, get_sample_size_caveat
from voxmood.formats.spreadsheets import align_columns


def main(argv: list[str]) -> None:
    parser = create_script_parser()
    parser.add_paths(first="EXP_A", second="EXP_B")
    arguments = parser.parse_arguments(argv)
    directories = arguments.first, arguments.second
    names, (first, second) = list(map(format_path, directories)), map(read_cases, directories)
    if not (common_keys := [key for key in first if key in second]):
        remedy = "Train both on one corpus, with the same ids"
        raise UserError(f"{names[0]} and {names[1]} share no held-out bag with a rating. {remedy}.")
    for key in common_keys:
        if _get_label(first[key]) != _get_label(second[key]):
            cause = f"{key} is rated {_get_label(first[key])} in {names[0]} and {_get_label(second[key])} in {names[1]}"
            raise UserError(f"{cause}. Compare experiments on the same target.")
    pairs = [(first[key].bag.group, second[key].bag.group) for key in common_keys]
    groups = find_connected_components((group for pair in pairs for group in pair), pairs)
    paired = [
        [replace(case, bag=replace(case.bag, linked_to=groups[case.bag.group])) for case in common_cases]
        for common_cases in ([first[key] for key in common_keys], [second[key] for key in common_keys])
    ]
    metric = "uar" if math.isnan(paired[0][0].true_score) else "rmse"
    difference, caveat = compare_systems(paired[0], paired[1], metric), get_sample_size_caveat(paired[0], metric)
    assert difference
    if any(map(is_tuned_on_headline, directories)):
        caveat = "Choices were made on these bags, so they can't show a difference."
    rows = [
        [name, str(len(held_out)), str(len(cases)), format_estimate(metric, compute_metrics(cases)[metric])]
        for name, held_out, cases in zip(names, (first, second), paired, strict=True)
    ]
    print(align_columns([["experiment", "held out", "shared", f"{metric} on those"], *rows]))
    verdict = (
        f"Verdict: {names[0]} is {OUTCOME_DESCRIPTIONS[get_outcome(difference, caveat)]} than {names[1]}. The paired "
        f"gain in {metric.upper()}, with its 95% interval over {len(set(groups.values()))} speakers, is "
        f"{format_estimate(metric, difference.gain)}; p = {difference.p_value:.3f}. {caveat}"
    )
    print(textwrap.fill(verdict, 110, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False))


def _get_label(case: Case) -> float | str:
    return normalise_label(str(case.true_label)) if math.isnan(case.true_score) else case.true_score
