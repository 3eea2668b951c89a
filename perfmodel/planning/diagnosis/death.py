"""The cause of a run's death. The log decides it, and the prediction only where the log cannot."""

from collections.abc import Callable, Mapping

from perfmodel.planning.diagnosis.record import Cause, Diagnosis, diagnosis
from perfmodel.planning.diagnosis.tensors import tensor_of
from perfmodel.readers.write_back import expressible, keys_to_write
from perfmodel.runs.logs.ending import Ending
from perfmodel.spec import words
from perfmodel.spec.answer import Answer
from perfmodel.spec.draft import Draft
from perfmodel.spec.edits import edits
from perfmodel.spec.run import GIB

Answerer = Callable[[Mapping[str, object]], Answer]  # the job's answer, with these fields changed

_OWN_OVERHEAD = 0.06  # of a card: the most that a context and NCCL take, where the log doesn't say
_LEAST_OF_OTHERS = 1.5 * GIB
_FRAGMENTED = 0.08  # of a card, reserved and unused. Less is the allocator's usual waste
_ANOTHER_CARD = 0.1
_WHERE = {
    "loss": "in the loss",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
    "loading": "while the model was loaded",
    "evaluation": "in an evaluation",
    "generation": "while it generated",
}
_SEGMENTS = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."


def diagnose_death(ending: Ending, draft: Draft, answer: Answer, answer_of: Answerer) -> Diagnosis:
    cause = _cause(ending, answer)
    said = [_headline(cause, ending), *_evidence(cause, ending, answer)]
    sizes = {
        "tried_gib": ending.tried,
        "capacity_gib": ending.total,
        "free_gib": ending.free,
        "allocated_gib": ending.allocated,
        "reserved_gib": ending.reserved,
        "other_processes_gib": _of_others(ending) or None,
    }
    measured = {
        "outcome": "oom" if ending.kind in ("device", "driver") else "failed",
        **{name: None if size is None else round(size / GIB, 3) for name, size in sizes.items()},
        "place": ending.place,
        "step": ending.step,
        "message": ending.message,
    }
    return diagnosis(cause, said, _fixes(cause, ending, draft, answer, answer_of), measured, answer)


def _cause(ending: Ending, answer: Answer) -> Cause:
    if ending.kind == "vllm":
        return "generation"
    if ending.kind in ("host", "killed"):
        return "host-memory"
    if ending.kind == "cublas":
        return "unknown"
    tried, free = ending.tried or 0, ending.free or 0
    unused = (ending.reserved or 0) - (ending.allocated or 0)
    if (others := _of_others(ending)) and tried <= free + unused + others:
        return "other-process"
    if ending.place in ("loading", "evaluation", "generation"):
        return ending.place
    if ending.total is None:
        return "too-large" if answer.verdict == "oom" else "unknown"
    is_fragmented = unused >= _FRAGMENTED * ending.total and tried <= unused + free
    return "fragmentation" if is_fragmented else "too-large"


def _of_others(ending: Ending) -> float:
    """What other processes held of the card, if that is worth a word."""
    if ending.total is None or ending.free is None or ending.reserved is None:
        return 0.0
    own = ending.process or ending.reserved + _OWN_OVERHEAD * ending.total
    others = ending.total - ending.free - own
    return others if others >= _LEAST_OF_OTHERS else 0.0


def _gib(size: float | None) -> str:
    return f"{words.figure((size or 0) / GIB)} GiB"


def _headline(cause: Cause, ending: Ending) -> str:
    unused = (ending.reserved or 0) - (ending.allocated or 0)
    by_kind = {
        "vllm": "vLLM refused to start: its share of the GPU was not free, or was too small.",
        "host": "The host's RAM ran out, not the GPU's memory.",
        "killed": "The process got SIGKILL, which most often means that the host's RAM ran out. "
        "`dmesg`, or Slurm's `sacct`, would confirm it.",
        "cublas": "cuBLAS could not start. A full GPU does that, and so does a token id that is "
        "beyond the vocabulary.",
    }
    by_cause = {
        "too-large": "The job is too large for the GPU.",
        "other-process": f"Other processes held {_gib(_of_others(ending))} of the GPU.",
        "fragmentation": f"The memory was there, in pieces: PyTorch held {_gib(unused)} unused.",
        "loading": "Memory ran out before training began.",
        "evaluation": "Training fitted, and the evaluation did not.",
        "generation": "Memory ran out in generation, not in training.",
        "unknown": "The GPU's memory ran out, and the log has no figures to say why.",
    }
    return by_kind.get(ending.kind) or by_cause[cause]


