import pytest

from benchmarks import trace_blocks
from benchmarks.trace_grid import TOLERANCE, describe, estimated_bytes, grid, traced

# The grid's first jobs: five families, with adapters, recomputation and each kind of attention.
SAMPLE = grid(9)


@pytest.mark.parametrize("job", SAMPLE, ids=describe)
def test_the_formulas_match_a_trace_of_the_real_model(job):
    assert estimated_bytes(job) == pytest.approx(
        traced(job, "cuda", None).peak_bytes, rel=TOLERANCE
    )


# Experts, gated linear attention, Mamba 2, a short convolution and two towers.
@pytest.mark.parametrize("case", trace_blocks.grid(6), ids=lambda case: describe(case.job))
def test_the_newer_blocks_match_a_trace_too(case):
    trace = trace_blocks.traced(case, None)
    assert estimated_bytes(case.job) == pytest.approx(trace.peak_bytes, rel=trace_blocks.TOLERANCE)
