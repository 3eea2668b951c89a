"""Two real users of one home. The code is imported as root, since they may not read it."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    os.name != "posix" or os.geteuid() != 0, reason="only root can act as other users"
)

TEAM, ANN, BEN = 4400, 4401, 4402
# Each line of input is a user, a umask and what they do; each line of output is what came of it.
USERS = f"""
import os, sys, tempfile
from pathlib import Path
import pyarrow.compute
from perfmodel.collect.claims import StoredClaims
from perfmodel.hooks.ranks import claim_by_file
from perfmodel.predictor.calibration import calibration_file
from perfmodel.runs import store
from perfmodel.spec.errors import BadInput
from perfmodel.spec.home import home
from perfmodel.spec.site import read_site
from tests.runs_of import run_from_dict
JOB = {{"model": "gpt2", "hardware": {{"gpu": "T4"}}, "training": {{"seq_len": 64}}}}
def add(name, folder=None):
    run = run_from_dict({{"id": name, "job": JOB, "measured": {{"outcome": "ok"}}}})
    return store.add([run], folder)
def claim(name):
    claims = StoredClaims("purpose", list)
    taken = claims.claim("job")
    claims.close()
    return taken and claim_by_file(name, home())
with tempfile.TemporaryDirectory() as folder:
    add("first", Path(folder))
os.setgroups([{TEAM}])
for line in sys.stdin:
    os.environ["PERFMODEL_HOME"], user, umask, action = line.split(" ", 3)
    os.umask(int(umask, 8)), os.setegid(int(user)), os.seteuid(int(user))
    try:
        print(eval(action), flush=True)
    except BadInput as error:
        print(error, flush=True)
    os.seteuid(0)
"""


@pytest.fixture(scope="module")
def users():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", USERS], **pipes) as process:
        yield process


@pytest.fixture
def team_home():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are closed to others
        os.chown(folder, ANN, TEAM)
        yield Path(folder)


@pytest.fixture
def act(users, team_home):
    def as_user(user, action, umask="022"):
        print(team_home, user, umask, action, file=users.stdin, flush=True)
        return users.stdout.readline().strip()

    return as_user


@pytest.mark.parametrize("umask", ["022", "077"])
@pytest.mark.parametrize("mode", [0o2775, 0o770, 0o777], ids=oct)
def test_whoever_may_write_to_the_home_can_use_all_of_it(act, team_home, mode, umask):
    team_home.chmod(mode)
    for count, user in enumerate((ANN, BEN, 0, ANN), 1):
        assert act(user, f"add('{count}'), len(store.load())", umask) == f"(1, {count})"
        assert act(user, f"calibration_file.install(b'{count}')", umask) == "None"
        assert act(user, f"claim('{count}')", umask) == "True"
    assert act(BEN, "calibration_file.undo(), store.remove(['1'])", umask) == "(True, 1)"


@pytest.mark.parametrize("umask", ["022", "077"])
@pytest.mark.parametrize("mode", [0o755, 0o700], ids=oct)
def test_a_second_user_is_told_a_command_that_lets_them_in(act, team_home, mode, umask):
    team_home.chmod(mode)
    assert act(ANN, "add('a')", umask) == "1"
    assert not (team_home / "runs").stat().st_mode & 0o022
    told = act(BEN, "add('b')", umask)
    subprocess.run(
        re.search("`(.*)`", told)[1], shell=True, check=True, user=ANN, extra_groups=[TEAM]
    )
    assert [act(user, f"add('{user}')", umask) for user in (BEN, ANN)] == ["1", "1"]


def test_a_sticky_home_shares_its_store_and_names_what_keeps_the_calibration(act, team_home):
    os.chown(team_home, 0, 0)
    team_home.chmod(0o1777)
    assert [act(user, f"add('{user}')") for user in (ANN, BEN)] == ["1", "1"]
    act(ANN, "calibration_file.install(b'a')")
    assert "chmod -R a+rwX,-t" in act(BEN, "calibration_file.install(b'b')")


def test_a_private_file_of_defaults_is_told_of(act, team_home):
    team_home.chmod(0o2770)
    act(ANN, "Path(os.environ['PERFMODEL_HOME'], 'site.yaml').write_text('gpu: T4')", "077")
    assert "chmod -R g+rwX" in act(BEN, "read_site().warnings")


def test_a_read_only_home_of_version_1_opens(act, team_home):
    old = Path(__file__).parents[1] / "promises/0e6a9ef/home/runs"
    subprocess.run(["cp", "-r", old, team_home], check=True)
    subprocess.run(["chmod", "-R", "a=rX", team_home], check=True)
    assert act(BEN, "len(store.load())") == "19"
