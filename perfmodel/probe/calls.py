"""Watches the calls of one module, by a wrapper on its class.

A hook on the module itself would be copied and saved with it.
"""

import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

Before = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]

WATCHED: dict[int, tuple[Before, Callable[[], None]]] = {}  # by the module's id


def watch_calls(watched: Any, before: Before, failed: Callable[[], None]) -> None:
    """dill and cloudpickle save a class that the script defines with all its methods. So the
    wrapper holds nothing of ours, and where this file is not loaded it only passes the call on."""
    kind: Any = type(watched)
    own, python, torch, here = vars(kind).get("__call__"), sys, sys.modules["torch"], __name__

    def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = own.__get__(module) if own else super(kind, module).__call__  # type: ignore[misc,unused-ignore]
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        hooks = getattr(python.modules.get(here), "WATCHED", {}).get(id(module))
        if hooks is None:
            return call(*args, **kwargs)
        hooks[0](module, args, kwargs)
        try:
            return call(*args, **kwargs)
        except (RuntimeError, MemoryError):
            hooks[1]()
            raise

    WATCHED[id(watched)] = before, failed
    weakref.finalize(watched, WATCHED.pop, id(watched), None).atexit = False
    names = vars(torch.nn.modules.module)  # dill names the module whose globals a function has
    kind.__call__ = types.FunctionType(__call__.__code__, names, closure=__call__.__closure__)
