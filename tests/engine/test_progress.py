import time

import tqdm.std

from fedfusion_jax.engine.progress import aside, progress_bar


def test_a_log_gets_a_plain_line_for_each_phase_and_none_for_a_quick_round(capsys):
    with progress_bar(40, "rounds") as bar:
        bar.set_description_str("compiling fedavg")
        for _ in range(40):
            bar.update()
        bar.set_description_str("compiling fedprox")
    lines = capsys.readouterr().err.split("\n")
    assert [line.partition(" [")[0] for line in lines] == [
        "starting: 0/40 rounds",
        "compiling fedavg: 0/40 rounds",
        "compiling fedprox: 40/40 rounds",
        "",
    ]


def test_the_rate_counts_all_the_training_and_none_of_the_compiling(capsys, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(tqdm.std, "time", lambda: now[0])
    with progress_bar(60, "rounds") as bar:
        for name in ("fedavg", "fedprox"):
            with aside(bar, f"compiling {name}", f"training {name}"):
                now[0] += 50
            now[0] += 10
            bar.update(20)
    last = capsys.readouterr().err.splitlines()[-1]
    assert last == "training fedprox: 20/60 rounds [00:10<00:20,  2.00 rounds/s]"
