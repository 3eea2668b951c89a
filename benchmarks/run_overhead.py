"""What `perfmodel run` adds to a training step. Exits with 1 if that is 1% of 50 ms or more.

    python benchmarks/run_overhead.py

A model with 100 modules and next to no arithmetic trains with and without it, in turn. The cost is
the difference in the CPU time of a step, which other work on the machine disturbs least.
"""

import os
import subprocess
import sys
import tempfile

ROUNDS, STEP_S, LIMIT = 3, 0.05, 0.01
SCRIPT = """
import statistics, time, torch
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Embedding(8, 4), *(torch.nn.Identity() for _ in range(99)))
optimizer, ids, times = torch.optim.SGD(model.parameters()), torch.randint(8, (2, 4)), []
for _ in range(3000):
    start = time.process_time()
    for _ in range(4):
        model(ids).sum().backward()
    optimizer.step()
    times.append(time.process_time() - start)
print(statistics.fmean(times[100:]))
"""


def step_s(*before: str) -> float:
    command = [*before, sys.executable, "-c", SCRIPT]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def main() -> int:
    pairs = [(step_s(), step_s(sys.executable, "-m", "perfmodel", "run")) for _ in range(ROUNDS)]
    alone, watched = map(min, zip(*pairs, strict=True))
    cost = watched - alone
    print(f"{cost * 1e6:.0f} µs for a step of four micro-batches, or {cost / STEP_S:.2%} of 50 ms")
    return int(cost / STEP_S >= LIMIT)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["PERFMODEL_HOME"]:
        sys.exit(main())
