import numpy as np
import pytest

from voxmood.clinical.follow_up import FollowUpModel, VisitRecord, fit_follow_up
from voxmood.data.bags import Bag
from voxmood.data.visits import Visit


def test_fit_follow_up_names_only_the_visits_that_speakers_share():
    rng, trajectories = np.random.default_rng(0), {}
    for index, speaker in enumerate("abcdefgh"):
        names = ["baseline", "week_6", *["relapse of Ann"] * (index < 2)]
        bags = [Bag(speaker, speaker, speaker, ())]
        trajectories[speaker] = [VisitRecord(Visit(*pair), bags, *rng.normal(size=3)) for pair in enumerate(names)]
    model = fit_follow_up(trajectories)
    assert (model.named_visits, model.max_elapsed) == (["baseline", "week_6"], pytest.approx(5 / 3))


def test_follow_up_model_drops_dates_and_scales_only_the_change_term():
    model = FollowUpModel(
        ["2025-03-14", "post"], 1.0, {"rating 1, recordings 2": np.array([1, 0, 0, 100, 2, 0, 0, 4.0])}
    )
    first, later = VisitRecord(Visit(0, "pre"), [], 5, 5, 1), VisitRecord(Visit(1, "post"), [], 5, 5, 4)
    assert model.predict(first, later) == model.drop_personal_visits().predict(first, later) == 1 + 2 + 4 * 3
    assert model.scale_change_term(0.5).predict(first, later) == 1 + 2 + 2 * 3
