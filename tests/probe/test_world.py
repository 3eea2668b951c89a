import pytest

from perfmodel.probe.world import World, world


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", World()),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", World(5, 8, 1, 2)),
        ("RANK=1 WORLD_SIZE=2 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", World(1, 2, 0)),
        (
            "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=1 SLURM_STEP_NUM_NODES=2",
            World(9, 16, 1, 2),
        ),
        ("SLURM_PROCID=0 SLURM_NTASKS=16", World()),  # a batch script, before its srun
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4", World(3, 4, 0)),
        ("WORLD_SIZE=many", World()),
    ],
)
def test_the_world_is_read_from_the_launchers_variables(monkeypatch, variables, expected):
    for setting in variables.split():
        monkeypatch.setenv(*setting.split("="))
    assert world() == expected
