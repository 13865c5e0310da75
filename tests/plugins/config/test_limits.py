"""A config's size, depth and aliases are limited."""

from pathlib import Path

import pytest

JOB = """
    def model(extra=None): ...
    def data(): ...
"""
CONFIG = "model: job.model\ndata: job.data\n"


def tower(step):
    levels = (f"a{i}: &a{i} {step.replace('@', f'*a{i - 1}')}" for i in range(1, 60))
    return f"{{a0: &a0 {{x: 1}}, {', '.join(levels)}}}"


TOO_MUCH = {
    "size": (f"[{'x' * 2**20}]", "limit of 1 MiB"),
    "values": (f"[{'1,' * 50_000}]", "limit of 50,000 values"),
    "lists": ("[" * 100_000 + "]" * 100_000, "limit of 50 levels"),
    "mappings": ("{a: " * 48 + "}" * 48, "limit of 50 levels"),
    "aliases": (tower("[@, @, @]"), "limit of 50,000 values"),
    "merges": (tower("{<<: [@, @, @]}"), "limit of 50,000 values"),
    "deep aliases": (tower("[@]"), "limit of 50 levels"),
    "long aliases": (f"[&a {'x' * 2000}{', *a' * 600}]", "limit of 1 MiB of text"),
}


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_too_much_is_refused_in_one_line_in_a_file_and_in_an_option(trainbus, kind):
    text, said = TOO_MUCH[kind]
    Path("more.yaml").write_text(f"model: {{init_args: {{extra: {text}}}}}")
    for given in ("more.yaml", f"--model.init_args.extra={text}"):
        (line,) = trainbus("fit", "config.yaml", given, status=1).err.splitlines()
        assert said in line
        assert len(line) < 300


@pytest.mark.parametrize("text", ["&a [*a]", "&a {<<: *a}"])
def test_an_alias_inside_its_own_value_is_refused(trainbus, text):
    Path("more.yaml").write_text(f"model: {{init_args: {{extra: {text}}}}}")
    assert "inside its own value" in trainbus("fit", "config.yaml", "more.yaml", status=1).err


def test_an_options_key_counts_as_nesting(trainbus):
    assert "50 levels" in trainbus("fit", "config.yaml", f"--model{'.a' * 5000}=1", status=1).err


def test_the_deepest_config_is_printed_and_read_again(trainbus):
    deepest = f"--model.extra={'{a: ' * 47}1{'}' * 47}"
    printed = trainbus("fit", "config.yaml", deepest, "--print_config").out
    Path("printed.yaml").write_text(printed)
    assert trainbus("fit", "printed.yaml", "--print_config").out == printed


def test_yaml_inside_text_is_never_parsed(trainbus):
    text = tower("[@, @, @]")
    assert text in trainbus("fit", "config.yaml", f"--model.extra='{text}'", "--print_config").out
