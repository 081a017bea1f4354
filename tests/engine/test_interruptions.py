"""Real processes, stopped by real signals."""

import random
import signal
import socket
import time

from tests.engine.launching import (
    assert_same_losses,
    finish,
    launch,
    rounds_saved,
    run,
    wait_for_checkpoint,
)


def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(tmp_path):
    algorithms = "fedfusion:max_steps=25 scaffold:server=fedadam"
    flags = f"--algorithm {algorithms} --rounds 12 --clients-per-round 3 --devices 1"
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert run(whole, flags) == 0
    flags += " --resume --checkpoint-every 1"
    chance = random.Random(0)
    stops = [(0, signal.SIGKILL), (4, signal.SIGINT), (12, signal.SIGKILL), (16, signal.SIGTERM)]
    for after, number in stops:
        process = launch(broken, flags)
        wait_for_checkpoint(process, broken, max(after, rounds_saved(broken)))
        time.sleep(chance.uniform(0, 0.15))
        process.send_signal(number)
        finish(process, (-number, 128 + number))
    finish(launch(broken, flags))
    for name in ("metrics.csv", "weights.csv", "allocations.csv"):
        assert (broken / name).read_text() == (whole / name).read_text()


def test_two_processes_agree_with_one_and_resume_after_one_is_killed(tmp_path, monkeypatch):
    flags = "--algorithm scaffold --model linear --rounds 30 --devices 1"
    assert run(tmp_path / "one", flags) == 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")

    def pair():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            hosts = f"--coordinator 127.0.0.1:{probe.getsockname()[1]} --processes 2"
        shared = f"{flags} {hosts} --resume --checkpoint-every 1"
        # The second process is given a folder of its own, to show that it needs and makes none.
        return [launch(tmp_path / f"host{i}", f"{shared} --process-id {i}") for i in (0, 1)]

    processes = pair()
    try:
        wait_for_checkpoint(processes[0], tmp_path / "host0", 1)
        processes[1].kill()
        finish(processes[0], (2,))
        assert rounds_saved(tmp_path / "host0") < 30
        processes += pair()
        outputs = [finish(process) for process in processes[2:]]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert "Accuracy" in outputs[0] and "Accuracy" not in outputs[1]
    assert not (tmp_path / "host1").exists()
    assert not list(tmp_path.glob("cache/fedfusion-jax/*/*"))  # a cached program deadlocks
    assert_same_losses(tmp_path / "host0", tmp_path / "one")
