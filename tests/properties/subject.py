"""A generated run, set up on a real trainer and watched at every hook."""

import math
import random

import attrs

import trainbus as tb
from properties.runs import configure, row_losses, tensors, weights
from support import Unsized
from trainbus_accumulate import Accumulate
from trainbus_metrics import Metrics
from trainbus_optim import ClipGradients, Optimization, SkipNonFinite, WeightAverage
from trainbus_precision import Precision

HOOKS = """
    setup prepare_model restore tune fit_start epoch_start window_size transfer_batch batch_start
    training_step before_zero_grad optimizer_zero_grad before_backward scale_loss backward
    after_backward sync_gradients prepare_gradients transform_gradients before_optimizer_step
    optimizer_step after_optimizer_step train_batch batch_end window_end should_validate
    evaluation_start validation_step evaluation_end step_end epoch_end save_point fit_end
""".split()  # noqa: SIM905


class Shared(tb.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.w = run, weights()

    def training_step(self, batch):
        index, plan = batch
        if plan.fate == "skipped":
            return None
        loss = row_losses(self.w, *tensors(index, plan.rows)).mean()
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=plan.rows)
        if plan.fate == "overflows":
            loss.register_hook(lambda gradient: gradient * math.inf)
        return loss if plan.weight is None else {"loss": loss, "loss_weight": plan.weight}

    def validation_step(self):
        self.log("val_loss", row_losses(self.w, *tensors(99, 2)).mean())

    def configure_optimizers(self):
        optimizers, schedulers = configure(self.run, self.w)
        return optimizers, [{"scheduler": s, "interval": "step"} for s in schedulers]


class Separate(Shared):
    def training_step(self, batch, optimizer_idx):
        return super().training_step(batch)


def trackers(progress):
    inner = [t for counters in progress.optimizers for t in (counters.zero_grad, counters.step)]
    return [attrs.astuple(tracker) for tracker in (progress.batches, *inner)]


class Subject:
    def __init__(self, run, order=0, extra=(), watched=True, indices=None):
        guard = {
            "skip": [SkipNonFinite()],
            "fp16": [Precision("fp16", init_scale=2.0**20)],
            None: [],
        }
        plugins = [
            Optimization(),
            Metrics(),
            Accumulate(run.schedule),
            WeightAverage(0.5),
            *guard[run.guard],
            *extra,
        ]
        plugins += [ClipGradients(norm=2.0)] if run.clip else []
        self.events, self.counts, self.action = [], [], None
        plugins += [self._watcher()] if watched else []
        random.Random(order).shuffle(plugins)
        self.model = (Separate if run.separate else Shared)(run)
        items = [item for item in enumerate(run.batches) if indices is None or item[0] in indices]
        self.data = items if run.sized else Unsized(items)
        self.trainer = tb.Trainer(
            plugins,
            max_epochs=run.epochs,
            max_steps=run.max_steps,
            limit_train_batches=run.limit,
            validate_every=run.validate_every,
            autoload=False,
        )

    def fit(self):
        return self.trainer.fit(self.model, self.data, [0])

    def _watcher(self):
        def listener(hook):
            def listen(_self, trainer):
                self.events.append((hook, trainer.stage, trainer.progress.batch_idx))
                self.counts.append(
                    (trainer.window is None, trainer.progress.step, trackers(trainer.progress))
                )
                if self.action:
                    self.action(hook)

            return listen

        return type(
            "Watcher", (), {"name": "watcher", **{hook: listener(hook) for hook in HOOKS}}
        )()
