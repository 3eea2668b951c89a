"""The Hugging Face Trainer's console log, trainer_state.json or train_results.json.

The figures are those of `speed_metrics` and `TrainerMemoryTracker` in its trainer_utils.py, and
those that axolotl adds in `AxolotlTrainer.log`.
"""

import re
from collections.abc import Callable

from perfmodel.runs.logs.reading import NUMBER, Reading, number, stated_in, steady
from perfmodel.spec.run import GIB

Values = Callable[[str], list[float]]  # those of the metric whose name has this pattern

_EVALUATING = "eval[_/]runtime"  # of the evaluations on the way, which the runtime takes in
_ROUNDING = 0.0005  # rates are rounded to three decimals, and printed with four digits
_STATED = {
    "training.micro_batch": r"Instantaneous batch size per device = (\d[\d,]{0,12})",
    "training.global_batch": r"Total train batch size \(w\. [^)]{0,80}\) = (\d[\d,]{0,12})",
}
_MEMORY_PARTS = (
    *("before_init_mem_gpu", "init_mem_gpu_alloc_delta"),
    *("train_mem_gpu_alloc_delta", "train_mem_gpu_peaked_delta"),
)
# axolotl's keys, as it spells them now and as it did. MLflow has `_` for a bracket.
_AXOLOTL_MEMORY = {
    "allocated": r"memory/max_(?:mem_)?allocated ?[(_](?i:gib)[)_]",
    "reserved": r"memory/device_(?:mem_)?reserved ?[(_](?i:gib)[)_]",
}
_AXOLOTL_RATE = "(?:tokens/train_per_sec_per_gpu|tokens_per_second_per_gpu)"
METRICS = re.compile(
    f"(train/)?({'|'.join(_AXOLOTL_MEMORY.values())}|{_AXOLOTL_RATE}|train_\\w+_per_second)"
)
# The training loop's progress bar is the first that has no description.
_BAR = re.compile(r"^ *\d+%\|[^|\n]*\| *(\d{1,12})/(\d+) \[([\d:]{4,12})<", re.MULTILINE)
_LOSS = re.compile(r"""['"]loss['"]: """)
_SHORTEST_BAR_S = 20  # the bar counts whole seconds


def read(text: str) -> Reading | None:
    summary = list(re.finditer("train_steps_per_second|train_samples_per_second", text))
    progress = [*_LOSS.finditer(text), *summary]
    if not progress:
        return None
    training = text[: text.rfind("train_s")].rpartition("Running training")[2]
    reading = of_metrics(lambda key: _values(training if key == _EVALUATING else text, key))
    reading.end = max(match.end() for match in progress)
    reading.stated = stated_in(text, _STATED)
    ticks = _ticks(text)
    if not summary:
        reading.step_time_s = _seconds_by_the_bar(ticks)
    if reading.step_time_s or reading.labels_per_s_per_gpu:
        reading.steps = len(ticks) or len(_LOSS.findall(text))
    return reading


def of_metrics(values: Values) -> Reading:
    reading = Reading(framework="transformers")
    _read_summary(values, reading)
    for kind, key in _AXOLOTL_MEMORY.items():
        if sizes := values(key):  # each is the peak since the one before
            reading.memory_gib[kind] = max(sizes)
    if rates := values(_AXOLOTL_RATE):
        reading.labels_per_s_per_gpu = steady(dict(enumerate(rates))) or rates[0]
    parts = [values(key)[-1:] for key in _MEMORY_PARTS]
    if all(parts):
        reading.memory_gib = {"allocated": sum(part[0] for part in parts) / GIB}
    return reading


def _read_summary(values: Values, reading: Reading) -> None:
    def last(key: str) -> float:
        return (values(key) or [0.0])[-1]

    steps, samples = last("train_steps_per_second"), last("train_samples_per_second")
    runtime = last("train_runtime")
    evaluating = sum(values(_EVALUATING))
    training = 1 - evaluating / runtime if 0 < evaluating < runtime else 1.0
    if steps:
        reading.step_time_s = training / steps
    if samples:
        reading.samples_per_s = samples / training
    if steps and samples:
        least = (samples - _slack(samples)) / (steps + _slack(steps))
        reading.samples_per_step = (least, (samples + _slack(samples)) / (steps - _slack(steps)))
    # The Trainer's, TRL's and axolotl's count.
    tokens = last("num_input_tokens_seen") or last("num_tokens") or last("tokens/total")
    if tokens and runtime and steps:
        reading.tokens_per_step = tokens / (last("global_step") or runtime * steps)


def _slack(rate: float) -> float:
    return min(_ROUNDING * max(rate, 1), rate / 2)


def _values(text: str, key: str) -> list[float]:
    """A metric's values, from printed dicts, JSON, and the table that `log_metrics` prints."""
    pattern = rf"""\b{key}(?:['"]: ['"]?| += +)(-?)((?:\d+:\d\d:)?{NUMBER})(MB)?"""
    return [
        _seconds(digits.rstrip(",")) * (-1 if minus else 1) * (1 << 20 if in_mib else 1)
        for minus, digits, in_mib in re.findall(pattern, text)
    ]


def _seconds(clock: str) -> float:
    """A plain number, or a time like 1:02:03."""
    parts = reversed(clock.split(":"))
    return float(sum(number(part or "0") * 60**place for place, part in enumerate(parts)))


def _ticks(text: str) -> dict[int, float]:
    """The seconds after which the bar first showed each step."""
    bars = _BAR.findall(text)
    return {
        int(done): _seconds(clock)
        for done, total, clock in reversed(bars)
        if total == bars[0][1] and int(done)
    }


def _seconds_by_the_bar(ticks: dict[int, float]) -> float | None:
    if not ticks:
        return None
    first, last = min(ticks), max(ticks)
    steps, seconds = last - first, ticks[last] - ticks[first]
    return seconds / steps if steps > 0 and seconds >= _SHORTEST_BAR_S else None
