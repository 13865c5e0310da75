"""`strategy_job.py CASE FOLDER` trains, resumes, and compares the saved weights with a loop's."""

import contextlib
import sys

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.utils.data import DataLoader, TensorDataset

import trainbus as tb
from on_gpu.layers import Net, batches, gap, plain, weights
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_deepspeed import DeepSpeed
from trainbus_distributed import DDP, FSDP
from trainbus_optim import ClipGradients
from trainbus_precision import Precision

RANKS = min(2, torch.cuda.device_count())
OFFLOAD = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}
OFFLOAD |= {"zero_force_ds_cpu_optimizer": False}
CASES = {
    "ddp-bf16": lambda: [DDP(RANKS, sync_batchnorm=True), Precision("bf16")],
    "ddp-fp16": lambda: [DDP(RANKS), Precision("fp16", init_scale=256)],
    "fsdp-bf16": lambda: [
        FSDP(RANKS, wrap=nn.Linear, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    ],
    "fsdp-offload": lambda: [FSDP(RANKS, wrap=nn.Linear, offload_policy=CPUOffloadPolicy())],
    "fsdp-meta": lambda: [FSDP(RANKS, wrap=nn.Linear)],
    **{f"deepspeed-{n}": lambda n=n: [DeepSpeed(processes=RANKS, stage=n)] for n in (1, 2, 3)},
    "deepspeed-bf16": lambda: [DeepSpeed(processes=RANKS, stage=2), Precision("bf16")],
    "deepspeed-offload": lambda: [DeepSpeed(config=OFFLOAD, processes=RANKS)],
}


def main(case, folder):
    data = DataLoader(TensorDataset(*batches(1, 96)[0]), 16 // RANKS)
    for epochs in (1, 2):
        plugins = [*CASES[case](), Accumulate(2), ClipGradients(norm=1e3)]
        trainer = tb.Trainer([*plugins, Checkpoint(folder, resume=True)], max_epochs=epochs)
        with torch.device("meta") if "meta" in case else contextlib.nullcontext():
            model = Net("linear")
        trainer.fit(model, data, data)
        assert trainer.device.type == "cuda"
    load_weights(found := Net("linear"), folder)
    distance = gap(weights(found), plain(Net("linear"), batches(), 2, 2)[0], "linear")
    assert distance < (3e-2 if "16" in case else 1e-4), distance
    print("agrees", distance)


if __name__ == "__main__":
    main(*sys.argv[1:])
