"""Which calibration answers a job whose cluster has no runs."""

import pytest

import perfmodel
from perfmodel.runs import store
from perfmodel.spec.run import Measured, Run


def answer(cluster, micro_batch=2):
    training = {"seq_len": 512, "micro_batch": micro_batch}
    hardware = {"gpu": "L4", "cluster": cluster}
    return perfmodel.predict({"model": "gpt2", "hardware": hardware, "training": training})


def seconds(cluster):
    return answer(cluster).throughput.step_time_s


@pytest.fixture
def calibrate(main):
    def on(slowness):
        for cluster, factors in slowness.items():
            for size, factor in enumerate(factors, 1):
                found = answer(cluster, size)
                time = factor * found.throughput.step_time_s.value
                store.add(
                    [
                        Run(
                            id=str(size),
                            job=found.job,
                            measured=Measured(outcome="ok", step_time_s=time),
                        )
                    ]
                )
        assert main("calibrate").returncode == 0

    return on


@pytest.mark.parametrize(("measured", "asked"), [(None, "new"), ("old", None), ("old", "OLD")])
def test_the_nearest_runs_stand_in_and_narrow_no_interval(calibrate, measured, asked):
    before = seconds(asked)
    calibrate({measured: (2, 2, 2)})
    found, after = answer(asked), seconds(asked)
    assert found.calibration
    assert "so the calibration of the runs that name" in found.warnings[0]
    assert after.value == seconds(measured).value == pytest.approx(2 * before.value, rel=0.1)
    assert after.high / after.low >= 0.99 * before.high / before.low
    assert answer(measured).warnings == []


def test_named_clusters_stay_apart_and_are_told_of(calibrate):
    before = seconds(None)
    calibrate({"east": (2, 2, 2), "west": (3, 3, 3)})
    for cluster in (None, "north"):
        found = answer(cluster)
        assert (found.calibration, seconds(cluster)) == (None, before)
        assert "set hardware.cluster to 'east' or 'west'" in found.warnings[0]


def test_a_cluster_whose_runs_led_to_no_correction_borrows_none(calibrate):
    calibrate({None: (2, 2, 2), "even": (1.3, 0.77)})
    assert (answer("even").calibration, answer("even").warnings) == (None, [])
