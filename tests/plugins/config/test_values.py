"""A value means the same in a file, in an option and in the saved config."""

import contextlib
import datetime
import importlib
import io
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trainbus as tb
from trainbus_config import _credentials
from trainbus_config._job import Job
from trainbus_config._merging import merged
from trainbus_config._saving import saved_text
from trainbus_tools.command import main

JOB = """
    import dataclasses, datetime, enum, os, typing
    from collections.abc import Callable, Iterable, Sequence
    from pathlib import Path

    import torch
    from torch import nn

    Answer = enum.Enum("Answer", "no yes maybe")


    @dataclasses.dataclass(frozen=True)
    class Shape:
        width: int = 1
        tag: str | None = None


    class Pair(typing.NamedTuple):
        name: str
        size: int = 2


    class Sizes(typing.TypedDict):
        name: str
        size: int


    class Holder:
        def __init__(self, tag: str | None = None, anything=None):
            self.given = tag, anything


    def model(
        anything=None, text: str = "", maybe: str | None = "x", count: int | None = 1,
        rate: float = 1.0, flag: bool = True, either: int | str = 0, path: Path | None = None,
        place: str | os.PathLike | None = "x", answer: Answer | None = None,
        pair: tuple[int, str] = (0, ""), texts: list[str | None] | None = None,
        table: dict | None = None, by_epoch: dict[int, float] | None = None,
        mode: typing.Literal["off", "auto"] | bool = "auto", day: datetime.date | None = None,
        span: datetime.timedelta | None = None, shape: Shape = Shape(5), named: Pair | None = None,
        sizes: Sizes | None = None, holder: Holder | None = None, size: int = "auto",
        augment=True, lang="en", betas=(0.9, 0.99), steps: Sequence[int] = (1, 2),
        dtype: torch.dtype = torch.float32, kind: type[nn.Module] = nn.ReLU,
        act: Callable = nn.Tanh, layer: Callable[[torch.Tensor], torch.Tensor] | None = None,
        optimizer: Callable[[Iterable], torch.optim.Optimizer] = torch.optim.Adam,
        password: typing.Any = None,
    ): ...


    def data(): ...
"""
CONFIG = "model: job.model\ndata: job.data\n"


def load(*files, **options):
    config = merged(files, [(f"model.{key}", text) for key, text in options.items()]).config
    _credentials.refuse_removed(config)
    return Job(config)


def from_file(name, text):
    Path("more.yaml").write_text(f"model:\n  init_args:\n    {name}: {text}\n", encoding="utf-8")
    return load("config.yaml", "more.yaml")


def from_option(name, text):
    return load("config.yaml", **{name: text})


def saved(job):
    Path("saved.yaml").write_bytes(saved_text(job.resolved))
    return load("saved.yaml")


def argument(job, name):
    return job.values["model.init_args"][name].build()


def everywhere(name, text):
    first = from_file(name, text)
    return [argument(job, name) for job in (first, from_option(name, text), saved(first))]


