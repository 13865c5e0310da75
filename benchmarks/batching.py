"""The batching plugins end to end, as ratios to a plain loop within one run.

The engines train the same model on the same rows with AdamW, and take turns after each update (for
the MLP, after each epoch). The first turn has the set-up and Regroup's check, and is shown apart.
"""

import argparse
import copy
import functools
import logging
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import trainbus as tb
from text_jobs import Job, pretrained, synthetic
from trainbus_accumulate import Accumulate
from trainbus_precision import Precision
from turns import Turns, in_turns

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
JOBS: Mapping[str, Callable[[int], Job]] = {
    "minilm": functools.partial(pretrained, MINILM),
    "unpadded": functools.partial(pretrained, MINILM, width=16),
    "distilbert": functools.partial(pretrained, "distilbert/distilbert-base-uncased"),
    "distilgpt2": functools.partial(pretrained, "distilbert/distilgpt2", causal=True),
    "synthetic": synthetic,
    "synthetic-tiny": functools.partial(synthetic, width=32, layers=1),
}


@attrs.frozen
class Work:
    job: Job
    batch_size: int
    accumulate: int
    device: torch.device
    bf16: bool

    def loader(self) -> DataLoader[Any]:
        return DataLoader(self.job.rows, self.batch_size, collate_fn=self.job.collate)  # type: ignore[arg-type]


def plain(work: Work, model: nn.Module, optimizer: Any) -> None:
    window = []
    for batch in work.loader():
        window.append(batch)
        if len(window) == work.accumulate:
            weights = [float(work.job.weight(batch)) for batch in window]
            for each, weight in zip(window, weights, strict=True):
                moved = {
                    key: value.to(work.device, non_blocking=True) for key, value in each.items()
                }
                with torch.autocast(work.device.type, torch.bfloat16, work.bf16):
                    loss = model(**moved)["loss"]
                (loss / (sum(weights) / weight)).backward()
            optimizer.step()
            optimizer.zero_grad()
            window = []


def trainbus(work: Work, model: nn.Module, optimizer: Any, plugins: Sequence[object] = ()) -> None:
    listed = [*plugins, Accumulate(work.accumulate), *[Precision("bf16")] * work.bf16]
    trainer = tb.Trainer(listed, max_epochs=1, device=work.device, disable=["progress"])

    @trainer.provide("training_step")
    def step(batch: Any) -> dict[str, Any]:
        return {"loss": model(**batch)["loss"], "loss_weight": work.job.weight(batch)}

    trainer.fit(model, work.loader(), optimizers=optimizer)


def lightning(work: Work, model: nn.Module, optimizer: Any) -> None:
    import lightning.pytorch as pl  # noqa: PLC0415 (the other engines run without it)

    class Module(pl.LightningModule):
        def training_step(self, batch: Any) -> Any:
            return model(**batch)["loss"]

        def configure_optimizers(self) -> Any:
            return optimizer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    module = Module()
    module.model = model
    pl.Trainer(
        max_epochs=1, accelerator=work.device.type, devices=1, logger=False,
        accumulate_grad_batches=work.accumulate, enable_progress_bar=False,
        enable_checkpointing=False, enable_model_summary=False,
        precision="bf16-mixed" if work.bf16 else "32-true",
    ).fit(module, work.loader())  # fmt: skip


def transformers(work: Work, model: nn.Module, optimizer: Any, order: str = "sequential") -> None:
    import transformers as hf  # noqa: PLC0415 (the other engines run without it)

    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder, num_train_epochs=1, per_device_train_batch_size=work.batch_size,
            gradient_accumulation_steps=work.accumulate, train_sampling_strategy=order,
            lr_scheduler_type="constant", max_grad_norm=0, save_strategy="no", report_to=[],
            disable_tqdm=True, use_cpu=work.device.type == "cpu", bf16=work.bf16,
        )  # fmt: skip
        trainer = hf.Trainer(
            model, arguments, work.job.collate, work.job.rows, optimizers=(optimizer, None)
        )
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()


ENGINES: Mapping[str, Callable[[Work, nn.Module, Any], None]] = {
    "plain": plain,
    "trainbus": trainbus,
    "regroup": functools.partial(trainbus, plugins=["regroup"]),
    "lightning": lightning,
    "transformers": transformers,
    "group_by_length": functools.partial(transformers, order="group_by_length"),
}


