"""Treatment arms: parsing, and the mixed model against oracles and planted effects in simulated trials."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.stats import ttest_ind

from voxmood.data.arms import Arms, read_arms
from voxmood.data.bags import Bag
from voxmood.data.utterances import Utterance
from voxmood.data.visits import Visit
from voxmood.errors import UserError
from voxmood.evaluation.treatment import analyse_outcome

VISITS = [Visit(index, f"v{index}") for index in range(3)]


def simulate_trial(rng, sizes=(12, 12), effect=0.0, dropout=0.0):
    """Each speaker has a slope of their own, which a random intercept alone does not model."""
    arms = ["placebo"] * sizes[0] + ["drug"] * sizes[1]
    rows = [
        (f"s{number}", arm, visit, rng.normal(level + visit * (slope + effect * (arm == "drug") / 2)))
        for number, (arm, level, slope) in enumerate(zip(arms, *rng.normal(-1, 2, (2, len(arms))), strict=True))
        for visit in range(3)
        if not visit or rng.random() >= dropout
    ]
    return pd.DataFrame(rows, columns=["speaker", "arm", "visit", "y"])


def analyse_table(table):
    arms = Arms("arm", ("placebo", "drug"), dict(zip(table.speaker, table.arm, strict=True)), VISITS[0])
    bags = [Bag(str(index), "", speaker, ()) for index, speaker in enumerate(table.speaker)]
    visits = {bag.key: VISITS[index] for bag, index in zip(bags, table.visit, strict=True)}
    return analyse_outcome(arms, visits, zip(bags, table.y, strict=True))


def test_analyse_outcome_equals_a_t_test_on_changes_in_a_complete_trial():
    table = simulate_trial(np.random.default_rng(0), effect=-3)
    wide = table.pivot(index=["arm", "speaker"], columns="visit", values="y")
    changes = wide[2] - wide[0]
    expected, actual = ttest_ind(changes["drug"], changes["placebo"]), analyse_table(table).effects["drug", VISITS[2]]
    assert actual[1:] == pytest.approx((*expected.confidence_interval(), expected.pvalue, 24))


def test_analyse_outcome_matches_statsmodels_with_missing_visits_and_averages_takes():
    table = simulate_trial(np.random.default_rng(1), (15, 25), -3, dropout=0.3)
    fit = smf.mixedlm("y ~ C(arm, Treatment('placebo')) * C(visit)", table, groups="speaker").fit()
    analysis = analyse_table(pd.concat([table, table[:7], table[7:20].assign(y=np.nan)]))
    assert list(analysis.effects) == [("drug", VISITS[1]), ("drug", VISITS[2])]
    assert [effect.estimate for effect in analysis.effects.values()] == pytest.approx(
        list(fit.fe_params[-2:]), abs=1e-3
    )
    assert analysis.means["placebo", VISITS[0]].estimate == pytest.approx(fit.fe_params["Intercept"], abs=1e-3)


def test_analyse_outcome_covers_a_planted_effect_despite_unequal_arms_and_random_slopes():
    rng = np.random.default_rng(2)
    effects = [analyse_table(simulate_trial(rng, (8, 16), -6, 0.15)).effects["drug", VISITS[2]] for _ in range(60)]
    assert np.mean([effect.ci_low < -6 < effect.ci_high for effect in effects]) >= 0.9
    assert np.mean([effect.p < 0.05 for effect in effects]) >= 0.7


def test_analyse_outcome_returns_none_for_constant_or_missing_values_and_fits_exact_courses():
    table = simulate_trial(np.random.default_rng(3))
    assert analyse_table(table.assign(y=0.1)) is None
    assert analyse_table(table.assign(y=np.nan)) is None
    assert analyse_table(table[table.visit > 0]) is None
    exact = analyse_table(table.assign(y=table.index // 3 + table.visit * (table.arm == "drug")))
    assert exact.effects["drug", VISITS[2]][:3] == pytest.approx((2, 2, 2), abs=1e-5)


def read_cells(cells, reference="", visits=VISITS):
    """`cells` has an arm for each speaker, or a list of the cells of their rows."""
    rows = [
        Utterance(f"s{index}", None, speaker=f"s{index}", columns={"arm": cell})
        for index, speaker_cells in enumerate(cells)
        for cell in ([speaker_cells] if isinstance(speaker_cells, str) else speaker_cells)
    ]
    return read_arms(rows, [(row.speaker, visit) for row in rows for visit in visits], "arm", reference)


@pytest.mark.parametrize(
    ("cells", "reference", "expected"),
    [
        (["Drug", "drug ", ["", "DRUG"], "Placebo", ["placebo", "NA"], "placebo", ""], "", ("Placebo", "Drug")),
        (["CBT", "wait-list"] * 3, "", ("wait-list", "CBT")),
        (["10", "2", "2.0", "10", "10", "2"], "", ("2", "10")),
        (["nortriptyline", "citalopram"] * 3, "", ("citalopram", "nortriptyline")),
        (["a", "b", "c"] * 3, "B", ("b", "a", "c")),
    ],
)
def test_read_arms_unifies_spellings_and_puts_the_reference_first(cells, reference, expected):
    assert read_cells(cells, reference).names == expected


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        ([["a", "b"], *"aabbb"], {}, "no crossover"),
        ("aaaaaa", {}, "found 1"),
        ([*"aaabbb", "bb"], {}, "'bb' has 1"),
        ("aaabbb", {"reference": "c"}, "no speaker has arm 'c'"),
        ("aaabbb", {"visits": VISITS[:1]}, "names the scheduled visit"),
    ],
)
def test_read_arms_names_the_cause_of_an_invalid_design(cells, options, message):
    with pytest.raises(UserError, match=message):
        read_cells(cells, **options)
