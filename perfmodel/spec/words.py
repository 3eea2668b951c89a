"""The one way to put a job and an answer into words, for a terminal, a log or a message.

A function that gives a list leaves it to its caller to join the items, and to break the lines.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

from perfmodel.spec.answer import Answer, Dependency, Duration, Range, Suggestion
from perfmodel.spec.edits import edits
from perfmodel.spec.job import Job
from perfmodel.spec.model import IMAGE_FAMILIES

SPLITS = ("dp", "tp", "pp", "chunks", "cp", "ep")
# Choices of `facts`.
LAYOUT = (*SPLITS, "zero", "micro_batch", "recompute")
TRAINING = (
    *("seq_len", "micro_batch", "global_batch", "precision", "method", "recompute"),
    "images",
    *SPLITS,
    "zero",
)

NO_WAY_OUT = "No small change is enough. `perfmodel plan` looks for another layout, or more GPUs."
_SUPPORT = {
    "measured": "runs like this one have been measured",
    "near": "similar runs have been measured",
    "far": "no run like this one has been measured",
}
_THOUSANDS = ("", "K", "M", "B", "T")
_CASES = {"fits": "fits in", "tight": "is tight at", "oom": "runs out of memory at"}
_SMALL_SHARE = 0.01  # parts below this are summed as "other"
_TIME_UNITS = (("days", 1 / 24), ("hours", 1), ("minutes", 60), ("seconds", 3600))


def printable(text: str) -> str:
    """A user's text on one line, with nothing in it that could steer a terminal."""
    return "".join(
        letter if letter.isprintable() else " " if letter.isspace() else ascii(letter)[1:-1]
        for letter in text
    )


def plottable(text: str) -> str:
    """matplotlib would read what stands between two dollar signs as a formula."""
    return text.replace("$", r"\$")


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    rounded = float(f"{value:.3g}")
    decimals = max(2 - math.floor(math.log10(rounded)), 0) if rounded > 0 else 0
    return f"{rounded:,.{decimals}f}"


def ranged(value: Range, unit: str) -> str:
    return f"{figure(value.value)} {unit} ({figure(value.low)} to {figure(value.high)})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def chance(probability: float) -> str:
    if probability < 0.01:
        return "under 1%"
    return "over 99%" if probability > 0.99 else f"{probability:.0%}"


def outcome(name: str) -> str:
    """An answer's verdict, or how a run ended."""
    return "out of memory" if name == "oom" else name


def outcomes(counts: Mapping[str, int]) -> str:
    """How many runs ended in each way."""
    names = [name for name in ("ok", "oom", "failed") if name in counts]
    return ", ".join(f"{counts[name]:,} {outcome(name)}" for name in names)


def step_time(seconds: float) -> str:
    return f"{figure(seconds)} s a step"


def gpus(count: int, gpu: str) -> str:
    return f"{count} × {gpu}"


def hardware(job: Job) -> str:
    return gpus(job.hardware.gpus, job.hardware.gpu)


def model_name(job: Job) -> str:
    model = job.model
    return model.name or f"{model.family} {model.layers}L×{model.hidden}"


def recompute(job: Job) -> str:
    kind, share = job.training.recompute, job.training.recompute_fraction
    return f"{kind} on {share:.0%}" if share < 1 else kind


def facts(job: Job, names: Iterable[str]) -> list[str]:
    """Those of the named facts of which there is something to say."""
    every = _facts(job)
    return [every[name] for name in names if every[name]]


def describer(jobs: Sequence[Job]) -> Callable[[Job], str]:
    """Describes one of these jobs by the facts in which they differ."""
    every = [_facts(job) for job in jobs]
    names = [name for name in every[0] if name not in ("dp", "global_batch")]  # those follow
    differing = [name for name in names if len({each[name] for each in every}) > 1]
    return lambda job: ", ".join(facts(job, differing or names))


def _facts(job: Job) -> dict[str, str]:
    training, parallel = job.training, job.parallel
    sizes = {name: getattr(parallel, name) for name in SPLITS}
    return {
        "model": model_name(job),
        "hardware": hardware(job),
        "method": training.method,
        "precision": training.precision,
        "seq_len": f"{training.seq_len:,} tokens",
        "images": f"{training.images:g} × {training.image_tokens:,} image tokens"
        if training.images
        else "",
        "micro_batch": f"micro-batch {training.micro_batch}",
        "grad_accum": f"accum {training.grad_accum}" if training.grad_accum > 1 else "",
        "global_batch": f"global batch {training.global_batch:,}",
        **{name: f"{name} {size}" if size > 1 else "" for name, size in sizes.items()},
        "zero": f"ZeRO-{parallel.zero}" if parallel.zero else "",
        "recompute": f"recompute {recompute(job)}",
        "bucket_mb": f"bucket {parallel.bucket_mb:g} MB" if parallel.bucket_mb else "",
        "offload": f"offload {'+'.join(training.offload)}" if training.offload else "",
        "attention": "" if training.attention == "sdpa" else training.attention,
        "lora_rank": f"rank {training.lora_rank}" if training.lora_rank else "",
    }


def subject(answer: Answer) -> str:
    """What the verdict is of."""
    return f"{model_name(answer.job)} on {hardware(answer.job)} ({risk(answer)})"