def _evidence(cause: Cause, ending: Ending, answer: Answer) -> list[str]:
    memory, said = answer.memory, []
    if cause == "host-memory":
        return [f"Offloading takes {words.host_memory(answer)}."] * bool(memory.host_gib)
    if ending.tried:
        when = [_WHERE.get(ending.place or ""), ending.step and f"after step {ending.step:,}"]
        held = f", with {_gib(ending.allocated)} of {_gib(ending.total)} allocated"
        text = " ".join([f"It asked for {_gib(ending.tried)}", *map(str, filter(None, when))])
        said.append(f"{text}{held if ending.total else ''}.")
        if tensor := tensor_of(answer.job, ending.tried, ending.place == "loss"):
            said.append(f"{_gib(ending.tried)} is {tensor}.")
    said.append(f"Predicted: {words.outcome(answer.verdict)}, {words.fullness(answer)}.")
    if ending.total and abs(ending.total / GIB / memory.capacity_gib - 1) > _ANOTHER_CARD:
        said.append("That is for another card than the log's: name it with --gpu.")
    elif cause == "too-large" and answer.verdict == "fits":
        said.append("So the run differs from this job, or perfmodel is wrong: see what it assumed.")
    elif cause != "too-large" and answer.verdict == "oom" and not answer.job.generation:
        said.append("So it would not fit even without this.")
    if cause == "too-large" and (ending.step or 0) > 1:
        said.append(
            "Earlier steps fitted, so this batch was longer, or memory grows with each step."
        )
    return said


def _fixes(
    cause: Cause, ending: Ending, draft: Draft, answer: Answer, answer_of: Answerer
) -> list[str]:
    job = answer.job
    if cause == "too-large" and answer.verdict == "fits":
        answer = _on_a_smaller_card(answer, answer_of)
    ways = [
        f"{'Or set' if place else 'Set'} {', '.join(edits(way.own_keys))}. {way.note or ''}".strip()
        for place, way in enumerate(answer.suggestions)
    ]
    own: list[str] = []
    if cause == "other-process":
        own = ["End them, or choose a free GPU with CUDA_VISIBLE_DEVICES: `nvidia-smi` lists them."]
    elif cause == "fragmentation" and not job.training.expandable_segments:
        own = [_SEGMENTS]
    elif cause == "loading":
        own = ["Load the weights in 16 bits, and let a sharded job load them on the CPU first."]
    elif cause == "evaluation":
        own = _set(draft, answer, "training.eval_batch", 1) or ["Use a smaller evaluation batch."]
        own.append("If metrics keep the logits, set the Trainer's eval_accumulation_steps: 1.")
    elif cause == "generation":
        own = [] if ways else _of_generation(ending, draft, answer)
    elif cause == "host-memory":
        less = "Offload less, or ask" if job.training.offload else "Use fewer data workers, or ask"
        return [f"{less} for more RAM. Each rank that loads the whole model needs its own copy."]
    elif cause == "unknown":
        own = ["Run it again with CUDA_LAUNCH_BLOCKING=1, and watch `nvidia-smi`."]
    needs_ways = cause in ("too-large", "generation") or answer.verdict == "oom" or not own
    return own + ways * needs_ways or [words.NO_WAY_OUT]


def _on_a_smaller_card(answer: Answer, answer_of: Answerer) -> Answer:
    """A job that fits has no ways out. These are for the least memory that has any."""
    need = answer.memory.allocated_gib
    for gib in (need.value, (need.value + need.high) / 2, need.high):
        if (answer := answer_of({"hardware.memory_gib": gib})).suggestions:
            break
    return answer


def _of_generation(ending: Ending, draft: Draft, answer: Answer) -> list[str]:
    generation = answer.job.generation
    if ending.kind != "vllm" and not (generation and generation.engine == "vllm"):
        return ["Generate fewer completions at a time, or shorter ones."]
    is_starved = ending.kind == "vllm" and "Free memory" not in ending.message
    if generation:
        share = round(generation.memory_fraction + (0.1 if is_starved else -0.1), 2)
        if 0 < share < 1 and (fix := _set(draft, answer, "generation.memory_fraction", share)):
            return fix
    return [f"{'Raise' if is_starved else 'Lower'} vLLM's gpu_memory_utilization."]


def _set(draft: Draft, answer: Answer, name: str, value: object) -> list[str]:
    keys = keys_to_write(draft, answer.job, {name: value}) if name in expressible(draft) else {}
    return [f"Set {', '.join(edits(keys))}."] if keys else []
