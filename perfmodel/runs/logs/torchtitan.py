"""torchtitan's log: `MetricsProcessor.log` in torchtitan/components/metrics.py."""

import re

from perfmodel.runs.logs.reading import NUMBER, Reading, number, stated_in, steady

# Memory is the peak reserved since the line before. Early versions called the rate wps.
_STEP = re.compile(
    rf"(?<!validate )step: +(?P<step>\d{{1,12}}) +loss:.{{0,80}}?memory: *(?P<memory>{NUMBER})GiB"
    rf".{{0,20}}? [tw]ps: (?P<rate>{NUMBER}) "
)
_RANK = re.compile(r"\[rank(\d{1,9})\]:.{0,200}?step: ")
_STATED = {
    "training.seq_len": r"initialized with .{0,200}?sequence length (\d{1,12})",
    "training.global_batch": r"initialized with .{0,200}?global batch size (\d{1,12})",
}


def read(text: str) -> Reading | None:
    lines = list(_STEP.finditer(text))
    if not lines:
        return None
    rates = {int(line["step"]): number(line["rate"]) for line in lines}
    return Reading(
        framework="torchtitan",
        end=lines[-1].end(),
        steps=len(rates),
        tokens_per_s_per_gpu=steady(rates),
        memory_gib={"reserved": max(number(line["memory"]) for line in lines)},
        ranks=set(map(int, _RANK.findall(text))),
        stated=stated_in(text, _STATED),
    )