MEANINGS = {
    "anything": {
        "None": None, "'None'": "None", "null": None, '"null"': "null", "false": False,
        "'no'": "no", "'007'": "007", "1.10": 1.1, "'1.10'": "1.10", "1e-2": 0.01, "1_000": 1000,
        "2024-01-05": "2024-01-05", "12:30": "12:30", "'[1]'": "[1]", "[1, '2']": [1, "2"],
        "{on: false, 3: {b: '~'}}": {"on": False, 3: {"b": "~"}},
    },
    "text": {t: t for t in ("007", "1.10", "no", "None", "true", "1e3", "2024-01-05", "9" * 200)},
    "maybe": {"None": None, "'None'": "None", "'null'": "null", "no": "no", "007": "007"},
    "count": {"None": None, "~": None, "010": 10, "'37'": 37, "0x10": 16},
    "rate": {"1": 1.0, "1e-2": 0.01, "-.inf": float("-inf")},
    "flag": {"no": False, "Off": False, "'false'": False, "yes": True},
    "either": {"5": 5, "'5'": "5", "1.10": "1.10", "no": "no"},
    "path": {"null": None, "None": None, "'None'": Path("None"), "007": Path("007")},
    "place": {"null": None, "1.10": "1.10"},
    "pair": {"[007, 007]": (7, "007")},
    "texts": {"[no, None, 'None', 1.10]": ["no", None, "None", "1.10"]},
    "table": {"{a: {class_path: x.Y}, b: [false]}": {"a": {"class_path": "x.Y"}, "b": [False]}},
    "by_epoch": {"{0: 1, '4': 2}": {0: 1.0, 4: 2.0}},
    "mode": {"off": "off", "no": False},
    "day": {"2024-01-05": datetime.date(2024, 1, 5)},
    "span": {"1:30:00": datetime.timedelta(minutes=90), "null": None},
    "sizes": {"{name: 007, size: 007}": {"name": "007", "size": 7}},
    "size": {"auto": "auto", "3": 3},
    "augment": {"no": False, "heavy": "heavy"},
    "lang": {"no": "no", "007": "007", "1.10": "1.10", "3": 3},
    "betas": {"[0.5, 0.6]": (0.5, 0.6)},
    "dtype": {"torch.float16": torch.float16},
    "kind": {"torch.nn.GELU": torch.nn.GELU},
    "act": {"torch.nn.Tanh": torch.nn.Tanh, "torch.relu": torch.relu},
}  # fmt: skip


@pytest.mark.parametrize("name", MEANINGS)
def test_a_value_has_its_types_meaning_everywhere(name):
    for text, meant in MEANINGS[name].items():
        assert list(map(repr, everywhere(name, text))) == [repr(meant)] * 3, text


def test_enums_records_and_classes_are_read_by_their_own_types():
    job = importlib.import_module("job")
    assert everywhere("answer", "no") == [job.Answer.no] * 3
    assert everywhere("shape", "{tag: 007}") == [job.Shape(5, "007")] * 3
    assert everywhere("named", "[1.10]") == [job.Pair("1.10", 2)] * 3
    holders = everywhere("holder", "{class_path: Holder, init_args: {tag: 'null', anything: '1'}}")
    assert [holder.given for holder in holders] == [("null", "1")] * 3
    assert [type(made) for made in everywhere("layer", "torch.nn.ReLU")] == [torch.nn.ReLU] * 3
    for make in everywhere("optimizer", "{init_args: {lr: 0.5}}"):
        optimizer = make([torch.zeros(1)])
        assert (type(optimizer), optimizer.defaults["lr"]) == (torch.optim.Adam, 0.5)


def test_the_saved_defaults_are_the_signatures_own():
    again = saved(load("config.yaml"))
    meant = {"path": None, "betas": (0.9, 0.99), "steps": (1, 2), "size": "auto"}
    assert {name: argument(again, name) for name in meant} == meant
    assert argument(again, "act") is torch.nn.Tanh


@pytest.mark.parametrize("read", [from_file, from_option])
@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("anything", "no", "anything` is no, which may or may not be text. Write false, or"),
        ("anything", "007", "Write 7, or for text '007' in quotes"),
        ("anything", "12e4567", "Write a smaller number"),
        ("table", "{sgd: {nesterov: off}}", "table.sgd.nesterov` is off"),
        ("text", "null", "text` is null, which has the wrong type. Give str, or put it in quotes"),
        ("place", "false", "place` is false, which has the wrong type"),
        ("count", "true", "count` is true"),
        ("count", "9" * 5000, "count` is 999"),
        ("answer", "never", "Give no or yes or maybe or null"),
        ("pair", "[1]", "pair` has 1 items. Give 2"),
        ("by_epoch", "{1: 1, 01: 2}", "two keys that mean the same"),
        ("holder", "{class_path: torch.nn.ReLU}", "holder` names torch.nn.ReLU"),
        ("holder", "{tog: 1}", "Did you mean 'tag'"),
    ],
    ids=lambda value: value[:20],
)
def test_an_ambiguous_or_wrong_value_is_refused_by_its_key(read, name, text, said):
    with pytest.raises(tb.ConfigurationError) as refusal:
        read(name, text)
    assert said in str(refusal.value)


