"""vLLM refuses to start in two cases that the peak of memory doesn't show, or doesn't explain."""

from perfmodel.physics.memory.generating import Pool
from perfmodel.spec.answer import Verdict
from perfmodel.spec.run import GIB
from perfmodel.spec.words import figure

# Its own activations and CUDA graphs, which it measures at its start: an estimate of the range.
_LEAST_OWN, _MOST_OWN = 0.3 * GIB, 3 * GIB
_SURE, _EVEN = 0.999, 0.5
STARVED = "Raise generation.memory_fraction or generation.tp."


def with_vllm_start(
    pool: Pool, capacity: float, verdict: Verdict, risk: float, warnings: list[str]
) -> tuple[Verdict, float, bool]:
    """The verdict and the risk once the start is counted, and whether the start decides."""
    share, needed = figure(pool.size / GIB), pool.weights + pool.request
    if verdict != "fits" and pool.size + pool.beside > capacity:
        warnings.append(
            f"vLLM would refuse to start: it asks for {share} GiB, and the trainer's weights leave "
            f"{figure(max(capacity - pool.beside, 0) / GIB)}. Lower generation.memory_fraction."
        )
        return verdict, risk, True
    if needed + _MOST_OWN <= pool.size:
        return verdict, risk, False
    is_sure = needed + _LEAST_OWN > pool.size
    warnings.append(
        f"vLLM {'would' if is_sure else 'may'} refuse to start: its share is {share} GiB, its "
        f"weights take {figure(pool.weights / GIB)} and one whole sequence "
        f"{figure(pool.request / GIB)}, and it needs some to work in. {STARVED}"
    )
    if is_sure:
        return "oom", _SURE, True
    return ("tight", _EVEN, True) if verdict == "fits" else (verdict, max(risk, _EVEN), False)
