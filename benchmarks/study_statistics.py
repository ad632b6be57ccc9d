"""Measure the false positive rates of associations.tsv and treatment.tsv, and the power of the latter.

With EXP, its ratings are shuffled between its recordings. Without it, trials are simulated.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from voxmood.data.arms import Arms
from voxmood.data.bags import Bag
from voxmood.data.visits import Visit
from voxmood.evaluation.associations import FALSE_DISCOVERY_RATE, compute_associations
from voxmood.evaluation.measure_tables import build_measure_tables
from voxmood.evaluation.treatment import Contrast, analyse_outcome
from voxmood.experiment.experiment import load_experiment
from voxmood.formats.spreadsheets import align_columns, read_tsv

VISIT_COUNT, DROPOUT_PROBABILITY = 4, 0.1  # at each later visit


def measure_false_discoveries(exp: Path, draw_count: int) -> float:
    """Return the fraction of shuffles with any q-value under the threshold."""
    experiment, rows, rng = load_experiment(exp), read_tsv(exp / "prosody.tsv"), np.random.default_rng(0)
    keys = {(bag.name, unit.part): unit.key for bag in experiment.bags.values() for unit in bag.units}
    titles = list(rows[0])[3:]
    vectors = {keys[row["id"], row["part"]]: np.array([float(row[name] or "nan") for name in titles]) for row in rows}
    tables, labels, count = build_measure_tables(experiment, vectors, titles), list(experiment.labels.values()), 0
    for _ in range(draw_count):
        shuffled = {key: labels[i] for key, i in zip(experiment.labels, rng.permutation(len(labels)), strict=True)}
        count += compute_associations(replace(experiment, labels=shuffled), tables)[0].q < FALSE_DISCOVERY_RATE
    return count / draw_count


def simulate_effect(sizes: tuple[int, int], effect: float, rng: np.random.Generator) -> Contrast:
    """Estimate `effect`, at the last visit. Speakers differ in level and slope, and their errors are skewed."""
    visits, by_speaker, values, bag_visits = [Visit(i, str(i)) for i in range(VISIT_COUNT)], {}, [], {}
    for number, arm in enumerate(["control"] * sizes[0] + ["treated"] * sizes[1]):
        level, change = rng.normal(25, 5), rng.normal(-6 + effect * (arm == "treated"), 4)
        by_speaker[speaker := str(number)] = arm
        for visit in visits[: rng.geometric(DROPOUT_PROBABILITY)]:
            bag_visits[key := f"{speaker}-{visit.name}"] = visit
            value = level + change * visit.position / (VISIT_COUNT - 1) + rng.gamma(4, 1.5)
            values.append((Bag(key, key, speaker, ()), value))
    analysis = analyse_outcome(Arms("arm", ("control", "treated"), by_speaker, visits[0]), bag_visits, values)
    # A trial with too few completers has no estimate, and is drawn again.
    return (analysis and analysis.effects.get(("treated", visits[-1]))) or simulate_effect(sizes, effect, rng)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("exp", type=Path, nargs="?", help="a finished experiment")
    parser.add_argument("--draws", type=int, default=500)
    options = parser.parse_args()
    if options.exp:
        print(f"Shuffles with any discovery: {measure_false_discoveries(options.exp, options.draws):.1%}")
        return
    rows, rng = [["arm sizes", "true effect", "mean estimate", "p under 0.05", "coverage"]], np.random.default_rng(0)
    for sizes in ((10, 10), (30, 10), (30, 30)):
        for effect in (0, -5):
            estimate, low, high, p, _ = np.array([simulate_effect(sizes, effect, rng) for _ in range(options.draws)]).T
            rates = np.mean(p < 0.05), np.mean((low <= effect) & (effect <= high))
            rows.append([str(sizes), str(effect), f"{estimate.mean():.2f}", *(f"{rate:.1%}" for rate in rates)])
    print(align_columns(rows))


if __name__ == "__main__":
    main()