def test_an_option_reaches_into_a_dict_and_keeps_text_that_is_not_yaml():
    Path("more.yaml").write_text("model: {init_args: {table: {sgd: {nesterov: true}, 0: 1}}}")
    options = {"table.sgd.nesterov": "false", "table.0": "2", "text": "[CLS]", "maybe": "a: b # c"}
    job = saved(load("config.yaml", "more.yaml", **options))
    found = [argument(job, name) for name in ("table", "text", "maybe")]
    assert found == [{"sgd": {"nesterov": False}, 0: 2}, "[CLS]", "a: b # c"]


def test_anchors_and_merge_keys_work():
    text = "{a: &a {x: 1, y: 2}, b: &b {y: 3, z: 4}, c: {x: 0, <<: [*a, *b]}}"
    assert argument(from_file("table", text), "table")["c"] == {"x": 0, "y": 2, "z": 4}


def test_none_as_the_first_release_saved_it_is_null():
    Path("old.yaml").write_text("plugins: {time-limit: {limit: 60.0, reserve: None}}")
    options = load("config.yaml", "old.yaml").resolved["plugins"]["time-limit"]
    assert options == {"limit": 60.0, "reserve": None}


LOOKALIKES = "007 1.10 no ON None null ~ true 1e3 .nan 2024-01-05 12:30 << = - [1] {a} *a &a 1_0"
TEXT = st.sampled_from(["", " a ", "a: b", "a #b", *LOOKALIKES.split()]) | st.text(
    st.characters(codec="utf-8", max_codepoint=0xFFFF), max_size=8
)
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
DATA = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)
TYPED = {
    "anything": DATA,
    "text": TEXT,
    "maybe": st.none() | TEXT,
    "either": st.integers() | TEXT,
    "texts": st.lists(st.none() | TEXT, max_size=3),
    "table": st.dictionaries(TEXT, DATA, max_size=2),
}


@settings(max_examples=min(settings().max_examples, 2000))
@given(st.fixed_dictionaries(TYPED))
def test_any_data_survives_a_file_an_option_and_the_saved_config(values):
    Path("more.yaml").write_text(json.dumps({"model": {"init_args": values}}))
    first = load("config.yaml", "more.yaml")
    options = load("config.yaml", **{name: json.dumps(value) for name, value in values.items()})
    for route, job in {"file": first, "option": options, "saved config": saved(first)}.items():
        found = {name: argument(job, name) for name in values}
        assert repr(found) == repr(values), f"the {route} changed a value"


def test_keys_that_are_not_text_survive_the_saved_config():
    found = everywhere("table", "{1: a, '2': b, 0.5: c, false: d, null: e}")
    assert found == [{1: "a", "2": "b", 0.5: "c", False: "d", None: "e"}] * 3


@pytest.mark.parametrize(
    ("value", "cleaned"),
    [
        (1234, "***"),
        ({"hunter2": 1}, {"***": 1}),
        ([{"a": "hunter2"}], [{"a": "***"}]),
        ([1], "***"),
    ],
)
def test_whatever_the_cleaning_changes_is_asked_for_again(monkeypatch, value, cleaned):
    def clean(config):
        model = config["model"]
        return config | {"model": model | {"init_args": model["init_args"] | {"password": cleaned}}}

    monkeypatch.setattr(_credentials, "without_credentials", clean)
    with pytest.raises(tb.ConfigurationError, match=r"as --model\.init_args\.password=VALUE"):
        saved(from_option("password", json.dumps(value)))
    assert "hunter2" not in Path("saved.yaml").read_text()
    assert argument(load("saved.yaml", password=json.dumps(value)), "password") == value


def test_a_config_that_is_printed_in_another_encoding_reads_back():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as out:
        assert main(["fit", "config.yaml", "--model.text=Zo\xeb \u2705", "--print_config"]) == 0
    Path("printed.yaml").write_bytes(out.buffer.getvalue())
    assert argument(load("printed.yaml"), "text") == "Zo\xeb \u2705"
