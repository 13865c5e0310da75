"""A generated run, set up on a real trainer and watched at every hook."""

import dataclasses
import random

from torch import nn

from support import Unsized, counting
from trainbus.testing import TinyModel
from trainbus_optim import WeightAverage
from trainbus_tools.testing._counters import read_counters
from trainbus_tools.testing._model import configure, samples
from trainbus_tools.testing._run import build_trainer, companions

HOOKS = """
    setup prepare_model restore tune fit_start epoch_start window_size transfer_batch batch_start
    training_step before_zero_grad optimizer_zero_grad before_backward scale_loss backward
    after_backward sync_gradients prepare_gradients transform_gradients before_optimizer_step
    optimizer_step after_optimizer_step train_batch batch_end window_end should_validate
    evaluation_start validation_step evaluation_end step_end epoch_end save_point fit_end
""".split()  # noqa: SIM905


class Counted(TinyModel):
    @property
    def w(self):
        return nn.ParameterList(self.parameters())

    def validation_step(self):
        super().validation_step(samples(99, 2))

    def configure_optimizers(self):
        optimizers, schedulers = configure(self.run, list(self.parameters()), counting)
        return optimizers, [{"scheduler": s, "interval": "step"} for s in schedulers]


class Subject:
    def __init__(self, run, order=0, extra=(), watched=True, indices=None):
        plugins = [*companions(run), WeightAverage(0.5), *extra]
        self.events, self.counts, self.action = [], [], None
        plugins += [self._watcher()] if watched else []
        random.Random(order).shuffle(plugins)
        own = {n: b for n, b in enumerate(run.batches) if indices is None or n in indices}
        self.model = Counted(dataclasses.replace(run, batches=tuple(own.values())))
        items = [samples(index, batch.rows) for index, batch in own.items()]
        self.data = items if run.sized else Unsized(items)
        self.trainer = build_trainer(run, plugins)

    def fit(self):
        return self.trainer.fit(self.model, self.data, [0])

    def _watcher(self):
        def listener(hook):
            def listen(_self, trainer):
                self.events.append((hook, trainer.stage, trainer.progress.batch_idx))
                self.counts.append(read_counters(trainer))
                if self.action:
                    self.action(hook)

            return listen

        return type(
            "Watcher", (), {"name": "watcher", **{hook: listener(hook) for hook in HOOKS}}
        )()
