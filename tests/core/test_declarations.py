"""What a plugin declares about itself: its companions, its traits, and mistakes in either."""

import attrs
import pytest

import trainbus as tb
from support import Scalar
from trainbus_accumulate import Accumulate
from trainbus_optim import Optimization


def plugin(name, **declared):
    return type(name, (), {"fit_start": lambda self: None, **declared})()


def names(plugins, **options):
    active = tb.Trainer(plugins, **{"autoload": False, **options}).plugins
    return [name for name in active if name != "resume"]


@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: [one], lambda one: (one,)])
def test_companions_and_their_own_come_before_their_plugin(wrap):
    middle = plugin("Middle", companions=wrap(plugin("Inner")))
    listed = [plugin("First"), plugin("Outer", companions=wrap(middle))]
    assert names(listed) == ["First", "Inner", "Middle", "Outer"]


def test_a_lone_companion_takes_part_in_training():
    model = Scalar()
    tb.Trainer([plugin("Host", companions=Accumulate(2))], max_epochs=1).fit(model, [1.0, 3.0])
    assert model.w.item() == -2


@pytest.mark.parametrize("companion", ["accumulate", Accumulate(2)])
def test_disable_reaches_a_companion(companion, monkeypatch):
    host = plugin("Host", companions=[plugin("Middle", companions=companion)])
    assert names([host], disable=["accumulate"]) == ["Middle", "Host"]
    assert names([host], disable=["Middle"]) == ["Host"]
    monkeypatch.setenv("TRAINBUS_DISABLE", "accumulate")
    assert names([host]) == ["Middle", "Host"]


def test_a_companion_replaces_the_autoloaded_or_inherited_plugin_of_its_name():
    own = Optimization(check_finite=False)
    host = plugin("Host", companions=[own])
    for trainer in (tb.Trainer([host]), tb.Trainer().fork([host])):
        assert [p for p in trainer.plugins.values() if isinstance(p, Optimization)] == [own]
        assert trainer.plugins["optim"] is own


def test_a_companion_that_is_active_already_is_not_added_again():
    shared, listed = plugin("Shared"), Accumulate(3)
    first = plugin("A", companions=[shared, "accumulate"])
    second = plugin("B", companions=[shared, first])
    shared.companions = second
    trainer = tb.Trainer([first, second, listed], autoload=False, disable=["resume"])
    assert list(trainer.plugins) == ["Shared", "A", "B", "accumulate"]
    assert trainer.plugins["accumulate"] is listed


def test_a_companion_is_refused_for_what_a_listed_plugin_is():
    with pytest.raises(tb.ConfigurationError, match=r"Pass an instance: Accumulate\(\)"):
        names([plugin("Host", companions=Accumulate)])


@pytest.mark.parametrize(
    ("wrong", "value", "meant"),
    [
        ("require", ("optim",), "requires"),
        ("depends_on", "optim", "requires"),
        ("befor", ["optim"], "before"),
        ("run_after", ("optim",), "after"),
        ("state_per_ranks", True, "state_per_rank"),
        ("skip_alike", True, "skips_alike"),
        ("state_versions", 2, "state_version"),
        ("companion", ["accumulate"], "companions"),
        ("hookspec", tb.hookspecs, "hookspecs"),
        ("statedict", lambda self: {}, "state_dict"),
        ("flags", tb.Traits(skips_alike=True), "traits"),
    ],
)
def test_a_misspelt_declaration_is_pointed_out(wrong, value, meant):
    with pytest.warns(UserWarning, match=f"`{wrong}` of the plugin 'P'.*`{meant}`"):
        names([plugin("Host", companions=plugin("P", **{wrong: value}))])


@pytest.mark.parametrize(
    ("declared", "advice"),
    [
        ({"after": Optimization}, "Give the plugin's name"),
        ({"companions": lambda self: []}, "Make it a list"),
        ({"traits": {"skips_alike": True}}, "trainbus.Traits"),
    ],
)
def test_a_declaration_of_the_wrong_type_is_pointed_out(declared, advice):
    with pytest.warns(UserWarning, match=advice):
        names([plugin("P", **declared)])


def test_a_plugins_own_options_and_data_are_not_taken_for_declarations():
    @attrs.define
    class Own:
        require: str = "val_loss"
        required = 3
        requires_grad = True
        after_step = 5
        traits = ("tall", "green")

        def fit_start(self):
            pass

    assert names([Own()]) == ["Own"]


def test_traits_are_also_read_from_plain_attributes():
    old = plugin("Old", state_per_rank=True, traits=tb.Traits(skips_alike=True))
    assert tb.Traits.of(old) == tb.Traits(state_per_rank=True, skips_alike=True)


def test_a_unique_plugin_is_refused_when_it_is_listed_twice():
    first = plugin("Once", traits=tb.Traits(unique="Keep one."))
    with pytest.raises(tb.ConfigurationError, match=r"Once is listed twice.*Keep one"):
        tb.Trainer([first, type(first)()], max_epochs=1).fit(Scalar(), [1.0])


@pytest.mark.parametrize("slip", ["sanity_check", "SanityCheck"])
def test_a_misspelt_name_in_an_order_gets_a_warning_and_an_absent_plugin_none(slip):
    class Early:
        before = (slip, "absent")

        def batch_end(self):
            pass

    with pytest.warns(UserWarning, match="Did you mean 'sanity-check'") as caught:
        tb.Trainer(["sanity-check", Early()])
    assert len(caught) == 1
    with pytest.raises(tb.ConfigurationError, match="Did you mean 'sanity-check'"):
        tb.load_plugin("sanity_check")
