from voxmood.analysis.frames import compute_mean_and_log_deviation
from voxmood.vectors.unit_data import Block, UnitData
from voxmood.vectors.vector import Vector


class Statistics(Vector, frozen=True, tag="statistics"):
    """The mean and log standard deviation of each dimension of the frames."""

    def compute(self, unit: UnitData) -> list[Block]:
        return [Block(compute_mean_and_log_deviation(unit.frames(self.front_end, at_least=2).values))]
