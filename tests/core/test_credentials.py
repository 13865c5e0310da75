"""Credentials stay out of what is written about a run. All of these are made up."""

import collections
import json
import sys

import pytest

import trainbus as tb
from support import Scalar
from trainbus.settings import without_credentials
from trainbus_checkpoint import Checkpoint, load_model
from trainbus_report import RunRecord

MARK = "Zq7x9"
TAIL = f"{MARK}aaaabbbbccccddddeeeeffff"
NAMES = (
    "wandb_key openai_key db_pass pwd backend_token splunk_token secrets apiKey X-Api-Key "
    "AWS_SECRET_ACCESS_KEY token key keys db_pw creds cookie auth github_pat smtp.pass password2 "
    "acme_key slack_webhook access_tokens hftoken sas_token"
)
TEXTS = [
    f"host=db user=me password={MARK}",
    f"password='a {MARK}' host=db",
    f"Server=db;Uid=me;Pwd={{a;{MARK}}};",
    f"AccountName=a;AccountKey={MARK}==;EndpointSuffix=x",
    f"jdbc:sqlserver://db:1433;user=me;password={MARK}",
    f"me:{MARK}@tcp(db:3306)/runs",
    f"redis://:{MARK}@db:6379/0",
    f"Authorization: Basic {MARK}",
    f"Cookie: theme=dark; session={MARK}",
    f"Bearer {MARK}",
    f'{{"user": "me", "token": "{MARK}"}}',
    f"fetch --api-key {MARK} --fast",
    f"https://hooks.slack.com/services/T0/B0/{MARK}",
    f"-----BEGIN RSA PRIVATE KEY-----\n{MARK}\n-----END RSA PRIVATE KEY-----",
    f"eyJhbGciOiJub25l.{TAIL}.",
    *(f"use {prefix}{TAIL}" for prefix in ("hf_", "sk-", "sk-ant-api03-", "ghp_", "xoxb-", "AIza")),
]
NESTED = [
    {"secrets": {"hub": MARK}},
    collections.OrderedDict(password=MARK),
    collections.defaultdict(list, password=MARK),
    [("Authorization", MARK)],
    ["--fast", "--token", MARK],
    {f"https://me:{MARK}@host": 1},
]
SECRETS = dict.fromkeys(NAMES.split(), MARK) | {
    f"option{at}": value for at, value in enumerate([*TEXTS, *NESTED])
}
ORDINARY = {
    "pad_token": "PAD", "eos_token": "</s>", "image_token": "IMG", "max_tokens": 512,
    "max_new_tokens": "64", "special_tokens": ["A1", "B2"], "tokenizer": "gpt2", "label_key": "T1w",
    "first_stage_key": "image", "key": "text", "forward_pass": "fused", "author": "me",
    "monkey": "K2", "model": "hf_hub:timm/resnet18.a1_in1k", "library": "sk-learn", "auth": True,
    "prompt": "The flag bearer walked. Answer key: none", "image": "python:3.11", "passes": "2x",
    "url": "postgresql://db:5432/runs", "override": "pad_token=<pad> max_tokens=5",
}  # fmt: skip


class Keeps(Scalar):
    def __init__(self, **options):
        super().__init__()
        self.save_hyperparameters()


def written(folder, model):
    tb.Trainer([RunRecord(folder), Checkpoint(folder, resume=True)], max_epochs=1).fit(model, [[1]])
    return b"".join(path.read_bytes() for path in folder.iterdir())


@pytest.mark.parametrize("name", SECRETS)
def test_a_credential_is_taken_out(name):
    assert MARK not in repr(without_credentials(SECRETS[name], name))


def test_what_stands_around_a_credential_stays():
    assert without_credentials("host=db password=x port=1") == "host=db password=*** port=1"
    assert without_credentials({"password": 1234, "secret_dim": 8}) == {
        "password": "***",
        "secret_dim": 8,
    }


def test_none_reaches_the_record_or_a_checkpoint(tmp_path):
    assert MARK.encode() not in written(tmp_path, Keeps(**SECRETS))


def test_ordinary_options_are_recorded_and_build_the_model_again(tmp_path):
    written(tmp_path, Keeps(**ORDINARY))
    assert json.loads((tmp_path / "run.json").read_text())["hyperparameters"] == ORDINARY
    assert load_model(Keeps, tmp_path).hparams == ORDINARY


def test_a_copy_in_the_command_or_in_an_error_is_taken_out(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", TAIL, "-k", TAIL])
    model = Keeps(wandb_key=TAIL)
    model.training_step = lambda: int(TAIL)
    with pytest.raises(ValueError, match=MARK):
        written(tmp_path, model)
    assert MARK not in (tmp_path / "run.json").read_text()


def test_a_resume_takes_out_what_an_earlier_release_let_into_the_record(tmp_path):
    written(tmp_path, Keeps(db_pass=TAIL))
    (file := tmp_path / "run.json").write_text(file.read_text().replace("***", TAIL))
    assert MARK.encode() not in written(tmp_path, Keeps(db_pass=TAIL))
