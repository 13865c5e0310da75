"""TRL's and transformers' trainers on a job. Each function leaves one window's gradient.

They run their own samplers, collators and steps, and are spared the rest of their loops.
"""

import tempfile
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import tokenizers
import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

from prefix_jobs import Job, Row, collate

Backward = Callable[[int], None]


def _options(job: Job, size: int, count: int) -> dict[str, Any]:
    return {
        "output_dir": tempfile.gettempdir(), "report_to": "none", "save_strategy": "no",
        "use_cpu": job.device.type == "cpu", "bf16": job.shape.bf16,
        "activation_checkpointing": False,
        "dataloader_pin_memory": False, "per_device_train_batch_size": size,
        "gradient_accumulation_steps": count // size,
    }  # fmt: skip


def _stepping(trainer: Any, windows: Sequence[Any]) -> Backward:
    trainer.accelerator.prepare_model(trainer.model)
    loaders = []
    for window in windows:
        trainer.train_dataset = window
        loaders.append(trainer.get_train_dataloader())

    def backward(at: int) -> None:
        count = trainer.args.gradient_accumulation_steps
        batches, items = trainer.get_batch_samples(iter(loaders[at]), count, trainer.args.device)
        trainer.current_gradient_accumulation_steps = len(batches)
        for batch in batches:
            trainer.training_step(trainer.model, batch, items)

    return backward


def transformers(job: Job, size: int, order: str) -> Backward:
    options = _options(job, size * job.shape.times, len(job.windows[0]))
    arguments = hf.TrainingArguments(**options, train_sampling_strategy=order)
    return _stepping(hf.Trainer(job.twin(), arguments, collate), job.windows)


def trl(job: Job, size: int, **options: Any) -> Backward:
    """TRL makes logits only for the labels where it has Triton. Here it does so on any device."""
    make = {"tokens": _sft, "dpo": _dpo, "grpo": _grpo}[job.shape.loss]
    backward = make(job, size * job.shape.times, **options)
    return mock.patch("trl.trainer.utils._use_triton", mock.Mock(return_value=True))(backward)


def _sft(job: Job, size: int, **options: Any) -> Backward:
    from datasets import Dataset  # noqa: PLC0415 (the other engines run without these)
    from trl import SFTConfig, SFTTrainer  # noqa: PLC0415

    config = SFTConfig(max_length=None, **_options(job, size, len(job.windows[0])), **options)
    windows, tokenizer = list(map(Dataset.from_list, job.windows)), _tokenizer()
    trainer = SFTTrainer(job.twin(), config, train_dataset=windows[0], processing_class=tokenizer)
    return _stepping(trainer, windows)


def _dpo(job: Job, size: int) -> Backward:
    from datasets import Dataset  # noqa: PLC0415
    from trl import DPOConfig, DPOTrainer  # noqa: PLC0415

    def pair(chosen: Row, rejected: Row) -> Row:
        (prompt, first), (_, second) = _parts(chosen), _parts(rejected)
        return {"prompt_ids": prompt, "chosen_ids": first, "rejected_ids": second}

    trainer = DPOTrainer(
        job.twin(),
        job.twin(),
        DPOConfig(max_length=None, **_options(job, size, len(job.windows[0]) // 2)),
        train_dataset=Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}]),
        processing_class=_tokenizer(),
    )
    windows = [list(map(pair, rows[::2], rows[1::2])) for rows in job.windows]
    return _stepping(trainer, list(map(Dataset.from_list, windows)))


def _grpo(job: Job, size: int) -> Backward:
    """The completions are given, so this is the update alone."""
    from datasets import Dataset  # noqa: PLC0415
    from trl import GRPOConfig, GRPOTrainer  # noqa: PLC0415

    count = len(job.windows[0])
    trainer = GRPOTrainer(
        job.twin(),
        lambda **_: [0.0],
        GRPOConfig(num_generations=job.shape.answers, **_options(job, size, count)),
        train_dataset=Dataset.from_list([{"prompt": "a"}]),
        processing_class=_tokenizer(),
    )
    trainer.accelerator.prepare_model(trainer.model)
    trainer.current_gradient_accumulation_steps = count // size

    def backward(at: int) -> None:
        tokens = torch.tensor(sum(len(_parts(row)[1]) for row in job.windows[at]))
        for start in range(0, count, size):
            rows = job.windows[at][start : start + size]
            inputs = {"advantages": collate(rows)["advantages"], "num_items_in_batch": tokens}
            for part, (name, side) in enumerate([("prompt", "left"), ("completion", "right")]):
                ids = [torch.tensor(_parts(row)[part]) for row in rows]
                inputs[f"{name}_ids"] = pad_sequence(ids, True, 2, side)
                inputs[f"{name}_mask"] = pad_sequence(
                    list(map(torch.ones_like, ids)), True, 0, side
                )
            moved = {key: value.to(job.device) for key, value in inputs.items()}
            trainer.compute_loss(trainer.model, moved).backward()

    return backward


def _parts(row: Row) -> tuple[list[int], list[int]]:
    prompt = row["labels"].count(-100)
    return row["input_ids"][:prompt], row["input_ids"][prompt:]


def _tokenizer() -> Any:
    """The rows are tokens already, so it only has to name the padding."""
    words = tokenizers.models.WordLevel({"a": 0, "b": 1, "end": 2}, unk_token="a")
    return hf.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="end", eos_token="end"
    )
