"""Megatron-LM's log: `training_log` and `report_memory` in megatron/training."""

import re

from perfmodel.runs.logs.reading import MIB_IN_GIB, NUMBER, Reading, number, stated_in, steady

_ITERATION = re.compile(
    rf"iteration +(\d{{1,12}})/ *\d+ \|.{{0,200}}?elapsed time per iteration \(ms\): ({NUMBER}) *\|"
    r"(?:.{0,400}?global batch size: +(\d{1,12}) *\|)?"
)
_MEMORY = re.compile(  # its "MB" are 2**20 bytes
    rf"\[Rank (\d{{1,9}})\] \(after (\d{{1,12}}) iterations\) memory \(MB\) \| allocated: {NUMBER}"
    rf" \| max allocated: ({NUMBER}) \| reserved: {NUMBER} \| max reserved: ({NUMBER})"
)
_ARGUMENTS = {
    "hardware.gpus": "world_size",
    "training.seq_len": "seq_length",
    "training.micro_batch": "micro_batch_size",
    "parallel.tp": "tensor_model_parallel_size",
    "parallel.pp": "pipeline_model_parallel_size",
}


def read(text: str) -> Reading | None:
    lines, reports = list(_ITERATION.finditer(text)), _MEMORY.findall(text)
    if not lines:
        return None
    patterns = {name: rf"\b{key} \.{{3,}} (\d{{1,12}})\b" for name, key in _ARGUMENTS.items()}
    reading = Reading(framework="megatron", end=lines[-1].end(), stated=stated_in(text, patterns))
    batch = next((line[3] for line in reversed(lines) if line[3]), None)
    if batch:  # while the batch ramps up, the steps are of another job
        reading.stated["training.global_batch"] = int(batch)
    times = {int(line[1]): number(line[2]) / 1000 for line in lines if line[3] == batch}
    reading.steps, reading.step_time_s = len(times), steady(times)
    if reports:
        ranks, steps, allocated, reserved = zip(*reports, strict=True)
        reading.ranks = set(map(int, ranks))
        reading.memory_gib = {
            "allocated": max(map(number, allocated)) / MIB_IN_GIB,
            "reserved": max(map(number, reserved)) / MIB_IN_GIB,
        }
        if max(map(int, steps)) == 1:
            reading.memory_set_aside = "reported after one step, which ran without optimizer state"
    return reading
