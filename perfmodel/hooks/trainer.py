"""A callback for the Hugging Face Trainer, and for the trainers that are built on it."""

import atexit
import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import transformers

from perfmodel.hooks.guard import Unanswerable, harmless
from perfmodel.hooks.live_trainer import describe_trainer
from perfmodel.hooks.request import Request
from perfmodel.hooks.watch import Watch, describe_device, describe_lengths
from perfmodel.probe.trainer_sketch import sketch_optimizer, sketch_trainer


class TrainerCallback(transformers.TrainerCallback):
    """Checks the job before its first forward pass, and then records the run.

        Trainer(model, args, ..., callbacks=[perfmodel.TrainerCallback()])

    It reads the job from the Trainer. Sources and settings, as `perfmodel.check` takes them, add
    what the Trainer doesn't know. `watch.answer` and `watch.stored` hold the results.
    """

    def __init__(self, *sources: Any, check: bool = True, record: bool = True, **settings: Any):
        self.watch = Watch(sources, settings, check, record)
        self._undo = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The Trainer shows its callbacks neither the batches nor its errors, so some of its
        # methods are wrapped for the length of the run.
        self._end()
        with harmless("the job was neither checked nor recorded"):
            trainer = _calling_trainer()
            self._wrap(trainer, "training_step", functools.partial(self._before_batch, trainer))
            if _generates(trainer):
                self._wrap(trainer, "compute_loss", self._before_loss)
            self._wrap(trainer.optimizer, "step", lambda *_, **__: None)
            atexit.register(self._at_exit)
            self._undo.callback(atexit.unregister, self._at_exit)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.watch.step()
        if control.should_evaluate or control.should_save:
            self.watch.pause()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.watch.pause()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()

    def _before_batch(
        self, trainer: Any, model: Any = None, inputs: Any = None, *_: Any, **__: Any
    ) -> None:
        if not self.watch.begun:
            args = trainer.args
            self.watch.begin(
                functools.partial(_describe, trainer, inputs),
                may_stop=not args.auto_find_batch_size,  # the Trainer then mends an OOM itself
                may_record=args.n_gpu <= 1,  # DataParallel is no layout of ours
            )
        if _generates(trainer):  # it is given prompts, and makes its batch from them
            self.watch.resume()
        else:
            self.watch.see(inputs)

    def _before_loss(self, model: Any = None, inputs: Any = None, *_: Any, **__: Any) -> None:
        if model.training:
            self.watch.see(inputs)

    def _wrap(self, owner: Any, name: str, before: Callable[..., None]) -> None:
        method = getattr(owner, name)

        @functools.wraps(method)
        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                before(*args, **kwargs)
                return method(*args, **kwargs)
            except BaseException as error:
                self._end(error)
                raise

        if name in vars(owner):
            self._undo.callback(setattr, owner, name, method)
        else:
            self._undo.callback(vars(owner).pop, name, None)
        setattr(owner, name, watched)

    def _at_exit(self) -> None:
        self._end(getattr(sys, "last_value", None))

    def _end(self, error: BaseException | None = None) -> None:
        self._undo.close()
        self.watch.end(error)


def _generates(trainer: Any) -> bool:
    return hasattr(trainer.args, "num_generations")


def _calling_trainer() -> Any:
    frame: Any = sys._getframe(1)
    while frame:
        if isinstance(owner := frame.f_locals.get("self"), transformers.Trainer):
            return owner
        frame = frame.f_back
    raise Unanswerable("the callback was not called by a Trainer")


def _describe(trainer: Any, batch: Any, request: Request) -> None:
    args, model = trainer.args, trainer.model
    describe_device(request, args.device.type)
    request.model = trainer.model_wrapped
    request.example = batch
    describe_trainer(request, sketch_trainer(trainer), [sketch_optimizer(trainer.optimizer)])
    limits = (
        getattr(getattr(model, "config", None), "max_position_embeddings", None),
        getattr(getattr(trainer, "processing_class", None), "model_max_length", None),
    )
    describe_lengths(request, batch, trainer.train_dataset, limits, args.train_batch_size)
