"""What a tapped process tells `perfmodel run`, through files in the folder that they share."""

from typing import NamedTuple

from .meter import Report
from .model_sketch import ModelSketch
from .trainer_sketch import OptimizerSketch, TrainerSketch
from .world import World

STEPS = "steps"  # a file that holds the number after which training is to end
STOP = "stop"  # a file that is made once every rank has measured them
SIGHTING, SETUP = ".sighting", ".setup"  # the ends of each process's two files


class Setup(NamedTuple):
    """What was found when training began."""

    model: ModelSketch
    optimizers: list[OptimizerSketch]
    trainer: TrainerSketch | None
    autocast: str | None


class Sighting(NamedTuple):
    """A process's run so far."""

    launch: str  # the same on the ranks of one job
    host: str
    pid: int
    world: World
    report: Report
    doubt: str | None  # why the figures may not be those of the job that they seem to be of
    if_it_died: Report | None  # with the batches of the step under way, if one is
    is_paused: bool
    is_waiting: bool  # it has measured its steps
    has_ended: bool
