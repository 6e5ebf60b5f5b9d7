"""`pandora-audit run` as two processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import records_scored

GATE = '[[gates]]\nattack = "update_trace"\nmetric = "auc"\nbelow = 0.65\n'
DYING = """
import os, signal
from pandora_audit.cli.app import app
from pandora_audit.models import ranks, token_stats
add, send = token_stats.StatsStore.add, ranks._send
def add_then_die(store, key, stats):
    add(store, key, stats)
    if len(store.known) >= 20:
        store.flush()
        os.kill(os.getpid(), signal.SIGKILL)
def send_then_die(*message):
    send(*message)
    os.kill(os.getpid(), signal.SIGKILL)
if os.environ["RANK"] == "1":
    {}
app()
"""


@pytest.fixture(autouse=True)
def _on_loopback(pytester, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    Path("pandora-audit.toml").write_text(GATE)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def with_a_dying_rank(patch, flags):
    """Started by hand, since torchrun would end the surviving rank before it could show what it does."""
    shared = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-c", DYING.format(patch), "run", *flags]
    ranks = [subprocess.Popen(command, env=shared | {"RANK": rank}) for rank in "01"]
    try:
        return [rank.wait(120) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_killed_rank_yields_no_verdict_and_two_ranks_finish_with_the_scores_of_one(world, own_cache, capfd):
    Path("out").mkdir()
    Path("out/report.json").write_text('{"verdict": "pass"}')
    flags = [*world.leaky.flags("--"), "--report=out"]
    for patch, scored in [
        ("token_stats.StatsStore.add = add_then_die", ([60, 80], [60, 61])),  # 61 if the other's share was read first
        ("ranks._send = send_then_die", ([120, 120],)),
    ]:
        assert with_a_dying_rank(patch, flags) == [1, -9]
        assert "Another rank stopped, so there is no verdict" in capfd.readouterr().err
        assert not Path("out/report.json").exists()
        assert records_scored(own_cache) in scored

    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "pandora_audit"]
    run = subprocess.run([sys.executable, "-m", "torch.distributed.run", *launch, "run", *flags], timeout=120)
    assert run.returncode == 1
    assert records_scored(own_cache) == [120, 120]
    shared, alone = (world.leaky.audit(cache=cache) for cache in (True, False))
    for attack, within in [("flora", 1e-5), ("update_trace", 1e-2)]:
        expected = alone.membership(attack).member_scores
        assert shared.membership(attack).member_scores == pytest.approx(expected, abs=within)
    assert shared.inputs.models.target._loaded is None  # so the ranks had left all of it in the cache
    [gate] = json.loads(Path("out/report.json").read_text())["gates"]
    assert (gate["verdict"], gate["value"]) == ("fail", pytest.approx(alone.membership("update_trace").auc.value, 1e-3))
