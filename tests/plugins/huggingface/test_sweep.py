"""A seeded sample of `sweep.py`, which `tox -e architectures` runs on every class."""

import json
import random

import pytest

import trainbus as tb
from plugins.huggingface import sweep, zoo

LISTED = json.loads(sweep.LISTED.read_text())


def sample():
    """Return one class from each of transformers' tables."""
    built = [item for item in zoo.classes().items() if "model" not in LISTED.get(item[0], ())]
    random.Random(0).shuffle(built)
    return sorted({table: name for name, table in built}.values())


@pytest.mark.parametrize("name", sample())
def test_a_class_is_right_or_refused_as_listed(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    found = sweep.outcome(name)
    assert sweep.kinds(found) == sweep.kinds(LISTED.get(name, {})), found


def test_no_class_is_listed_as_wrong():
    assert [name for name, found in LISTED.items() if "WRONG" in sweep.kinds(found).values()] == []


def test_a_model_that_rescales_its_weights_for_evaluation_is_refused():
    model = zoo.build("RwkvForCausalLM", "CAUSAL_LM", rescale_every=1)
    with pytest.raises(tb.ConfigurationError, match="rescale_every=0"):
        tb.Trainer(["huggingface"], max_steps=1).fit(model, [zoo.batch_for(model, "CAUSAL_LM")])
