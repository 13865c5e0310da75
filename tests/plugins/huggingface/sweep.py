"""Try the plugin on a tiny model of every class in transformers' tables.

`python tests/plugins/huggingface/sweep.py [NAME ...]` fails if a class is wrong, or if its outcome
is not the one in `sweep.json`, which lists all that are not simply right. `--write` renews that.
"""

import argparse
import collections
import concurrent.futures
import copy
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import warnings
from pathlib import Path

if __name__ in ("__main__", "__mp_main__"):
    os.environ["HF_HUB_OFFLINE"] = "1"  # Some models would look for kernels on the hub.
    resource.setrlimit(resource.RLIMIT_AS, (9 << 30, 9 << 30))  # A few stay huge when shrunk.
    sys.path.insert(0, str(Path(__file__).parents[2]))

import peft
import torch
import transformers as hf
from torch import nn

import trainbus as tb
from plugins.huggingface import zoo
from trainbus_accumulate import Accumulate
from trainbus_batching import Regroup, SharePrefixes
from trainbus_checkpoint import Checkpoint, export
from trainbus_huggingface import HuggingFace, _head, log_probs

LISTED = Path(__file__).with_name("sweep.json")
NOT_BUILT = "cannot be built tiny"


class Subject:
    def __init__(self, name, table, folder):
        self.folder, self.table = folder, table
        self.model = zoo.build(name, table).train()
        self.batch = zoo.batch_for(self.model, table)
        self.parts = [{k: v[rows] for k, v in self.batch.items()} for rows in zoo.PARTS]
        for module in self.model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0  # Or in eval mode its output would vanish.
            if isinstance(module, nn.Dropout):
                module.p = 0.0  # Not every rate is in the configuration.
        torch.manual_seed(0)
        self.model(**self.batch)  # Some models set themselves up in their first call.
        plain = self.copy()
        torch.manual_seed(0)
        loss = plain(**self.batch).loss
        if not loss.isfinite():
            raise ValueError("its loss is not finite")
        loss.backward()
        self.gradient = flat(p.grad for p in plain.parameters() if p.grad is not None)
        self.trained = [p.grad is not None for p in plain.parameters()]

    def copy(self):
        """Rows must not meet in BatchNorm, or no accumulation could equal the large batch."""
        model = copy.deepcopy(self.model)
        for module in model.modules():
            if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d)):
                module.eval().train = lambda mode=True: None
        return model

    def pretrained(self):
        if not (folder := self.folder / "base").exists():
            copy.deepcopy(self.model).save_pretrained(folder)
        torch.manual_seed(0)
        return type(self.model).from_pretrained(folder)

    def assert_same_logits(self, opened, model):
        found = []
        for each in (opened, model):
            torch.manual_seed(0)
            output = each.eval()(**self.batch)
            found.append(output.get("logits", output.get("start_logits")))
        gap = (found[0] - found[1]).nan_to_num(0).norm() / found[1].nan_to_num(0, 0, 0).norm()
        assert gap < 1e-4, f"the logits are {gap:.1e} off"


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def fit(model, data, plugins, val=None, optimizers=None, **limits):
    torch.manual_seed(0)
    trainer = tb.Trainer(plugins, device="cpu", disable=["progress"], **limits)
    return trainer.fit(model, data, val, optimizers=optimizers)


def same_update(subject, *plugins):
    model, gradients = subject.copy(), []

    class Watch:
        def before_optimizer_step(self):
            own = zip(model.parameters(), subject.trained, strict=True)
            gradients.extend(torch.zeros_like(p) if p.grad is None else p.grad for p, t in own if t)

    plugins = [HuggingFace(), Accumulate(3), Watch(), *plugins]
    optimizer = torch.optim.SGD(model.parameters(), 0)
    metrics = fit(model, subject.parts, plugins, subject.parts, optimizer, max_steps=1)
    gap = (flat(gradients) - subject.gradient).norm() / subject.gradient.norm()
    assert gap < 1e-3, f"the gradient is {gap:.1e} off the large batch's"
    return metrics


def accumulation(subject):
    metrics = same_update(subject)
    if "val_perplexity" in metrics:  # This shows that each label has met its own logits.
        gap = abs(torch.tensor(metrics["val_perplexity"]).log() - metrics["val_loss"])
        assert gap < 1e-4, f"the perplexity's logarithm is {gap:.1e} off the loss"


def regroup(subject):
    same_update(subject, Regroup(pass_cost=1))


def share_prefixes(subject):
    if subject.table == "CAUSAL_LM":
        same_update(subject, SharePrefixes())


