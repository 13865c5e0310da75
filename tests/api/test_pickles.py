"""A model that was pickled whole names the modules of the release that wrote it."""

from pathlib import Path

from support import run_python

CHECK = """
import sys, torch
model = torch.load(sys.argv[1], weights_only=False)

import trainbus as tb
from trainbus.testing import TinyModel
tiny = model.tiny
assert (type(model), type(tiny), type(model.schedule)) == (tb.Module, TinyModel, tb.Schedule)
assert (model.progress.step, model.seed) == (2, tb.seed_everything)
assert tiny.loss(next(iter(tiny.data()))).item() == model.loss
trainer = tb.Trainer(max_steps=1, device="cpu")
trainer.fit(tiny, tiny.data())
assert tiny.trainer is trainer and trainer.progress.step == 1
"""


def test_a_model_that_the_first_release_pickled_opens_and_trains_in_a_new_process():
    run_python("-c", CHECK, Path(__file__).with_name("pickled-by-release-1.pt"))
