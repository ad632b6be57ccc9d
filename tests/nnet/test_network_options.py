import pytest

from voxmood.errors import UserError
from voxmood.nnet.options import NetworkOptions
from voxmood.options import build_options


def test_network_options_defaults_match_paper():
    options = NetworkOptions()
    assert list(options.snapshot_steps) == list(range(5000, 6000, 100))
    rates = [options.get_learning_rate(step) for step in (0, 49, 50, 100)]
    assert rates == pytest.approx([1e-3, 1e-3, 9e-4, 8.1e-4])


def test_network_options_rejects_snapshots_after_last_step():
    assert NetworkOptions(steps=5900).snapshot_steps[-1] == 5900
    with pytest.raises(UserError, match=r"conf: .*step 5900, but training has 5899"):
        build_options(NetworkOptions, {"steps": 5899}, "conf")
