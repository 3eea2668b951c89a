"""Runs in a framework's environment: `python serve.py PARSER REQUESTS OUTCOMES`."""

import json
import os
import runpy
import sys
from pathlib import Path


def main() -> None:
    parser, requests, outcomes = sys.argv[1:]
    resolve = runpy.run_path(parser)["resolve"]
    variables, found = dict(os.environ), []
    for files, job in json.loads(Path(requests).read_text()):
        try:
            found.append(resolve(files, job))
        except (Exception, SystemExit) as error:  # argparse refuses by exiting
            found.append(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
        os.environ.clear()  # parsers leave their settings there
        os.environ.update(variables)
    Path(outcomes).write_text(json.dumps(found))


if __name__ == "__main__":
    main()