def risk(answer: Answer) -> str:
    return f"risk of OOM: {chance(answer.oom_probability)}"


def value(setting: object) -> str:
    """As a job file writes it."""
    return setting if isinstance(setting, str) else msgspec.json.encode(setting).decode()


def deciding(question: str) -> str:
    return f"The verdict depends on this: {question}"


def warnings(answer: Answer) -> list[str]:
    """Without those that repeat a question of `depends_on`."""
    asked = [deciding(dependency.question) for dependency in answer.depends_on]
    return [warning for warning in answer.warnings if warning not in asked]


def cases(dependency: Dependency) -> str:
    """A question's cases in a sentence, and the field that answers it."""
    told = [
        f"{_CASES[case.verdict]} {figure(case.allocated_gib)} GiB if {case.meaning}"
        for case in dependency.cases
    ]
    values = " or ".join(dict.fromkeys(value(case.value) for case in dependency.cases))
    is_told = dependency.field in dependency.cases[0].meaning
    return f"It {'; '.join(told)}. Set {dependency.field}{'' if is_told else f' to {values}'}."


def fullness(answer: Answer) -> str:
    memory = answer.memory
    return f"{figure(memory.allocated_gib.value)} of {figure(memory.capacity_gib)} GiB"


def memory_kinds(answer: Answer) -> list[str]:
    memory = answer.memory
    return [
        ranged(memory.allocated_gib, "GiB allocated"),
        f"{figure(memory.reserved_gib.value)} reserved",
        f"{figure(memory.device_gib.value)} on the device",
    ]


def memory_parts(answer: Answer) -> list[str]:
    return [f"{name} {figure(size)}" for name, size in _largest_first(answer.memory.breakdown_gib)]


def host_memory(answer: Answer) -> str:
    has = answer.job.hardware.host_memory_gib
    ram = f"{figure(has)} GiB of RAM" if has else "RAM"
    return f"{figure(answer.memory.host_gib)} GiB of each node's {ram}"


def speed_of(answer: Answer) -> Range:
    """In the unit of `rate_unit`."""
    images = answer.job.model.family in IMAGE_FAMILIES
    return answer.throughput.samples_per_s if images else answer.throughput.tokens_per_s


def rate_unit(answer: Answer) -> str:
    return "images/s" if answer.job.model.family in IMAGE_FAMILIES else "tokens/s"


def rate(answer: Answer) -> str:
    return f"{figure(speed_of(answer).value)} {rate_unit(answer)}"


def rate_range(answer: Answer) -> str:
    return ranged(speed_of(answer), rate_unit(answer))


def speed(answer: Answer) -> list[str]:
    throughput = answer.throughput
    step = step_time(throughput.step_time_s.value)
    return [rate_range(answer), step, f"MFU {throughput.mfu:.0%}"]


def time_span(hours: Range) -> str:
    """In the unit that suits the best guess."""
    unit, factor = next(each for each in _TIME_UNITS if hours.value * each[1] >= 2 or each[1] > 60)
    return ranged(Range(*(factor * each for each in msgspec.structs.astuple(hours))), unit)


def duration(found: Duration) -> list[str]:
    return [time_span(found.hours), counted(found.steps, "step"), f"{size(found.tokens)} tokens"]


def speed_per_gpu(answer: Answer) -> list[str]:
    throughput = answer.throughput
    flops = f"{figure(throughput.tflops_per_gpu.value)} TFLOP/s"
    return [
        f"{figure(speed_of(answer).value / answer.job.hardware.gpus)} {rate_unit(answer)}",
        flops,
    ]


def size(count: int) -> str:
    """As model cards write it: 124M, 8.03B."""
    power = min(max(len(str(count)) - 1, 0) // 3, len(_THOUSANDS) - 1)
    return f"{figure(count / 1000**power)}{_THOUSANDS[power]}" if power else str(count)


def parameters(answer: Answer) -> list[str]:
    counts = answer.parameters
    others = {"active": counts.active, "trained": counts.trained}
    differing = [f"{size(count)} {name}" for name, count in others.items() if count != counts.total]
    return [f"{size(counts.total)} parameters", *differing]


def time_parts(answer: Answer) -> list[str]:
    parts, whole = answer.throughput.breakdown_s, answer.throughput.step_time_s.value
    return [f"{name} {seconds / whole:.0%}" for name, seconds in _largest_first(parts)]


def support(answer: Answer) -> str:
    calibrated = ", with your calibration" if answer.calibration else ""
    return f"{answer.support}: {_SUPPORT[answer.support]}{calibrated}"


def way_out(suggestion: Suggestion) -> tuple[list[str], list[str]]:
    """What to change, and what the job then takes and gives."""
    answer = suggestion.answer
    results = [f"{figure(answer.memory.allocated_gib.value)} GiB", rate(answer)]
    if answer.duration:
        results.append(time_span(answer.duration.hours))
    if answer.job.training.offload:
        results.append(host_memory(answer))
    return edits(suggestion.own_keys or suggestion.change), results


def _largest_first(parts: dict[str, float]) -> list[tuple[str, float]]:
    least = _SMALL_SHARE * sum(parts.values())
    large = sorted((part for part in parts.items() if part[1] >= least), key=lambda part: -part[1])
    rest = sum(size for size in parts.values() if size < least)
    return [*large, ("other", rest)] if rest >= least / 2 else large
