"""Whether a run that lives is as fast as expected, and what usually explains it if not."""

import re
from collections.abc import Iterator

from perfmodel.planning.diagnosis.record import Diagnosis, diagnosis
from perfmodel.spec import words
from perfmodel.spec.answer import Answer
from perfmodel.spec.run import GIB, Run, memory_bytes

# What a log may show of the cause, and the fix.
_SIGNS = {
    r"NET/Socket ?: ?Using|[Uu]sing network Socket": "NCCL uses plain TCP sockets: check that it "
    "finds InfiniBand or RoCE.",
    r"fast path is not available": "The hybrid layers run in PyTorch's fallback: install their "
    "kernels, as the log says.",
    r"allocator cache flushes|allocation retries": "The allocator keeps emptying its cache: free "
    "some memory, or use expandable segments.",
    r"hit config\.(cache_size|recompile)_limit": "torch.compile recompiles: pad batches to a few "
    "fixed shapes.",
}
_TELLING = 0.1  # of the step
_BY_TERM = {
    "traffic": "Check the links between the GPUs (`nvidia-smi topo -m`, NCCL_DEBUG=INFO): traffic "
    "takes {share} of this step even where they are sound.",
    "host": "The step waits for the host ({share}), so a slow or shared CPU slows it: use a larger "
    "micro-batch.",
    "offloading": "Offloading takes {share} of the step, and follows the host's cores and PCIe.",
    "generation": "Generation takes {share} of the step, and follows the longest completion.",
}
_ALWAYS = (
    "Check that the data loader keeps up, that no other process shares the GPU, and that no power "
    "limit holds its clock down (`nvidia-smi -q -d PERFORMANCE`)."
)


def diagnose_speed(run: Run, seconds: float, text: str, answer: Answer) -> Diagnosis:
    expected = answer.throughput.step_time_s
    measured = {
        "outcome": "ok",
        "step_time_s": seconds,
        "tokens_per_s": run.measured.tokens_per_s,
        **{f"{kind}_gib": size / GIB for kind, size in memory_bytes(run).items()},
    }
    both = (
        f"A step takes {words.figure(seconds)} s, against {words.ranged(expected, 's')} expected."
    )
    if seconds > expected.high:
        times = f"The run is {seconds / expected.value:.1f} times as slow as predicted."
        return diagnosis(
            "slow", [times, both], [*_reasons(text, answer), _ALWAYS], measured, answer
        )
    said = ["The speed is normal.", both]
    if seconds < expected.low:
        said[0] = "The run is faster than expected, as when its samples are shorter than the job's."
    return diagnosis("normal", said, [], measured, answer)


def _reasons(text: str, answer: Answer) -> Iterator[str]:
    yield from (fix for sign, fix in _SIGNS.items() if re.search(sign, text))
    parts, whole = answer.throughput.breakdown_s, answer.throughput.step_time_s.value
    for word, fix in _BY_TERM.items():
        share = sum(seconds for term, seconds in parts.items() if word in term) / whole
        if share >= _TELLING:
            yield fix.format(share=f"{share:.0%}")
