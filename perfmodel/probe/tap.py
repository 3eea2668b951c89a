"""Hooks that measure an unchanged script: a batch is a forward pass, a step the optimizer's.

A global hook finds the model, and is then removed. After that only its own calls are watched.
"""

import atexit
import os
import sys
import time
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from traceback import walk_tb
from typing import Any

from . import finding
from .calls import watch_calls
from .sighting import STEPS, STOP
from .training import Training

_WAIT_S, _POLL_S = 30, 0.02  # for the other ranks' last step
_COMPILE_WARNING = r"Using `torch.compile\(module\)` when there are global hooks"


class Tap:
    """No error leaves a hook: the first one ends the measuring."""

    def __init__(self, folder: Path) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self._folder, self._torch = folder, sys.modules["torch"]
        self._limit = int((folder / STEPS).read_text() or 0)
        self._training: Training | None = None
        self._entry: weakref.ref[Any] | None = None
        self._passed_over: set[int] = set()  # modules of models that don't learn
        self._lead: int | None = None  # the optimizer that ended the first step
        self._wanted: weakref.ref[Any] | None = None  # its model, if no hook had seen that by then
        self._steps = 0
        self._was_in_train_mode = self._has_stopped = False
        warnings.filterwarnings("ignore", _COMPILE_WARNING)
        self._search = self._start_search()
        register_optimizer_step_post_hook(self._stepped)
        atexit.register(self._at_exit)

    def _start_search(self) -> Any:
        return self._torch.nn.modules.module.register_module_forward_pre_hook(self._found)

    def _found(self, module: Any, args: tuple[Any, ...]) -> None:
        if self._torch.compiler.is_compiling() or not self._torch.is_grad_enabled():
            return
        try:
            if id(module) in self._passed_over:
                return
            running = list(finding.owners(sys._getframe()))
            model = finding.outermost_module([module, *running])
            is_wanted = self._wanted is None or finding.share_weights(model, self._wanted())
            if not (is_wanted and finding.can_learn(model)):
                self._passed_over.update(map(id, model.modules()))
                return
            self._search.remove()
            trainer = next(filter(finding.is_trainer, running), None)
            self._training = Training(self._folder, model, trainer)
            self._watch(module, self._training)
            self._called(module, args, finding.keywords_of_call(sys._getframe()))
        except Exception:
            self._give_up()

    def _watch(self, entry: Any, training: Training) -> None:
        """An evaluation often calls the model inside its wrappers, as `generate` does."""
        self._entry = weakref.ref(entry)
        inner = [] if training.setup.model.is_compiled else finding.inside_wrappers(entry)
        for module in (entry, *inner):
            watch_calls(module, self._called, self._failed)

    def _failed(self) -> None:
        if (training := self._own_training()) and training.meter.passes:
            training.has_failed_pass = True

    def _called(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        training = self._own_training()
        try:
            if training is None or self._torch._C._current_graph_task_id() != -1:  # recomputing
                return
            if self._lead is None and training.was_updated():  # by hand, or in a compiled function
                self._count_step(training)
            # Many loops never leave the evaluation mode that `from_pretrained` sets.
            if self._torch.is_grad_enabled() and (module.training or not self._was_in_train_mode):
                if self._entry and id(module) == id(self._entry()):
                    self._was_in_train_mode = module.training
                    training.see(finding.batch_of(args, kwargs))
            elif not (training.meter.passes or module.training):  # an evaluation
                training.meter.pause()
        except Exception:
            self._give_up()

    def _stepped(self, optimizer: Any, *_: Any) -> None:
        if self._torch.compiler.is_compiling():
            return
        try:
            if self._lead is None and finding.has_real_weights(optimizer):
                self._lead = id(optimizer)
                self._make_sure_of_model(optimizer)
            if (training := self._own_training()) is None:
                return
            # Several optimizers, or one that is called for each group of weights, make one step.
            if training.meter.passes or (training.is_hidden and id(optimizer) == self._lead):
                self._count_step(training)
        except Exception:
            self._give_up()

    def _count_step(self, training: Training) -> None:
        if self._has_stopped:  # the script caught the exit, and trains on
            self._at_exit()
            os._exit(0)
        training.step()
        self._steps += 1
        if self._steps == self._limit and not _counts_its_own_steps():
            self._stop(training)

    def _make_sure_of_model(self, optimizer: Any) -> None:
        """The model that was found may be another than the one that learns, or none was."""
        found = self._training and self._training.model()
        if found is not None and finding.trains(optimizer, found):
            return
        if (model := finding.model_trained_by(optimizer)) is not None:
            if self._training:
                self._training.meter.stop()
                self._search = self._start_search()
            self._entry, self._wanted = None, weakref.ref(model)
            self._passed_over.clear()
            self._training = Training(self._folder, model, None, is_hidden=True)

    def _stop(self, training: Training) -> None:
        training.meter.finish()
        training.write(is_waiting=True)
        deadline = time.monotonic() + _WAIT_S
        while not (self._folder / STOP).exists() and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        self._has_stopped = True
        raise SystemExit(0)

    def _own_training(self) -> Training | None:
        """A forked process, such as a data loader's, has a copy that is not its own."""
        training = self._training
        return training if training and training.pid == os.getpid() else None

    def _give_up(self) -> None:
        self._lead, self._training = 0, None
        self._search.remove()

    def _at_exit(self) -> None:
        with suppress(Exception):
            if training := self._own_training():
                error = None if self._has_stopped else getattr(sys, "last_value", None)
                if error is None:
                    training.meter.finish()
                elif training.is_between_steps() and _is_other_work(error):
                    training.meter.pause()
                training.write(error, is_waiting=self._has_stopped, has_ended=True)


def attach(folder: str) -> None:
    Tap(Path(folder))


def _is_other_work(error: BaseException) -> bool:
    """Whether an error between two steps came from some model's loading or passes."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(name.startswith(("torch.", "transformers.modeling", "peft.")) for name in names)


def _counts_its_own_steps() -> bool:
    """A script that `collect` runs, and that was written for it with `perfmodel.record`."""
    hooks = sys.modules.keys() & {"perfmodel.hooks.record", "perfmodel.hooks.watch"}
    return "PERFMODEL_RECORD_JOB" in os.environ and hooks == {"perfmodel.hooks.record"}
