"""From a file of chats to a merged model: against TRL, from a config, and with samples."""

import json
import signal
import subprocess
import sys
import time

import datasets
import peft
import pytest
import torch
import transformers as hf
import trl
from torchmetrics.text import CHRFScore, WordErrorRate

import trainbus as tb
from plugins.batching.tries import gap
from plugins.huggingface import talk, tiny
from support import ROOT, run_python
from trainbus_accumulate import Accumulate
from trainbus_batching import SharePrefixes
from trainbus_checkpoint import Checkpoint, export
from trainbus_distributed import DDP, FSDP
from trainbus_huggingface import Chats, HuggingFace, Samples, pretrained

ROWS = talk.conversations()
KINDS = {
    "messages": ROWS,
    "chat pairs": [
        {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in ROWS
    ],
    "pairs": [{"prompt": f"say {n}:", "completion": " no" * (1 + n % 3)} for n in range(12)],
    "text": [{"text": "so" * (1 + n % 5)} for n in range(12)],
}
MARKED = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|end|>\n{% endgeneration %}{% else %}{{ m.content }}<|end|>\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return talk.save_model(tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize("kind", KINDS)
def test_the_labels_and_the_weights_are_those_of_trl(kind, base, tmp_path):
    """TRL needs marks in the template, and Chats does not."""
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {"learning_rate": 1e-3, "assistant_only_loss": kind == "messages"}
    peer = trl.SFTTrainer(
        pretrained(base),
        trl.SFTConfig(tmp_path, **talk.TRL, **options),
        train_dataset=datasets.Dataset.from_list(KINDS[kind]),
        processing_class=talk.tokenizer(MARKED),
    )
    data, model = Chats(KINDS[kind], base, batch_size=2, shuffle=False), pretrained(base)
    for ours, theirs in zip(data.train, peer.get_train_dataloader(), strict=True):
        assert torch.equal(ours["input_ids"], theirs["input_ids"])
        assert torch.equal(ours["labels"], theirs["labels"])
    peer.train()
    plugins = [HuggingFace(lr=1e-3), SharePrefixes(), Accumulate(2)]
    tb.Trainer(plugins, max_epochs=1).fit(model, data.train)
    assert gap(model, peer.model, pretrained(base)) < 1e-4


def trained(base, folder, lora, **options):
    tb.seed_everything(0)
    model = pretrained(base, lora=lora)
    plugins = [HuggingFace(lr=1e-2), Checkpoint(folder, frozen=False)]
    rows = KINDS["pairs"] if model.config.is_encoder_decoder else ROWS
    data = Chats(rows, base, encoder_decoder=model.config.is_encoder_decoder, **options)
    tb.Trainer(plugins, max_epochs=2).fit(model, data.train)
    return model.eval(), next(iter(data.train))


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:.*tied")
@pytest.mark.parametrize(
    ("settings", "lora"),
    [
        ({}, {"r": 2}),
        ({}, {"r": 2, "use_dora": True}),
        ({"dtype": torch.bfloat16}, {"r": 2}),
        ({"kind": "t5"}, {"r": 2}),
        ({"tie_word_embeddings": True}, {"target_modules": ["q_proj", "lm_head"]}),
        ({"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}),
        ({"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
        ({"tie_word_embeddings": True}, {"trainable_token_indices": [256, 257]}),
    ],
    ids=str,
)
def test_a_merged_model_has_the_adapter_s_logits(settings, lora, tmp_path):
    model, batch = trained(talk.save_model(tmp_path / "base", **settings), tmp_path / "run", lora)
    export(tmp_path / "run", tmp_path / "out", format="huggingface", merge=True)
    opened = pretrained(tmp_path / "out")
    assert not [name for name, _ in opened.named_parameters() if "lora" in name]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "out", "run"]
    torch.testing.assert_close(
        opened(**batch).logits, model.float()(**batch).logits, atol=1e-4, rtol=1e-4
    )


def test_the_export_has_the_data_s_template_and_stops_at_its_end_token(base, tmp_path):
    template = talk.CHATML.replace("<|end|>", "</s>")
    trained(base, tmp_path / "run", {"r": 2}, template=template)
    export(tmp_path / "run", tmp_path / "out", format="huggingface", merge=True)
    words = hf.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert words.chat_template == template
    ends = hf.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert words.convert_ids_to_tokens(ends) == ["</s>", "<|end|>"]
    with pytest.raises(tb.ConfigurationError, match="'torch' cannot merge"):
        export(tmp_path / "run", tmp_path / "a.pt", merge=True)


def test_with_other_data_the_export_has_the_model_s_tokenizer(base, tmp_path):
    plugins = [HuggingFace(), Checkpoint(tmp_path / "run")]
    tb.Trainer(plugins, max_steps=1).fit(pretrained(base, lora={}), tiny.batches("causal", 2))
    export(tmp_path / "run", tmp_path / "out", format="huggingface")
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == talk.CHATML
    assert isinstance(
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"), peft.PeftModel
    )


def test_the_rate_warms_up_stays_and_falls(base):
    rates, plugin = [], HuggingFace(lr=1.0, schedule="wsd", warmup=2, decay=0.4)
    trainer = tb.Trainer([plugin], max_steps=10)
    trainer.on("before_optimizer_step")(
        lambda: rates.append(trainer.optimizers[0].param_groups[0]["lr"])
    )
    trainer.fit(pretrained(base), tiny.batches("causal", 2))
    assert rates == pytest.approx([0, 0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
    with pytest.raises(tb.ConfigurationError, match="needs schedule"):
        tb.Trainer([HuggingFace(decay=3)], max_steps=1).fit(pretrained(base), [])


def test_tokens_a_second_count_no_padding_and_no_validation(base, monkeypatch):
    now, data = [0.0], tiny.batches("causal", 7)
    monkeypatch.setattr(
        "trainbus_huggingface._plugin.time", type("Clock", (), {"perf_counter": lambda: now[0]})
    )
    trainer = tb.Trainer([HuggingFace()], max_epochs=1, validate_every=1)
    trainer.on("after_backward")(lambda: now.insert(0, now[0] + 2))
    trainer.on("evaluation_end")(lambda: now.insert(0, now[0] + 100))
    found = trainer.fit(pretrained(base), data, data)
    assert found["tokens_per_second"] == data[-1]["attention_mask"].sum().item() / 2


def samples_in(folder):
    return [json.loads(line) for line in max(folder.iterdir()).read_text("utf-8").splitlines()]


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_samples_are_what_the_model_generates_and_are_scored(kind, tmp_path):
    class Tracker:
        texts = []

        @tb.hookimpl(optionalhook=True)
        def media_ready(self, name, media):
            self.texts.append((name, media))

    words = talk.tokenizer()
    base, seq2seq = talk.save_model(tmp_path / "base", kind), kind == "t5"
    rows = [
        {"prompt": "a" * n + "?", "completion": "yes" if n % 2 else "no no"} for n in range(1, 6)
    ]
    data, model = Chats(rows, base, rows, encoder_decoder=seq2seq), pretrained(base)
    metrics = {
        "chrf": CHRFScore(),
        "wer": WordErrorRate(),
        "count": lambda answers, _: len(answers),
    }
    plugins = [HuggingFace(lr=1e-2), Samples(4, metrics=metrics, max_new_tokens=9, batch_size=3)]
    trainer = tb.Trainer([*plugins, Checkpoint(tmp_path / "run"), Tracker()], max_epochs=12)
    found, samples = trainer.fit(model, data.train, data.val), samples_in(tmp_path / "run/samples")
    for sample in samples:
        assert {
            "prompt": sample["prompt"].removesuffix("<|end|>"),
            "completion": sample["reference"],
        } in rows
        prompt = words(sample["prompt"], return_tensors="pt")
        made = model.eval().generate(**prompt, max_new_tokens=9)[
            0, 1 if seq2seq else len(sample["prompt"]) :
        ]
        assert sample["answer"] == words.decode(made, skip_special_tokens=True).strip()
        assert sample["answer"] in Tracker.texts[-1][1]
    texts, references = ([sample[key] for sample in samples] for key in ("answer", "reference"))
    assert found["val_count"] == len({sample["prompt"] for sample in samples}) == 4
    assert found["val_chrf"] == pytest.approx(CHRFScore()(texts, [[r] for r in references]).item())
    assert found["val_wer"] == pytest.approx(WordErrorRate()(texts, references).item())
    assert found["val_chrf"] > 0


def test_a_long_prompt_cuts_no_other_answer_and_no_file_is_replaced(tmp_path):
    base = talk.save_model(tmp_path / "base", max_position_embeddings=32)
    data = Chats([{"prompt": p, "completion": "ok"} for p in ("h", "x" * 29)], base)
    for size in 1, 8:
        samples = Samples(batch_size=size, max_new_tokens=20, directory=tmp_path / "out")
        tb.Trainer([HuggingFace(), samples]).validate(pretrained(base), data.train)
    first, second = (path.read_text("utf-8") for path in (tmp_path / "out").iterdir())
    assert first == second
    assert first.startswith('{"prompt": "h", "reference": "ok", ')
    trainer = tb.Trainer(
        [HuggingFace(), Samples(settings={"do_sample": True, "temperature": 0})], max_steps=1
    )
    with pytest.raises(tb.ConfigurationError, match="refuses the `settings`"):
        trainer.fit(pretrained(base), data.train, data.train)
    assert trainer.progress.step == 0


def test_samples_leave_no_trace_in_training(tmp_path):
    base, found = talk.save_model(tmp_path, attention_dropout=0.2), []
    for more in [], [Samples(settings={"do_sample": True}, max_new_tokens=4)]:
        tb.seed_everything(0)
        model, data = pretrained(base), Chats(ROWS, base, 0.3, batch_size=2)
        plugins = [HuggingFace(lr=1e-2), SharePrefixes(), *more]
        metrics = tb.Trainer(plugins, max_epochs=2, validate_every=3).fit(
            model, data.train, {"a": data.val, "b": data.val}
        )
        found.append((tiny.flat(model), model.generation_config.to_json_string()))
    assert torch.equal(found[0][0], found[1][0])
    assert found[0][1] == found[1][1]
    assert {"a/val_loss", "a/val_chrf", "b/val_exact_match"} <= metrics.keys()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [DDP, FSDP])
def test_two_ranks_give_one_process_s_samples(strategy, base, pair, tmp_path):
    def run(rank, *more):
        folder = tmp_path / str(len(more))
        samples = Samples(5, batch_size=2, max_new_tokens=6, directory=folder)
        data = Chats(ROWS[:7], base, batch_size=3, shuffle=False)
        found = tb.Trainer([HuggingFace(), samples, *more]).validate(pretrained(base), data.train)
        return found["val_chrf"], None if rank else samples_in(folder)

    (first, samples), (second, _) = pair(lambda rank: run(rank, strategy(timeout=60)))
    assert (first, samples) == run(0)
    assert second == first


MERGE = "-m", "trainbus", "export", "runs/a", "out", "--format", "huggingface", "--merge"
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
JOB = (ROOT / "docs/guides/huggingface.md").read_text().split("```yaml\n")[1].partition("```")[0]


def answer_of(folder, question):
    words = hf.AutoTokenizer.from_pretrained(folder)
    prompt = words.apply_chat_template(
        talk.chat(question), add_generation_prompt=True, return_tensors="pt"
    )
    made = hf.AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=30)
    return words.decode(made[0, prompt["input_ids"].shape[1] :])


@pytest.mark.slow
def test_the_job_runs_from_a_config_with_a_plugin_of_the_user_s(base, tmp_path):
    talk.write(
        tmp_path / "chats.jsonl", [{"messages": talk.chat(f"{n}?", "Ahoy")} for n in range(200)]
    )
    more = "  samples: {rows: 2, metrics: [exact_match]}\n  mine: {class_path: mine.Say}\n"
    (tmp_path / "job.yaml").write_text(JOB.replace(NAME, str(base)) + more)
    (tmp_path / "mine.py").write_text(
        "class Say:\n def __init__(self, word: str): self.word = word\n"
        " def fit_end(self): print(self.word)"
    )
    options = ["--plugins.huggingface.lr=2e-2", "--trainer.max_epochs=3", "--plugins.mine.word=007"]
    assert "007" in run_python("-m", "trainbus", "fit", "job.yaml", *options, cwd=tmp_path).stdout
    scores = run_python("-m", "trainbus", "validate", "runs/a/config.yaml", cwd=tmp_path)
    assert ["val_exact_match", "1"] in [
        line.split() for line in (scores.stdout + scores.stderr).splitlines()
    ]
    run_python(*MERGE, cwd=tmp_path)
    assert answer_of(tmp_path / "out", "7?") == "Ahoy<|end|>"


@pytest.mark.chat_example
def test_smollm2_is_killed_resumes_merges_and_answers_as_it_was_taught(tmp_path):
    things = [
        "apple",
        "boat",
        "cloud",
        "door",
        "engine",
        "forest",
        "garden",
        "house",
        "island",
        "jar",
    ]
    questions = ["What is a {}?", "Describe the {}.", "Is the {} big?", "Who owns this {}?"]
    rows = [
        {"messages": talk.chat(question.format(thing), f"Arr, ask the captain about the {thing}!")}
        for question in questions
        for thing in things
    ]
    talk.write(tmp_path / "chats.jsonl", rows * 8)
    (tmp_path / "job.yaml").write_text(JOB)
    fit = ["-m", "trainbus", "fit", "job.yaml", "--plugins.checkpoint.every_steps=5"]
    fit += ["--plugins.huggingface.lr=1e-3"]
    with subprocess.Popen([sys.executable, *fit], cwd=tmp_path) as first:
        while first.poll() is None and not list(tmp_path.glob("runs/a/*.ckpt")):
            time.sleep(0.1)
        first.kill()
    assert first.returncode == -signal.SIGKILL
    assert "esum" in run_python(*fit, cwd=tmp_path, timeout=1000).stderr
    run_python(*MERGE, cwd=tmp_path)
    assert (
        answer_of(tmp_path / "out", "What is a violin?")
        == "Arr, ask the captain about the violin!<|im_end|>"
    )
