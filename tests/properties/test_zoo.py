"""Jobs as users write them give their plain loops' results, under any plugins and interruptions.

That covers the weights, the logged rows and the best checkpoint. The one other outcome is a refusal
before the first update, of a plugin that the job names as unsuited. A warning fails the test.
"""

import tempfile

import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from properties.zoo import generative, optimizers, sequences, supervised
from properties.zoo.job import BATCH, CUTS
from properties.zoo.trial import Setup, check, start

JOBS = [*supervised.JOBS, *generative.JOBS, *sequences.JOBS, *optimizers.JOBS]
# The percentage of the set-ups that have each plugin.
CHANCES = {
    "accumulate": 50,
    "clip": 40,
    "average": 40,
    "micro-batch": 40,
    "regroup": 60,
    "fast-loader": 30,
    "sanity-check": 30,
    "bf16": 25,
    "sweep": 30,
    "csv": 90,
    "checkpoint": 70,
}
UNSUITED_CHANCE = 4
# The hooks in which a run is interrupted, and the last call at which that may happen.
HOOKS = {
    "epoch_start": 3,
    "batch_start": 12,
    "after_backward": 12,
    "before_optimizer_step": 8,
    "after_optimizer_step": 8,
    "batch_end": 12,
    "window_end": 8,
    "validation_step": 3,
    "evaluation_end": 3,
    "step_end": 8,
    "epoch_end": 3,
    "save_point": 8,
    "fit_end": 1,
}


def known_fault(setup):
    """No check can see a balancing loss if a rank's whole first batch goes to one expert."""
    if not (setup.job is supervised.Experts and "micro-batch" in setup.plugins):
        return False
    job, train, _ = start(setup, 0, BATCH * setup.ranks)
    chosen = job.router(next(iter(train))[0]).argmax(1)
    return any(len(chosen[rank :: setup.ranks].unique()) == 1 for rank in range(setup.ranks))


def draw_setup(random, jobs, ranks):
    job = random.choice(jobs)
    plugins = {
        name
        for name, chance in CHANCES.items()
        if random.randrange(100) < (UNSUITED_CHANCE if name in job.unsuited else chance)
    }
    accumulate = random.randint(2, 4) if "accumulate" in plugins else 1
    short_batch = random.random() < 0.5
    if ranks > 1 or plugins & CUTS or (accumulate > 1 and (short_batch or job.weighted)):
        plugins.discard("bf16")  # Other arithmetic would differ by too much to compare.
    hooks = dict(HOOKS)
    if ranks > 1 and "regroup" in plugins:
        del hooks["after_backward"]  # Ranks that cut differently would not be interrupted together.
    interruptions = tuple(
        (random.choice(["stop", "ctrl-c", "exception", "kill"]), hook, random.randint(1, last))
        for hook, last in random.choices(list(hooks.items()), k=random.choice([0, 1, 1, 2, 3]))
    )
    if interruptions:
        plugins.add("checkpoint")
    return Setup(
        job,
        tuple(random.sample(sorted(plugins), len(plugins))),
        accumulate,
        ranks,
        # The plain ranks share an order only if the loader has its own generator.
        shuffle=random.choice([None, "own", "global"] if ranks == 1 else [None, "own"]),
        short_batch=short_batch,
        every_steps=random.choice([None, 1, 2, 5]),
        interruptions=interruptions,
        seed=random.randrange(100),
    )


def setups(jobs, ranks):
    """Draw evenly. Hypothesis's own choices favour a few jobs, and repeat most of an example."""
    return st.randoms(use_true_random=True).map(lambda random: draw_setup(random, jobs, ranks))


def examples(share):
    """A set-up comes from one seed, so there is nothing to shrink."""
    count = max(1, int(settings().max_examples * share))
    return settings(max_examples=count, phases=[Phase.generate], report_multiple_bugs=False)


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.__name__)
def test_an_undisturbed_job_gives_its_plain_loops_results(job, tmp_path):
    assert check(Setup(job), tmp_path)


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.__name__)
def test_a_job_resumes_in_the_middle_of_an_epoch(job, tmp_path):
    kill = "kill", "batch_end", 10
    assert check(Setup(job, shuffle="global", every_steps=8, interruptions=(kill,)), tmp_path)


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.__name__)
def test_each_unsuited_plugin_is_refused_or_exact(job, tmp_path):
    for name in sorted(job.unsuited):
        setup = Setup(job, (name, "csv"), accumulate=2 if name == "accumulate" else 1)
        check(setup, tmp_path / name)


def outcomes(share, drawn, trial):
    """Return whether each set-up was trained. It goes on after a failure, to find them all."""
    trained, failures = [], []

    @examples(share)
    @given(drawn)
    def run(setup):
        assume(not known_fault(setup))
        with tempfile.TemporaryDirectory() as folder:
            try:
                trained.append(trial(setup, folder))
            except Exception as error:
                error.add_note(repr(setup))
                failures.append(error)

    run()
    if failures:
        listed = "".join(f"\n{error!r:.200} {error.__notes__[-1]}" for error in failures)
        raise AssertionError(f"{len(trained)} passed, but not these:{listed}") from failures[0]
    return trained


def test_a_job_gives_its_plain_loops_results_or_is_refused():
    trained = outcomes(0.4, setups(JOBS, ranks=1), check)
    assert trained.count(False) <= len(trained) / 5


def test_a_job_on_two_ranks_gives_the_results_of_plain_ranks(groups):
    def trial(setup, folder):
        first, second = groups[2](lambda rank: check(setup, folder, rank))
        assert first == second
        return first

    # DDP warns that BatchNorm sees only its own rank's rows.
    jobs = [job for job in JOBS if job is not supervised.BatchNormAndDropout]
    assert any(outcomes(0.04, setups(jobs, ranks=2), trial))
