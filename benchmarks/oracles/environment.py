"""A framework's own virtual environment, and one run of its parser in it.

Behind its own packages it sees those of the environment that runs this, so torch is there once.
"""

import json
import os
import site
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.oracles.oracle import HERE, ROOT, Oracle

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def python_for(name: str, oracle: Oracle) -> Path:
    """Packages are installed when their pins change."""
    folder = ROOT / ".venv-oracles" / name
    python, stamp = folder / "bin/python", folder / "installed.txt"
    pins = f"{oracle.packages} {oracle.bare_packages}"
    if stamp.exists() and stamp.read_text() == pins:
        return python
    venv.create(folder, symlinks=True)
    own = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (own / "shared.pth").write_text("\n".join(site.getsitepackages()))
    (folder / "torch.txt").write_text(f"torch=={version('torch')}")  # never another build
    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    pip += ["--no-build-isolation", "--constraint", folder / "torch.txt"]
    for packages, flags in ((oracle.packages, ()), (oracle.bare_packages, ("--no-deps",))):
        if packages:
            subprocess.run([*pip, *flags, *packages], env=os.environ | oracle.variables, check=True)
    stamp.write_text(pins)
    return python


def parse_all(name: str, oracle: Oracle, requests: list[Any], scratch: Path) -> list[Any]:
    """For each pair of files and job: the resolved values, or the text of the refusal."""
    asked, answered = scratch / "requests.json", scratch / "outcomes.json"
    asked.write_text(json.dumps(requests))
    command = [python_for(name, oracle), "-I", HERE / "serve.py", HERE / name / "parse.py"]
    variables = {**os.environ, **OFFLINE, **oracle.variables}
    done = subprocess.run(
        [*command, asked, answered], cwd=scratch, env=variables, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{name}'s parser did not run:\n{done.stderr}")
    return json.loads(answered.read_text())
