"""What Chats makes of files, rows and templates."""

import csv
import datetime
import json
import re
import types
from pathlib import Path

import datasets
import pytest
import torch
import trl

import trainbus as tb
from plugins.huggingface import talk, tiny
from plugins.huggingface.talk import answers, chat, write
from trainbus_huggingface import Chats, HuggingFace, _sources, pretrained

WORDS = talk.tokenizer()
TEMPLATES = Path(trl.__file__).with_name("chat_templates")
PAIRS = [
    {"prompt": p, "completion": c}
    for p, c in [("é?", "007"), ('a,\n"b"', "NA"), ("d", "2024-01-05")]
]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def rows_of(source, words=WORDS, **options):
    return list(Chats(source, words, **options).train.dataset)


def test_only_answers_and_their_end_tokens_have_labels_also_where_padding_is_that_token():
    rows = [{"messages": chat("a", "b", "c", "dd")}, {"messages": chat("e", "f")}]
    (batch,) = Chats(rows, WORDS, shuffle=False).train
    lists = [{key: value[at].tolist() for key, value in batch.items()} for at in range(2)]
    assert [answers(WORDS, row) for row in lists] == [["b<|end|>\n", "dd<|end|>\n"], ["f<|end|>\n"]]
    expected = WORDS.apply_chat_template([row["messages"] for row in rows], padding=True)
    assert batch["input_ids"].tolist() == expected["input_ids"]
    assert batch["attention_mask"].tolist() == expected["attention_mask"]


