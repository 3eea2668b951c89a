"""Python runs this at its start once `perfmodel run` has put a copy on PYTHONPATH.

It waits for the script to import torch, and then attaches the tap. Any Python may meet this file,
so it uses no recent syntax, and whatever fails here leaves the process as it would have been.
"""

import importlib.machinery
import importlib.util
import os.path
import sys
from contextlib import suppress

_FOLDER = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120 (pathlib is slow)
_PACKAGE = "_perfmodel_probe"


class _AfterTorch:
    def find_spec(self, name: str, *where: object) -> object:
        if name != "torch":
            return None
        others = [finder for finder in sys.meta_path if finder is not self]  # type: ignore[comparison-overlap]
        finds = [finder.find_spec for finder in others if hasattr(finder, "find_spec")]
        spec = next(filter(None, (find(name, None) for find in finds)), None)
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        execute = spec.loader.exec_module

        def execute_and_attach(module: object) -> None:
            execute(module)  # type: ignore[arg-type]
            with suppress(Exception):
                _load(_PACKAGE, [_FOLDER])
                importlib.import_module(_PACKAGE + ".tap").attach(_FOLDER)

        spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec


def _load(name: str, folders: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec and spec.loader:
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
    sys.meta_path.insert(0, _AfterTorch())  # type: ignore[arg-type]
    _load("sitecustomize", sys.path)  # the one that this hides
