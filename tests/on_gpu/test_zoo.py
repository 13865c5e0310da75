"""On a GPU too, the zoo's jobs give the results of their plain loops on that GPU."""

import dataclasses

import pytest

from properties.test_zoo import JOBS, outcomes, setups
from properties.zoo.trial import Setup, check

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize("job", JOBS, ids=lambda job: job.__name__)]


def test_a_job_resumes_in_the_middle_of_an_epoch(job, tmp_path):
    kill = "kill", "batch_end", 10
    setup = Setup(job, shuffle="global", every_steps=8, interruptions=(kill,), device="cuda")
    assert check(setup, tmp_path)


def test_a_job_gives_its_plain_loops_results_or_is_refused(job):
    drawn = setups([job], ranks=1).map(lambda setup: dataclasses.replace(setup, device="cuda"))
    assert any(outcomes(0.1, drawn, check))
