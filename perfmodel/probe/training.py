"""One model's training in a tapped process: measured, and written to the shared folder."""

import json
import os
import socket
import time
import weakref
from pathlib import Path
from typing import Any

from . import finding
from .cuda import running_cuda, used_devices
from .meter import Meter
from .model_sketch import sketch_model
from .sighting import SETUP, SIGHTING, Setup, Sighting
from .trainer_sketch import sketch_optimizer, sketch_trainer
from .world import world

_WRITES_EVERY_S = 30  # and at each power of two of the steps, as a signal may end it unannounced
_SEVERAL = 1.5  # forward passes for each backward pass


class Training:
    def __init__(self, folder: Path, model: Any, trainer: Any, is_hidden: bool = False) -> None:
        """`is_hidden` is for a model whose passes lie inside a compiled function."""
        self.meter, self.pid, self.model = Meter(), os.getpid(), weakref.ref(model)
        self.is_hidden, self.has_failed_pass = is_hidden, False
        self._world, self._written_at = world(), time.monotonic()
        self._path = folder / f"{socket.gethostname()}-{self.pid}"
        self._forwards = self._backwards = 0
        self._ooms = _ooms()
        sketch = sketch_model(model)
        self.setup = Setup(
            model=sketch._replace(is_compiled=True) if is_hidden else sketch,
            optimizers=list(map(sketch_optimizer, finding.optimizers_of(model))),
            trainer=None if trainer is None else sketch_trainer(trainer),
            autocast=finding.autocast_dtype(),
        )
        self._put(SETUP, self.setup)
        weight = next(weight for weight in model.parameters() if weight.requires_grad)
        self._weight, self._version = weakref.ref(weight), weight._version
        if weight.is_leaf and not is_hidden:
            weight.register_post_accumulate_grad_hook(self._count_backward)

    def was_updated(self) -> bool:
        """Whether a weight has changed in place since this was last asked. Sharding does that."""
        weight, before = self._weight(), self._version
        if weight is None or self.setup.model.sharding:
            return False
        self._version = weight._version
        return self._version != before and self._backwards > 0 and self.meter.passes > 0

    def is_between_steps(self) -> bool:
        return self.meter.steps > 0 and not (self.meter.passes or self.is_hidden)

    def see(self, batch: Any) -> None:
        self._forwards += 1
        self.meter.see(batch)
        if self._forwards == 1:
            self.write()

    def step(self) -> None:
        if not (self.meter.steps or self.setup.optimizers):  # they were made after the first pass
            optimizers = list(map(sketch_optimizer, finding.optimizers_of(self.model())))
            self._put(SETUP, self.setup._replace(optimizers=optimizers))
        self.meter.step()
        is_due = time.monotonic() - self._written_at > _WRITES_EVERY_S
        if is_due or self.meter.steps.bit_count() == 1:
            self.write()

    def write(
        self, error: BaseException | None = None, is_waiting: bool = False, has_ended: bool = False
    ) -> None:
        report, size = self.meter.report(error), self._world.size
        ranks = [size, *map(os.environ.get, ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"))]
        sighting = Sighting(
            launch=self._path.name if size == 1 else str(ranks),
            host=socket.gethostname(),
            pid=self.pid,
            world=self._world,
            report=report,
            doubt=self._doubt(),
            if_it_died=self.meter.report(error, counts_open_step=True)
            if self.meter.passes
            else None,
            is_paused=self.meter.is_paused,
            is_waiting=is_waiting,
            has_ended=has_ended,
        )
        self._put(SIGHTING, sighting)
        self._written_at = time.monotonic()

    def _doubt(self) -> str | None:
        if self.meter.passes:  # the failure may be the one that ends it
            return None
        if self.has_failed_pass or (_ooms() > self._ooms and not self.meter.is_paused):
            return "the script went on after a pass had failed"
        if self._backwards and self._forwards > _SEVERAL * self._backwards:
            return "each backward pass had several forward passes"
        return None

    def _count_backward(self, _: Any) -> None:
        if not self._backwards:  # a script may try a forward pass before it trains
            self.meter.drop_earlier_passes()
            self._forwards = 1
        self._backwards += 1

    def _put(self, suffix: str, record: Setup | Sighting) -> None:
        draft = Path(f"{self._path}.part")
        draft.write_text(json.dumps(record))
        draft.replace(f"{self._path}{suffix}")


def _ooms() -> int:
    stats = (running_cuda().memory_stats(device) for device in used_devices())
    return sum(each.get("num_ooms", 0) for each in stats)