def test_each_kind_of_row_also_in_one_table():
    ignored = [*chat("a"), {"role": "assistant", "content": "b", "weight": 0}, *chat("c", "d")]
    rows = [
        {"prompt": "a", "completion": "b"},
        {"text": "cd"},
        {"text": "cd<|end|>"},
        {"messages": ignored},
    ]
    expected = [["b<|end|>"], ["cd<|end|>"], ["cd<|end|>"], ["d<|end|>\n"]]
    table = datasets.Dataset.from_list([dict.fromkeys(["text", "messages"]) | row for row in rows])
    for source in rows, table, table.to_iterable_dataset():
        assert [answers(WORDS, row) for row in rows_of(source)] == expected
    (row,) = rows_of([{"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]}])
    assert answers(WORDS, row) == ["d<|end|>\n"]


def words_for(template):
    """Return a tokenizer that has the template's special tokens."""
    marks = re.findall(r"<[|｜/]?[\w▁]+[|｜]?>|\[/?[A-Z_]+\]", template)  # noqa: RUF001
    return talk.tokenizer(template, sorted(set(marks)), bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize(
    "name",
    ["smollm2", "qwen2_5", "llama3", "llama3_2", "gemma", "gemma3", "phi3_5", "phi4",
     "deepseekv3_v2", "mistral_7b_v0_3", "tinyllama", "cohere", "lfm2", "olmo3_instruct", "qwen3",
     "gptoss"],
)  # fmt: skip
def test_real_templates_give_each_answer_with_its_end_and_no_question(name, monkeypatch):
    day = types.SimpleNamespace(now=lambda: datetime.datetime(2025, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", day)
    words = words_for((TEMPLATES / f"{name}.jinja").read_text("utf-8"))
    messages = chat("Question one", "Answer one", "Question two", "Answer two")
    (row,) = rows_of([{"messages": messages}], words)
    assert row["input_ids"] == words.apply_chat_template(messages)["input_ids"]
    first, second = answers(words, row)
    assert re.search(r"Answer one\s?<[^>]+>\s*$", first)
    assert re.search(r"Answer two\s?(<[^>]+>\s*)+$", second)
    assert not re.search("Question|user|assistant|model", first + second, re.IGNORECASE)
    asked = words.apply_chat_template(messages[:3], add_generation_prompt=True, tokenize=False)
    assert words.decode(row["input_ids"]).startswith(asked + second)


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3", "gemma3", "phi4"])
def test_they_give_the_labels_of_trl_s_templates_with_marks(name):
    rows = [{"messages": chat("a", "b", "c", "d")}]
    plain, marked = (
        words_for((TEMPLATES / f"{name}{kind}.jinja").read_text("utf-8"))
        for kind in ("", "_training")
    )
    found = marked.apply_chat_template(rows[0]["messages"], return_assistant_tokens_mask=True)
    pairs = zip(found["input_ids"], found["assistant_masks"], strict=True)
    expected = answers(marked, found | {"labels": [token if own else -100 for token, own in pairs]})
    assert (
        answers(plain, *rows_of(rows, plain)) == answers(marked, *rows_of(rows, marked)) == expected
    )


def test_a_tool_s_call_is_an_answer_and_its_result_is_not():
    words = words_for((TEMPLATES / "qwen2_5.jinja").read_text("utf-8"))
    messages = [
        *chat("Sum?"), {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "RESULT"}, {"role": "assistant", "content": "Done"},
    ]  # fmt: skip
    (row,) = rows_of([{"messages": messages, "tools": [{"name": "TOOL"}]}], words)
    assert "TOOL" in words.decode(row["input_ids"])
    assert answers(words, row) == [
        '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>\n',
        "Done<|im_end|>\n",
    ]


def test_a_call_s_arguments_are_the_same_from_a_table_and_as_json():
    def row(arguments):
        call = {"function": {"name": "add", "arguments": arguments}}
        return {"messages": [*chat("Sum?"), {"role": "assistant", "tool_calls": [call]}]}

    words = words_for((TEMPLATES / "qwen2_5.jinja").read_text("utf-8"))
    expected = rows_of([row({"a": 1}), row({"b": "c"})], words)
    assert rows_of(datasets.Dataset.from_list([row({"a": 1}), row({"b": "c"})]), words) == expected
    assert rows_of([row('{"a": 1}'), row('{"b": "c"}')], words) == expected
    with pytest.raises(tb.ConfigurationError, match="leaves out message 1, whose role is 'dev"):
        rows_of([{"messages": [{"role": "developer", "content": "Arr"}, *chat("a", "b")]}], words)


def test_another_tokenizer_or_rows_past_the_model_s_positions_are_refused(tmp_path):
    model = pretrained(talk.save_model(tmp_path, max_position_embeddings=8))
    trainer = tb.Trainer([HuggingFace()], max_steps=1)
    with pytest.raises(tb.ConfigurationError, match="tokenizer is not the model's"):
        trainer.fit(model, Chats([{"text": "a"}], tiny.tokenizer()).train)
    with pytest.raises(tb.ConfigurationError, match=r"9 tokens. Pass Chats\(max_length=8"):
        trainer.fit(model, Chats([{"text": "a" * 8}], WORDS).train)
    with pytest.raises(tb.ConfigurationError, match="no layer 'vproj'"):
        pretrained(tmp_path, lora={"target_modules": ["q_proj", "vproj"]})


def test_marks_that_leave_the_end_token_out_get_it():
    marked = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    template = talk.CHATML.replace(
        "{{ m.content }}", marked + "{% else %}{{ m.content }}{% endif %}"
    )
    (row,) = rows_of([{"messages": chat("a", "b", "c", "d")}], template=template)
    assert answers(WORDS, row) == ["b<|end|>", "d<|end|>"]
    assert WORDS.chat_template == talk.CHATML


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (talk.CHATML.replace("in messages", "in messages|reverse"), "cannot be split at message 2"),
        ("{{ messages|length }}" + talk.CHATML, "cannot be split at message 2"),
        (talk.CHATML.replace("<|end|>", ""), "would not learn to stop"),
        ("{{ raise_exception('No.') }}", r"template refuses it \(No.\)"),
        (
            (TEMPLATES / "olmo3_think.jinja").read_text("utf-8"),
            "has '<think>' where the chat has 'b",
        ),
        (None, "has no chat template"),
    ],
    ids=range(6),
)
def test_a_template_that_cannot_be_split_is_refused(template, reason):
    with pytest.raises(tb.ConfigurationError, match=f"row 0 of `train`: .*{reason}"):
        Chats([{"messages": chat("a", "b", "c", "d")}], talk.tokenizer(template))


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"text": "a"', "not valid JSON"),
        ('"a"', "it is a str"),
        ('{"question": "a"}', r"has the keys \['question'\]"),
        ('{"prompt": "a"}', "`completion` is None"),
        ('{"prompt": "a", "completion": 7}', "`completion` is 7"),
        ('{"text": " "}', "must be a string with some text"),
        ('{"text": "\\ud83d"}', "not UTF-8"),
        ('{"messages": "a"}', "must be a list"),
        ('{"messages": [{"role": "gpt", "content": "a"}]}', "message 1 .*'gpt'"),
        (json.dumps({"messages": chat("a")}), "no answer"),
        (json.dumps({"messages": chat("a", "")}), "message 2 .* no text"),
        (json.dumps({"messages": chat("a<|end|>", "b")}), "would end its turn"),
        ('{"text": "a", "text": "b"}', "a key twice"),
        ('{"system": "Be brief", "prompt": "a", "completion": "b"}', "`system` would be lost"),
        ('{"prompt": "Why?", "text": "b"}', "`prompt` would be lost"),
        (json.dumps({"messages": [{"role": "user", "content": "a", "weight": "0"}]}), "0 or 1"),
        (
            json.dumps({"messages": [*chat("a"), {"role": "assistant", "tool_calls": [CALL]}]}),
            "leaves out the call of a tool in message 2",
        ),
        ('{"text": ' + "[" * 5000, "levels deep"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_an_error_that_names_its_line(line, reason, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n\n{line}\n')
    with pytest.raises(tb.ConfigurationError, match=f"line 3 of .*a.jsonl: .*{reason}"):
        Chats(path, WORDS)


def _table(path, separator, encoding):
    with path.open("w", encoding=encoding, newline="") as file:
        rows = [["Prompt", "completion "], *(pair.values() for pair in PAIRS), ["", ""]]
        csv.writer(file, delimiter=separator).writerows(rows)


_LINES = [json.dumps(pair, ensure_ascii=False) for pair in PAIRS]
SAVED = {
    "bom.jsonl": lambda path: path.write_text("\r\n".join(_LINES), "utf-8-sig"),
    "utf16.JSONL": lambda path: path.write_text("\n\n".join(_LINES), "utf-16"),
    "lines.json": lambda path: path.write_text("\r".join(_LINES), "utf-8"),
    "array.json": lambda path: path.write_text("\n" + json.dumps(PAIRS, indent=2), "utf-8-sig"),
    "notepad.jsonl.txt": lambda path: path.write_text("\n".join(_LINES), "utf-8"),
    "spaced.csv": lambda path: path.write_text(
        'prompt, completion,\né?, "007"\n"a,\n""b""", NA\nd, 2024-01-05', "utf-8"
    ),
    "excel.csv": lambda path: _table(path, ",", "utf-8-sig"),
    "excel.tsv": lambda path: _table(path, "\t", "utf-16"),
    "[a].parquet": lambda path: datasets.Dataset.from_list(PAIRS).to_parquet(path.open("wb")),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_rows(name, tmp_path):
    SAVED[name](tmp_path / name)
    assert rows_of(tmp_path / name) == rows_of(PAIRS)
    assert rows_of([tmp_path / name, str(tmp_path / name)]) == rows_of(PAIRS * 2)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.csv", b"prompt;completion\na;b", "line 1 .* the headings are"),
        ("a.csv", b"prompt,completion\na,b,c", "line 2 .* 3 cells under 2"),
        ("a.csv", b'prompt,completion\na,"b\nc,d', "line 2 .* quotes"),
        ("a.txt", "a\né".encode("cp1252"), "line 2 .* Save the file as UTF-8"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"},\n]', "line [23] .* not valid JSON"),
        ("a.jsonl", b"\n", "no row"),
        ("a.csv", b"prompt,completion,\na,b,c", "line 2 .* 3 cells under 2"),
        ("a.csv", b"text\na\ntext\nb", "line 3 .* repeats the headings"),
        ("a.txt", "ab".encode("utf-16")[:-1], "cut short"),
        ("a.jsonl", b"a" * 2000, "line 1 .* under 16 Mi"),
        ("a.parquet", b"no", "a.parquet"),
        ("a.xlsx", b"", "names end in .jsonl"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_names_the_cause(name, content, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(_sources, "_LONGEST_LINE", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tb.ConfigurationError, match=reason):
        Chats(tmp_path / name, WORDS)


def test_long_chats_are_left_out_and_reported_on_every_start(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"messages": chat("a" * n, "b")} for n in (1, 30, 40, 2)])
    for _ in range(2):
        with pytest.warns(
            UserWarning, match="2 of the 4 rows .* 30 tokens. The first is line 2 of"
        ):
            data = Chats(path, WORDS, max_length=30)
        assert (data.too_long, len(data.train.dataset)) == (2, 2)
    with pytest.raises(tb.ConfigurationError, match="would leave out 4 of the 4"):
        Chats(path, WORDS, max_length=5)


def test_a_long_text_is_cut_and_each_token_is_still_predicted_once():
    rows = rows_of([{"text": "abcdefghi"}], max_length=4)
    assert [WORDS.decode(row["labels"][1:]) for row in rows] == ["bcd", "efg", "hi<|end|>"]


def test_a_share_is_held_out_in_the_same_way_whatever_the_seed():
    found = []
    for seed in range(2):
        tb.seed_everything(seed)
        data = Chats([{"text": f"{n:02}"} for n in range(20)], WORDS, val=0.1)
        found.append(
            [
                [WORDS.decode(row["labels"][:2]) for row in own.dataset]
                for own in (data.train, data.val)
            ]
        )
    assert found[0] == found[1]
    train, val = found[0]
    assert val == ["01", "18"]
    assert sorted(train + val) == [f"{n:02}" for n in range(20)]
    assert Chats(PAIRS, WORDS).val is None
    assert len(Chats(PAIRS, WORDS, val=PAIRS[:2]).val.dataset) == 2


def test_a_changed_file_or_template_is_never_served_from_the_cache(tmp_path):
    for answer, end in ("b", "<|end|>"), ("c", "<|end|>"), ("c", "</s>"):
        path = write(tmp_path / "a.jsonl", [{"messages": chat("a", answer)}])
        (row,) = rows_of(path, template=talk.CHATML.replace("<|end|>", end))
        assert answers(WORDS, row) == [f"{answer}{end}\n"]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("masked", "Use a causal model"),
        ("seq2seq", "encoder_decoder=True"),
        ("causal", "more tokens"),
    ],
)
def test_a_model_that_does_not_fit_the_rows_is_refused(kind, reason):
    with pytest.raises(tb.ConfigurationError, match=reason):
        tb.Trainer([HuggingFace()], max_steps=1).fit(tiny.build(kind), Chats(PAIRS, WORDS).train)


def test_what_cannot_be_loaded_is_refused(tmp_path):
    with pytest.raises(tb.ConfigurationError, match="finds no file"):
        Chats(tmp_path / "a.jsonl", WORDS)
    with pytest.raises(tb.ConfigurationError, match="one split"):
        Chats(datasets.DatasetDict(train=datasets.Dataset.from_list(PAIRS)), WORDS)
    with pytest.raises(tb.ConfigurationError, match="a share between 0 and 1"):
        Chats(PAIRS, WORDS, val=10)
    with pytest.raises(tb.ConfigurationError, match="cannot load"):
        pretrained(tmp_path)
    tiny.build("causal").save_pretrained(tmp_path)
    with pytest.raises(tb.ConfigurationError, match="no tokenizer"):
        Chats(PAIRS, tmp_path)
    with pytest.raises(tb.ConfigurationError, match="no option 'rank'"):
        pretrained(tmp_path, lora={"rank": 2})
    assert torch.equal(tiny.flat(pretrained(tmp_path)), tiny.flat(tiny.build("causal")))
