import logging
import sys

import pytest

import trainbus as tb
from support import Scalar, write
from trainbus_optim import ClipGradients, Optimization


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay a distribution on the path, as an installer would."""
    monkeypatch.syspath_prepend(tmp_path)
    modules = []

    def lay(module, group, name, source=None):
        source = (
            source
            or """
            class Plugin:
                calls = []
                def __init__(self, tag="default"): self.tag = tag
                def fit_start(self): self.calls.append(self.tag)
        """
        )
        write(tmp_path / f"{module}.py", source)
        info = tmp_path / f"{module}-1.0.dist-info"
        write(info / "METADATA", f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        write(info / "entry_points.txt", f"[trainbus.{group}]\n{name} = {module}:Plugin\n")
        sys.path_importer_cache.clear()
        modules.append(module)

    yield lay
    for module in modules:
        sys.modules.pop(module, None)


def test_an_available_plugin_is_imported_only_when_named(install):
    install("acme", "plugins", "my-plugin")
    assert "my-plugin" not in tb.Trainer().plugins
    assert "acme" not in sys.modules
    tb.Trainer(["my-plugin"], max_steps=1).fit(Scalar(), [[1.0]])
    assert tb.load_plugin("my-plugin").calls == ["default"]


def test_a_listed_instance_replaces_the_autoloaded_one(install):
    install("acme", "autoload", "my-plugin")
    kind = tb.load_plugin("my-plugin")
    for plugins in ([], [kind("mine")]):
        tb.Trainer(plugins, max_steps=1).fit(Scalar(), [[1.0]])
    assert kind.calls == ["default", "mine"]


def test_a_plugin_is_switched_off_in_three_ways_without_being_imported(install, monkeypatch):
    install("acme", "autoload", "my-plugin")
    assert "my-plugin" not in tb.Trainer(disable=["my-plugin"]).plugins
    assert list(tb.Trainer(autoload=False).plugins) == ["resume"]
    monkeypatch.setenv("TRAINBUS_DISABLE", "not-installed, my-plugin")
    assert "my-plugin" not in tb.Trainer().plugins
    assert "acme" not in sys.modules


@pytest.mark.parametrize("options", [{"plugins": ["optin"]}, {"disable": ["optin"]}])
def test_an_unknown_name_lists_the_installed_ones(options):
    with pytest.raises(tb.ConfigurationError, match=r"'optin'.*clip-gradients.*optim"):
        tb.Trainer(**options)


def test_a_broken_entry_point_names_its_package_and_the_way_out(install):
    install("acme", "autoload", "broken", "import not_there")
    with pytest.raises(tb.ConfigurationError, match=r"acme 1\.0.*not_there.*disable=\['broken'\]"):
        tb.Trainer()
    assert "optim" in tb.Trainer(disable=["broken"]).plugins


def test_two_packages_under_one_name_are_refused(install):
    install("acme", "plugins", "twin")
    install("bolt", "plugins", "twin")
    with pytest.raises(tb.ConfigurationError, match="Two plugins are installed as 'twin'"):
        tb.Trainer(["twin"])


def test_a_named_plugin_that_needs_arguments_says_how_to_give_them():
    with pytest.raises(tb.ConfigurationError, match=r"load_plugin\('clip-gradients'\)\(\.\.\.\)"):
        tb.Trainer(["clip-gradients"])
    assert tb.load_plugin("clip-gradients") is ClipGradients


def test_the_first_record_lists_the_plugins_and_their_origins(install, caplog):
    install("acme", "autoload", "my-plugin")
    with caplog.at_level(logging.INFO, "trainbus"):
        tb.Trainer([Optimization()], max_steps=1).fit(Scalar(), [[1.0]])
    assert "'my-plugin': 'autoloaded, acme:Plugin from acme 1.0'" in caplog.messages[0]
    assert "'optim': 'listed, trainbus_optim" in caplog.messages[0]


def test_a_notice_cannot_forge_a_log_line(caplog):
    with caplog.at_level(logging.INFO, "trainbus"):
        tb.Trainer(autoload=False).notify("100%s\nevent='run'")
    assert caplog.messages == ["event='notice' message=\"100%s\\nevent='run'\""]