def compare_on_text(name: str, work: Work, engines: Sequence[str], picture: Path | None) -> None:
    models: dict[str, nn.Module] = {}
    shapes: dict[str, list[int]] = {label: [] for label in engines}

    def loop(label: str, turns: Turns) -> None:
        def note(_model: object, _arguments: object, batch: Any, _output: object) -> None:
            shapes[label].append(batch["input_ids"].numel())
            turns.note_memory()

        model = models[label] = copy.deepcopy(work.job.model).train()
        model.register_forward_hook(note, with_kwargs=True)
        optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
        optimizer.register_step_post_hook(turns.give_way)
        ENGINES[label](work, model, optimizer)

    clocks = in_turns({label: functools.partial(loop, label) for label in engines}, work.device)
    real = sum(len(row["input_ids"]) for row in work.job.rows)
    size = f"{len(clocks['plain'].seconds)} updates of {work.accumulate} x {work.batch_size} rows"
    report(f"{name}, {size}", clocks, models, work.job.model, {
        label: f"{len(passes)} passes, {1 - real / sum(passes):.0%} padding, "
        f"{clocks[label].peak_bytes / 2**20:,.0f} MiB, "
        for label, passes in shapes.items()
    })  # fmt: skip
    if picture is not None:
        from picture import draw  # noqa: PLC0415 (the tables need no matplotlib)

        seconds = {label: sum(clock.seconds[1:]) for label, clock in clocks.items()}
        ratios = {label: own / seconds["plain"] for label, own in seconds.items()}
        draw(
            f"Fine-tuning MiniLM on sentences of mixed length, on the {work.device.type.upper()}",
            ratios,
            picture,
        )


def compare_on_images(epochs: int, device: torch.device) -> None:
    from tasks import fashion  # noqa: PLC0415 (the other rows run without scikit-learn)

    images, labels = (tensor[:6400] for tensor in fashion()[0])
    torch.manual_seed(0)
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    start, models = nn.Sequential(nn.Flatten(), *layers).to(device), {}

    def loop(label: str, plugins: Sequence[str] | None, turns: Turns) -> None:
        model = models[label] = copy.deepcopy(start)
        optimizer = torch.optim.AdamW(model.parameters())
        generator = torch.Generator().manual_seed(0)
        loader = DataLoader(TensorDataset(images, labels), 64, shuffle=True, generator=generator)
        if plugins is None:
            for _ in range(epochs):
                for x, y in loader:
                    loss = F.cross_entropy(model(x.to(device)), y.to(device))
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                turns.give_way()
            return
        trainer = tb.Trainer(plugins, max_epochs=epochs, device=device, disable=["progress"])
        trainer.provide("training_step")(lambda batch: F.cross_entropy(model(batch[0]), batch[1]))
        trainer.on("epoch_end")(lambda: turns.give_way())  # noqa: PLW0108 (a hook takes no *args)
        trainer.fit(model, loader, optimizers=optimizer)

    lists = {"plain": None, "trainbus": [], "fast-loader": ["fast-loader"]}
    lists |= {"fused": ["fused-optimizer"], "both": ["fast-loader", "fused-optimizer"]}
    clocks = in_turns({k: functools.partial(loop, k, v) for k, v in lists.items()}, device)
    report(f"fashion, {epochs} epochs of 100 batches of 64", clocks, models, start, {})
    for fast, slow in (("fast-loader", "plain"), ("both", "fused")):
        if not torch.equal(weights_of(models[fast]), weights_of(models[slow])):
            raise SystemExit(f"{fast} trained to other weights than {slow}.")


def weights_of(model: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def report(
    title: str,
    clocks: Mapping[str, Turns],
    models: Mapping[str, nn.Module],
    start: nn.Module,
    notes: Mapping[str, str],
) -> None:
    """The gap is the distance from the plain loop's weights, over the distance that those moved."""
    first, *usual = clocks["plain"].seconds
    expected = weights_of(models["plain"])
    moved = (expected - weights_of(start)).norm()
    print(f"{title}: the plain loop takes {sum(usual) / len(usual):.3f} s a turn")
    for label, clock in clocks.items():
        ratios = [own / other for own, other in zip(clock.seconds[1:], usual, strict=True)]
        gap = (weights_of(models[label]).to(expected.device) - expected).norm() / moved
        print(
            f"  {label:<16}{sum(clock.seconds[1:]) / sum(usual):.2f} ({min(ratios):.2f} to "
            f"{max(ratios):.2f}), first turn {clock.seconds[0] / first:.2f}, "
            f"{notes.get(label, '')}gap {gap:.1e}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["minilm", "unpadded", "distilbert", "distilgpt2", "fashion"]
    parser.add_argument("--rows", nargs="+", choices=[*JOBS, "fashion"], default=usual)
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument("--turns", type=int, default=8, help="updates, or epochs of the MLP")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--accumulate", type=int, default=4)
    parser.add_argument("--bf16", action="store_true", help="run the text rows under autocast")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--picture", type=Path, help="draw the row `minilm` to this PNG")
    options = parser.parse_args()
    if options.turns < 2:
        parser.error("The first turn is shown apart, so give at least 2 turns.")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="lightning")
    torch.optim.AdamW([torch.zeros(1)])  # The first optimizer imports much, in no engine's turn.
    for name in options.rows:
        if name == "fashion":
            compare_on_images(options.turns, options.device)
            continue
        job = JOBS[name](options.turns * options.accumulate * options.batch_size)
        job.model.to(options.device)
        work = Work(job, options.batch_size, options.accumulate, options.device, options.bf16)
        engines = list(dict.fromkeys(["plain", *options.engines]))
        compare_on_text(name, work, engines, options.picture if name == "minilm" else None)


if __name__ == "__main__":
    main()
