"""What tuning may change about the trees."""

from msgspec import Struct

from perfmodel.predictor.boosting import MEMORY_TREES, SPEED_TREES, TreeSettings


class Settings(Struct, frozen=True, kw_only=True):
    speed: TreeSettings = SPEED_TREES
    memory: TreeSettings = MEMORY_TREES
    seed: int = 0
