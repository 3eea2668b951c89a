"""nanotron's log: `train_step_logs` in its trainer.py, and `log_memory` in its logging."""

import re

from perfmodel.runs.logs.reading import MIB_IN_GIB, NUMBER, Reading, number, steady

# Figures have three digits and a suffix. Versions that drop `elapsed_` count the batch in tokens.
_ITERATION = re.compile(
    r"iteration: (?P<step>\d{1,12}) / \d+ \|.{0,200}? (?P<early>elapsed_)?time_per_iteration_ms: "
    rf"(?P<ms>{NUMBER})(?P<suffix>[KM]?) \|(?:.{{0,200}}? global_batch_size: (?P<batch>\d+) \|)?"
)
_MEMORY = re.compile(rf"Peak allocated:? ({NUMBER})MiB\.? Peak reserved: ({NUMBER})MiB")
_SECONDS = {"": 1e-3, "K": 1, "M": 1e3}


def read(text: str) -> Reading | None:
    lines, reports = list(_ITERATION.finditer(text)), _MEMORY.findall(text)
    if not lines:
        return None
    times = {int(line["step"]): number(line["ms"]) * _SECONDS[line["suffix"]] for line in lines}
    reading = Reading(
        framework="nanotron", end=lines[-1].end(), steps=len(times), step_time_s=steady(times)
    )
    if lines[-1]["early"] and lines[-1]["batch"]:
        reading.stated["training.global_batch"] = int(lines[-1]["batch"])
    if reports:
        allocated, reserved = (max(map(number, sizes)) for sizes in zip(*reports, strict=True))
        reading.ranks = {0}
        reading.memory_gib = {
            "allocated": allocated / MIB_IN_GIB,
            "reserved": reserved / MIB_IN_GIB,
        }
        if not _MEMORY.search(text, lines[0].end()):
            reading.memory_set_aside = "reported before the second step"
    return reading
