"""Kill and signal real training jobs at random moments, and check that nothing is lost or changed.

Each process is forked from this one, to spare it the import of torch. A kill counts only if it
ends a job inside `fit`, and a signal only if the job exits with that signal's status.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import gc
import io
import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import time
import warnings
import zipfile
from importlib import metadata
from pathlib import Path

import s3fs  # noqa: F401 (the jobs inherit it)
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from curves import read_curves
from plugins.checkpoint.job import Augmented, build
from plugins.checkpoint.staged import Script, Stage
from s3_server import BUCKET, s3_server
from trainbus.storage import locate
from trainbus_checkpoint import Checkpoint
from trainbus_distributed import DDP
from trainbus_report import CSVLog

EPOCHS, PATIENCE = 10, 120
FORK = multiprocessing.get_context("fork")
BLOWS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1)


@dataclasses.dataclass(frozen=True)
class Setup:
    workers: int = 0
    ranks: int = 1
    background: bool = False
    s3: bool = False
    staged: str = ""  # The kind of data of a script of three fits.


# Each goes with the most blows that one of its runs takes.
SETUPS = [
    (Setup(), 50),
    (Setup(workers=1, ranks=2, background=True), 20),
    (Setup(workers=1), 40),
    (Setup(s3=True, background=True), 15),
    (Setup(background=True), 50),
    (Setup(ranks=2), 25),
    (Setup(workers=1, background=True), 40),
    (Setup(workers=1, ranks=2, s3=True), 10),
    (Setup(staged="epochs", background=True), 30),
    (Setup(staged="mix", ranks=2), 20),
    (Setup(staged="steps", workers=1), 25),
    (Setup(staged="mix", workers=1), 25),
]


def train(folder, setup, seed, lead, rank, group, store, pipe):
    os.setpgid(0, group)
    warnings.simplefilter("error", UserWarning)
    os.dup2(os.open(f"{store}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    plugins = [CSVLog(folder)]
    if setup.ranks > 1:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=setup.ranks)
        plugins.append(DDP(timeout=PATIENCE))

    def data():
        return DataLoader(Augmented(), 4 // setup.ranks, shuffle=True, num_workers=setup.workers)

    options = {"background": setup.background, "every_steps": 4 if setup.s3 else 2}
    if setup.staged:
        length = 6 if setup.staged == "epochs" else 20
        stages = Stage(length, frozen=True), Stage(length, "rmsprop"), Stage(length, new_data=True)
        script = Script(stages, setup.staged, workers=setup.workers)
        trainer = script.trainer([Checkpoint(folder, resume=True, **options), *plugins])

        def fit():
            return {"stages": script.run(trainer)}
    else:
        trainer, fit = build(folder, data, EPOCHS, plugins, seed, **options)
    events = itertools.count()
    for hook in ("loop_context", "batch_end", "eval_batch_start"):
        trainer.on(hook)(lambda: pipe.send("running") if next(events) == lead else None)
    try:
        pipe.send(fit())
    except SystemExit:
        pipe.send(trainer.progress.step)
        raise


def newest(folder):
    """Return the latest saved step, once every checkpoint has been found whole."""
    files = [file for file in locate(folder, "folder").iterdir() if file.suffix == ".ckpt"]
    for file in files:
        assert zipfile.ZipFile(io.BytesIO(file.read_bytes())).testzip() is None
    return max((int(file.stem[5:]) for file in files), default=0)


def attempt(folder, setup, seed, scratch, chance):
    """Start a job, and strike it if there is a `chance`. Return the blow that hit, and its news."""
    jobs, pipes, store = [], [], tempfile.mktemp(dir=scratch)
    # The blow is timed from a random batch, so that a busy machine does not put it at the start.
    lead = chance.randrange(5) if chance else 0
    for rank in range(setup.ranks):
        ours, theirs = FORK.Pipe()
        group = jobs[0].pid if jobs else 0
        job = FORK.Process(
            target=train, args=(folder, setup, seed, lead, rank, group, store, theirs)
        )
        job.start()
        os.setpgid(job.pid, group or job.pid)
        theirs.close()
        jobs.append(job)
        pipes.append(ours)
    number, whole_group = None, True
    try:
        assert all(pipe.poll(PATIENCE) for pipe in pipes), "the job hangs"
        news, *_ = (pipe.recv() for pipe in pipes)
        pause = chance.uniform(0, 0.4 if setup.s3 else 0.05) if chance else 0
        if chance and news == "running" and not pipes[0].poll(pause):
            number = chance.choice(BLOWS)
            whole_group = number == signal.SIGKILL or chance.random() < 0.5
            os.kill(-jobs[0].pid if whole_group else chance.choice(jobs).pid, number)
        for job in jobs:
            job.join(PATIENCE)
        codes, news = {job.exitcode for job in jobs}, None if news == "running" else news
        with contextlib.suppress(EOFError, ConnectionError):
            news = pipes[0].recv() if pipes[0].poll() else news
        assert None not in codes, "the job hangs"
        if isinstance(news, dict):
            return None, news
        if number == signal.SIGKILL:
            return ("SIGKILL" if codes == {-number} else None), None
        if isinstance(news, int):
            assert codes == {128 + number}, codes
            return f"{number.name} to {'the group' if whole_group else 'one process'}", news
        assert number, f"the job failed with {codes}"
        if -number in codes and "lost another rank" in Path(f"{store}.log").read_text():
            codes.discard(1)
        assert codes <= {0, -number}, f"{number.name} ended the job with {codes}"
        return None, None  # The signal came before a fit's loop, or after it.
    except BaseException:
        print(setup, number, whole_group, Path(f"{store}.log").read_text())
        raise
    finally:
        if any(job.exitcode is None for job in jobs):
            os.killpg(jobs[0].pid, signal.SIGKILL)


def run(folder, setup, scratch, chance=None, most=0):
    """Train to the end. Return the outcome, and the blows that hit."""
    hits, step = [], 0
    for seed in itertools.count(1):
        # Only a run that starts afresh may depend on its seed.
        striking = chance if len(hits) < most else None
        blow, news = attempt(folder, setup, seed if step else 0, scratch, striking)
        if isinstance(news, dict):
            curves = read_curves(locate(folder, "folder"))
            del curves["steps_per_second"]
            return (news, curves), hits
        hits += [blow] if blow else []
        step, before = newest(folder), step
        assert step >= before, f"step {before} was lost"
        assert news in (None, step), f"{blow} at step {news} left only step {step}"
    raise AssertionError


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="kills and signals together")
    parser.add_argument("--staged", action="store_true", help="only scripts of several fits")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.update(TRAINBUS_DISABLE="progress", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    # Whatever each job would import or look up is done once, here.
    metadata.entry_points = functools.cache(metadata.entry_points)
    with tempfile.TemporaryDirectory() as folder:
        for epochs in (1, 2):
            data = functools.partial(DataLoader, Augmented(), 4, num_workers=1)
            build(folder, data, epochs, [CSVLog(folder)], background=True)[1]()
    gc.freeze()
    chance, began, expected = random.Random(options.seed), time.monotonic(), {}
    setups = [each for each in SETUPS if each[0].staged or not options.staged]
    blows, where = collections.Counter(), collections.Counter()
    with tempfile.TemporaryDirectory() as scratch, s3_server():
        for number, (setup, most) in enumerate(
            itertools.islice(itertools.cycle(setups), options.seed, None)
        ):
            if (left := options.kills - blows.total()) <= 0:
                break
            if (plain := Setup(setup.workers, setup.ranks, staged=setup.staged)) not in expected:
                expected[plain] = run(f"{scratch}/whole-{number}", plain, scratch)[0]
            folder = f"{BUCKET if setup.s3 else scratch}/{number}"
            outcome, hits = run(folder, setup, scratch, chance, min(most, left))
            assert outcome == expected[plain], f"run {number} differs: {setup}"
            blows.update(hits)
            kinds = (k for k, v in vars(setup).items() if v != getattr(Setup(), k))
            where.update(dict.fromkeys(kinds, len(hits)))
            print(
                f"{time.monotonic() - began:.0f} s, {number + 1} runs, {blows.total()} hits: "
                f"{dict(blows)}, with {dict(where)}",
                flush=True,
            )
    print("No checkpoint was lost, and no weight or log row differs.")


if __name__ == "__main__":
    main()