def labelled_head(subject):
    """`accumulation` has tried the plugin's step. A class that keeps the plain call is listed."""
    if subject.table not in ("CAUSAL_LM", "MASKED_LM"):
        return
    model = subject.copy()
    torch.manual_seed(0)
    found = log_probs(model, subject.batch)
    (-found.sum() / found.count_nonzero()).backward()
    own = zip(model.parameters(), subject.trained, strict=True)
    gradient = flat(torch.zeros_like(p) if p.grad is None else p.grad for p, t in own if t)
    gap = (gradient - subject.gradient).norm() / subject.gradient.norm()
    assert gap < 1e-3, f"the gradient is {gap:.1e} off the plain call's"
    if _head.labelled(model, subject.batch | {"return_dict": True}, always=True) is None:
        raise tb.ConfigurationError("It makes all logits")


def run_and_save(subject, model, folder, steps):
    plugins = [HuggingFace(lr=1e-2, schedule="constant")]
    plugins += (
        [Checkpoint(subject.folder / folder, resume=True, frozen=folder != "lora")]
        if folder
        else []
    )
    fit(model, subject.parts[1:], plugins, max_steps=steps)
    return model


def resume(subject):
    run_and_save(subject, copy.deepcopy(subject.model), "full", 1)
    subject.resumed = run_and_save(subject, copy.deepcopy(subject.model), "full", 2)
    whole = run_and_save(subject, copy.deepcopy(subject.model), None, 2)
    torch.testing.assert_close(subject.resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def full_export(subject):
    export(subject.folder / "full", subject.folder / "model", format="huggingface")
    opened = type(subject.model).from_pretrained(subject.folder / "model")
    subject.assert_same_logits(opened, subject.resumed)


def lora_export(subject):
    try:
        layers = [n for n, m in subject.model.named_modules() if type(m).__name__ in zoo.LAYERS]
        config = peft.LoraConfig(r=2, target_modules=layers, init_lora_weights=False)
        model = peft.get_peft_model(subject.pretrained(), config)
        model(**subject.batch).loss.backward()
        model.zero_grad()
    except Exception as error:
        raise tb.ConfigurationError(f"peft or transformers fails by itself. {error}") from error
    run_and_save(subject, model, "lora", 1)
    export(subject.folder / "lora", subject.folder / "adapter", format="huggingface")
    opened = peft.PeftModel.from_pretrained(subject.pretrained(), subject.folder / "adapter")
    subject.assert_same_logits(opened, model)


CHECKS = [accumulation, regroup, share_prefixes, labelled_head, resume, full_export, lora_export]


def outcome(name, checks=None):
    """Return what is not simply right, by check: "refused: ..." or "WRONG: ..."."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        hf.logging.set_verbosity_error()
        hf.logging.disable_progress_bar()
        try:
            subject = Subject(name, zoo.classes()[name], Path(folder))
        except Exception:
            return {"model": NOT_BUILT}
        found = {}
        for check in (check for check in CHECKS if not checks or check.__name__ in checks):
            try:
                check(subject)
            except tb.ConfigurationError as error:
                reason = str(error).replace(name, "model").replace(folder, "")
                if "does not know what the loss" in reason:
                    return {"model": "refused: its loss is not known"}
                found[check.__name__] = f"refused: {reason.split('. ')[0][:110]}"
            except Exception as error:
                found[check.__name__] = f"WRONG: {type(error).__name__}: {error!s:.200}"
        return found


def apart(name, checks, own=threading.local()):  # noqa: B008 (each thread keeps its process)
    """Try a class in another process. Some tiny models make torch corrupt its memory."""
    for _ in range(2):
        if not hasattr(own, "pool"):
            own.pool = concurrent.futures.ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn")
            )
        try:
            return own.pool.submit(outcome, name, checks).result()
        except concurrent.futures.BrokenExecutor:
            print(f"A process died at {name}.", flush=True)
            del own.pool
    return {"model": "WRONG: it ends its process"}


def kinds(found):
    return {check: text.partition(":")[0] for check, text in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--checks", nargs="+", choices=[check.__name__ for check in CHECKS])
    parser.add_argument("--write", action="store_true")
    given = parser.parse_args()
    names, listed = given.names or list(zoo.classes()), json.loads(LISTED.read_text())
    faults = 0
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(apart, names, [given.checks] * len(names))
        for name, own in zip(names, results, strict=True):
            old = listed.pop(name, {})
            kept = {
                k: v for k, v in old.items() if given.checks and k not in (*given.checks, "model")
            }
            listed |= {name: kept | own} if kept | own else {}
            if "WRONG" in kinds(own).values() or not (
                given.write or kinds(old) == kinds(kept | own)
            ):
                faults += 1
                print(name, own, flush=True)
    if given.write:
        LISTED.write_text(json.dumps(listed, indent=1, sort_keys=True) + "\n")
    counts = collections.Counter(
        pair for name in names for pair in kinds(listed.get(name, {})).items()
    )
    print(
        f"{len(names)} classes:",
        *(f"{k}, {v}: {n}" for (k, v), n in sorted(counts.items())),
        sep="\n",
    )
    return faults > 0


if __name__ == "__main__":
    sys.exit(main())
