"""Beside the other plugins, `huggingface` trains as a hand-written step does."""

import pytest
import torch

import trainbus as tb
from integration.test_pairs import PLUGINS
from plugins.huggingface import talk, tiny
from trainbus_accumulate import Accumulate
from trainbus_batching import SharePrefixes
from trainbus_huggingface import Chats, Samples, pretrained
from trainbus_optim import LossWeight
from trainbus_speed import Compile

pytestmark = pytest.mark.slow
FACTORIES = PLUGINS | {"regroup": lambda kind, folder: kind()}
del FACTORIES["compile"]  # Tracing a peft model takes minutes.
del FACTORIES["loss-weight"]  # That pair is refused, and has its own test below.


def train(name, folder, *, by_hand):
    model, data = tiny.build("lora"), tiny.batches("lora", 4)
    other = FACTORIES[name](tb.load_plugin(name), folder)
    trainer = tb.Trainer([other] if by_hand else [other, "huggingface"], max_epochs=1)
    trainer.provide("configure_optimizers")(lambda model: tiny.sgd(model))
    if by_hand:

        @trainer.provide("training_step")
        def step(model, batch):
            return {
                "loss": model(**batch).loss,
                "loss_weight": batch["attention_mask"][:, 1:].sum(),
            }

        @trainer.provide("validation_step")
        def validate(trainer, model, batch):
            tokens = batch["attention_mask"][:, 1:].sum()
            trainer.log("val_loss", model(**batch).loss, batch_size=tokens)

    val_loss = trainer.fit(model, data, data)["val_loss"]
    return tiny.flat(model), val_loss


@pytest.mark.filterwarnings("ignore:The (curve|loss|sweep)")
@pytest.mark.parametrize("name", FACTORIES)
def test_it_gives_the_result_of_steps_written_by_hand(name, tmp_path):
    found = train(name, tmp_path / "ours", by_hand=False)
    expected = train(name, tmp_path / "theirs", by_hand=True)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return talk.save_model(tmp_path_factory.mktemp("base"))


ON_CHATS = {"share-prefixes": SharePrefixes, "samples": lambda: Samples(2, max_new_tokens=3)}


@pytest.mark.filterwarnings("ignore:The (curve|loss|sweep)")
@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.parametrize("added", ON_CHATS)
def test_sharing_or_sampling_beside_another_plugin_keeps_the_weights(
    added, name, base, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # MLflow keeps the samples in the working folder.

    def train(folder, *more, order=1):
        tb.seed_everything(0)
        other = FACTORIES[name](tb.load_plugin(name), tmp_path / folder)
        trainer = tb.Trainer([other, "huggingface", *more][::order], max_epochs=1)
        trainer.provide("configure_optimizers")(lambda model: tiny.sgd(model))
        data = Chats(talk.conversations(), base, batch_size=4, shuffle=False).train
        trainer.fit(model := pretrained(base), data, data)
        return tiny.flat(model)

    expected = train("without")
    first, second = (train(str(order), ON_CHATS[added](), order=order) for order in (1, -1))
    assert torch.equal(first, second)
    # bf16 keeps eight bits, and other passes round otherwise.
    most = 0 if added == "samples" else 2**-5 if name == "precision" else 1e-4
    assert tiny.distance(first, expected, tiny.flat(pretrained(base))) <= most


@pytest.mark.parametrize("order", [1, -1])
def test_loss_weight_is_refused_before_the_first_batch_unless_the_step_is_the_users(order):
    def build():
        weight = LossWeight(lambda batch: batch["attention_mask"][:, 1:].sum())
        return tb.Trainer(["huggingface", weight, Accumulate(3)][::order], max_epochs=1)

    model, data, trainer = tiny.build("causal"), tiny.batches("causal", 2), build()
    start = tiny.flat(model)
    with pytest.raises(tb.ConfigurationError, match=r"Remove LossWeight.*HuggingFace\(loss_weight"):
        trainer.fit(model, data, optimizers=tiny.sgd(model))
    assert trainer.progress.batches.ready == 0

    trainer = build()
    trainer.provide("training_step")(lambda batch: model(**batch).loss)
    trainer.fit(model, data, optimizers=tiny.sgd(model))
    assert tiny.distance(tiny.flat(model), tiny.flat(tiny.plain_loop("causal", 6)[0]), start) < 1e-5


def test_the_steps_compile_whole_and_train_as_the_plain_loop():
    model = tiny.build("causal")
    start, data = tiny.flat(model), tiny.batches("causal", 3, 12)
    compiled = Compile(backend="eager", fullgraph=True, dynamic=True)
    trainer = tb.Trainer(["huggingface", "regroup", Accumulate(2), compiled], max_epochs=1)
    trainer.fit(model, data, optimizers=tiny.sgd(model))
    expected = tiny.flat(tiny.plain_loop("causal", 6, 12)[0])
    assert tiny.distance(tiny.flat(model), expected, start) < 1e-5
