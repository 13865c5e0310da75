"""The same work under each engine. Each function trains the network that it is given."""

# ruff: noqa: PLC0415 (a peer is imported only if it takes part)

import contextlib
import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus_accumulate import Accumulate
from trainbus_optim import ClipGradients
from trainbus_report import CSVLog, MLflow, RunRecord
from workloads import NAMES, Batch, Timed, Work

Engine = Callable[[Work, nn.Module, Timed], None]


def plain(
    work: Work, net: nn.Module, data: Timed, *, fused: bool = False, compiled: bool = False
) -> None:
    optimizer = work.optimizer(net.parameters(), **({"fused": True} if fused else {}))
    forward = torch.compile(work.forward) if compiled else work.forward
    if work.accumulate == 1:
        for batch in data:
            loss, _ = forward(net, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return
    for number, batch in enumerate(data, 1):
        (forward(net, batch)[0] / work.accumulate).backward()
        if number % work.accumulate == 0:
            nn.utils.clip_grad_norm_(net.parameters(), work.clip)
            optimizer.step()
            optimizer.zero_grad()


def plain_without_labels(work: Work, net: nn.Module, data: Timed) -> None:
    """The plain loop with the shortcuts that trainbus takes through torch's optimizers."""
    parameters = list(net.parameters())
    optimizer = work.optimizer(parameters)
    step = type(optimizer).step.__wrapped__
    for batch in data:
        loss, _ = work.forward(net, batch)
        for parameter in parameters:
            parameter.grad = None
        loss.backward()
        step(optimizer)


def _module(base: Any, work: Work, net: nn.Module) -> Any:
    class Model(base):
        def training_step(self, batch: Batch) -> Tensor:
            loss, values = work.forward(net, batch)
            if values:
                for name, value in zip(NAMES, values, strict=True):
                    self.log(name, value, on_step=True, on_epoch=True)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return work.optimizer(net.parameters())

    model = Model()
    model.net = net
    return model


class Terminal(io.StringIO):
    """Has the progress bar drawn, as it is for a user."""

    def isatty(self) -> bool:
        return True


class Listener:
    seen = 0

    def batch_end(self, output: object) -> None:
        self.seen += output is not None


def trainbus(
    work: Work, net: nn.Module, data: Any, *, extra: Sequence[str] = (), tracked: bool = False
) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(Terminal()):
        plugins: list[object] = [*extra, *(Listener() for _ in range(work.listeners))]
        plugins += [Accumulate(work.accumulate)] if work.accumulate > 1 else []
        plugins += [ClipGradients(norm=work.clip)] if work.clip else []
        plugins += [CSVLog(folder)] if work.csv else []
        plugins += [RunRecord(folder), MLflow(f"sqlite:///{folder}/mlflow.db")] if tracked else []
        tb.Trainer(plugins, max_epochs=1, device=work.device).fit(
            _module(tb.Module, work, net), data
        )


def lightning(work: Work, net: nn.Module, data: Timed) -> None:
    import lightning.pytorch as pl

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Counter(pl.Callback):
        seen = 0

        def on_train_batch_end(self, *_: object) -> None:
            self.seen += 1

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        pl.Trainer(
            max_epochs=1,
            accelerator=work.device,
            devices=1,
            accumulate_grad_batches=work.accumulate,
            gradient_clip_val=work.clip,
            callbacks=[Counter() for _ in range(work.listeners)],
            logger=work.csv and pl.loggers.CSVLogger(folder),
            enable_progress_bar=False,
            enable_checkpointing=False,
            enable_model_summary=False,
        ).fit(_module(pl.LightningModule, work, net), data)


def under_ignite(work: Work, net: nn.Module, data: Timed) -> None:
    import ignite.engine
    import ignite.metrics

    optimizer = work.optimizer(net.parameters())

    def step(engine: Any, batch: Batch) -> list[Tensor]:
        loss, values = work.forward(net, batch)
        (loss if work.accumulate == 1 else loss / work.accumulate).backward()
        if engine.state.iteration % work.accumulate == 0:
            if work.clip:
                nn.utils.clip_grad_norm_(net.parameters(), work.clip)
            optimizer.step()
            optimizer.zero_grad()
        return values

    engine = ignite.engine.Engine(step)
    for at, name in enumerate(NAMES if work.logged else ()):
        average = ignite.metrics.RunningAverage(output_transform=lambda values, at=at: values[at])
        average.attach(engine, name)
    for _ in range(work.listeners):
        engine.add_event_handler(ignite.engine.Events.ITERATION_COMPLETED, lambda: None)
    engine.run(data)


def under_accelerate(work: Work, net: nn.Module, data: Timed) -> None:
    import accelerate

    accelerator = accelerate.Accelerator(
        cpu=work.device == "cpu", gradient_accumulation_steps=work.accumulate
    )
    net, optimizer = accelerator.prepare(net, work.optimizer(net.parameters()))
    for batch in data:
        with accelerator.accumulate(net):
            loss, values = work.forward(net, batch)
            accelerator.backward(loss)
            if work.clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(net.parameters(), work.clip)
            optimizer.step()
            optimizer.zero_grad()
        if values:  # it keeps no epoch values, and has no tracker here
            accelerator.log(dict(zip(NAMES, values, strict=True)))
