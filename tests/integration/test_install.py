"""Real pip installs into fresh environments outside the checkout.

Each environment borrows this one's third-party packages, and pip runs with no index, so nothing
is downloaded and no `trainbus*` name can come from a stranger.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from support import ROOT, run_python, write

PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))

OTHER_WAYS = ("path", "sdist", "git", "editable")

PROBE = """
    import importlib.metadata, json, sys, torch, trainbus as tb

    class Model(tb.Module):
        def __init__(self, automatic):
            super().__init__()
            self.w, self.automatic_optimization = torch.nn.Parameter(torch.zeros(())), automatic
        def training_step(self):
            if self.automatic_optimization:
                return self.w * 2
            self.manual_backward(self.w * 2)
            self.optimizers().step()
        def configure_optimizers(self):
            return torch.optim.SGD([self.w], lr=1.0)

    found = {"version": importlib.metadata.version("trainbus"), "core": tb.__file__}
    for mode in ("manual", "automatic"):
        try:
            model = Model(mode == "automatic")
            tb.Trainer(max_steps=1).fit(model, [0])
            found[mode] = model.w.item()
        except tb.ConfigurationError as error:
            found[mode] = str(error)
    extras = "deepspeed jsonargparse lightning matplotlib mlflow optuna transformers wandb"
    found["extras"] = [name for name in extras.split() if name in sys.modules]
    points = importlib.metadata.entry_points(group="trainbus.plugins")
    loaded = {name: __import__(tb.load_plugin(name).__module__) for name in points.names}
    for command in importlib.metadata.entry_points(group="trainbus.commands", name="fit"):
        loaded["fit"] = __import__(command.module)
    found["plugins"] = {module.__name__: module.__file__ for module in loaded.values()}
    print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def borrowed(tmp_path_factory):
    # Under any other name, hypothesis would take all of torch for our code, and parse it.
    folder = tmp_path_factory.mktemp("borrowed") / "site-packages"
    folder.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "trainbus" not in entry.name and entry.suffix != ".pth":
            (folder / entry.name).symlink_to(entry)
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A committed copy of what the root distribution is built from."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("core", "plugins"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy", "--no-gpg-sign"]):
        subprocess.run([*git, *command], check=True)
    return folder


class Environment:
    def __init__(self, folder, borrowed):
        venv.create(folder / "env", symlinks=True)
        self.folder, self.python = folder, folder / "env/bin/python"
        self.site = folder / f"env/lib/python3.{sys.version_info.minor}/site-packages"
        self.here = {"python": self.python, "cwd": folder}
        write(self.site / "borrowed.pth", f"{borrowed}\n")

    def pip(self, *arguments):
        run_python("-m", "pip", *arguments, python=self.python, cwd=self.folder)

    def install(self, *arguments):
        self.pip("install", "--no-index", "--no-build-isolation", "--no-compile", *arguments)

    def probe(self, **env):
        script = write(self.folder / "probe.py", PROBE)
        done = run_python(script, python=self.python, cwd=self.folder, env=env)
        return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture
def env(tmp_path, borrowed):
    return Environment(tmp_path, borrowed)


def assert_whole(found, inside):
    version = tomllib.loads((ROOT / "core/pyproject.toml").read_text())["project"]["version"]
    assert (found["version"], found["manual"], found["automatic"]) == (f"{version}+all", -2, -2)
    assert sorted(found["plugins"]) == [f"trainbus_{name}" for name in PLUGINS]
    assert found["extras"] == []
    assert all(
        Path(file).is_relative_to(inside) for file in [found["core"], *found["plugins"].values()]
    )


@pytest.mark.parametrize(
    "how", ["wheel", *(pytest.param(how, marks=pytest.mark.slow) for how in OTHER_WAYS)]
)
def test_the_root_installs_with_every_plugin(env, source, how):
    if how in ("wheel", "sdist"):
        run_python("-m", "build", "--no-isolation", f"--{how}", "-o", env.folder / "dist", source)
    built = list(env.folder.glob("dist/*"))
    env.install(
        *{"path": [source], "git": [f"git+file://{source}"], "editable": ["-e", source]}.get(
            how, built
        )
    )
    assert_whole(env.probe(), source if how == "editable" else env.site)


@pytest.mark.slow
def test_the_bundle_is_found_where_no_pth_file_is_read(env, source):
    env.install("--no-deps", "--target", env.folder / "target", source)
    assert_whole(env.probe(PYTHONPATH=str(env.folder / "target")), env.folder / "target")


@pytest.mark.slow
def test_the_core_alone_then_with_one_plugin_then_without_it(env, source):
    env.install(source / "core")
    alone = env.probe()
    assert (alone["manual"], alone["plugins"]) == (-2, {})
    assert "no active plugin provides it" in alone["automatic"]
    env.install(source / "plugins/optim")
    found = env.probe()
    assert (found["automatic"], list(found["plugins"])) == (-2, ["trainbus_optim"])
    env.pip("uninstall", "-y", "trainbus-optim")
    assert env.probe() == alone


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wheel", "git"])
def test_each_plugin_installs_by_itself_beside_the_core(env, source, how):
    def member(folder):
        if how == "git":
            return f"git+file://{source}#subdirectory={folder}"
        run_python(
            "-m", "build", "--no-isolation", "-w", "-o", env.folder / folder, source / folder
        )
        return next((env.folder / folder).glob("*.whl"))

    env.install(member("core"))
    for name in PLUGINS:
        manifest = tomllib.loads((source / f"plugins/{name}/pyproject.toml").read_text())
        declared = re.findall(r"trainbus-(\w+)", " ".join(manifest["project"]["dependencies"]))
        assert not declared or name == "lightning"
        env.install(*(member(f"plugins/{each}") for each in (name, *declared)))
        run_python("-c", f"import trainbus_{name}, trainbus; trainbus.Trainer()", **env.here)
        env.pip("uninstall", "-y", *(f"trainbus-{each}" for each in (name, *declared)))


@pytest.mark.slow
def test_the_root_replaces_the_core_and_a_separate_plugin_wins_until_it_is_removed(env, source):
    env.install(source / "core", source / "plugins/optim")
    env.install(source)
    found = env.probe()
    assert_whole(found, env.site)
    assert "trainbus_bundled" not in found["plugins"]["trainbus_optim"]
    env.pip("uninstall", "-y", "trainbus-optim")
    found = env.probe()
    assert_whole(found, env.site)
    assert "trainbus_bundled" in found["plugins"]["trainbus_optim"]


@pytest.fixture(scope="module")
def authors(tmp_path_factory, borrowed, source):
    """The least that a plugin's author needs, with a new plugin and the example packages."""
    env = Environment(tmp_path_factory.mktemp("authors"), borrowed)
    env.install(f"{source}/core[testing]", source / "plugins/optim", source / "plugins/resume")
    run_python(env.python.with_name("trainbus"), "new-plugin", "grad-norm", **env.here)
    examples = shutil.copytree(ROOT / "examples/packages", env.folder / "examples")
    env.install("./grad-norm[test]", examples / "spikes", examples / "drop-spikes")
    return env


@pytest.mark.slow
def test_a_new_plugin_passes_its_own_tests_and_mypy(authors):
    inside = {"python": authors.python, "cwd": authors.folder / "grad-norm"}
    assert "3 passed" in run_python("-m", "pytest", **inside).stdout
    # These parts of torch take half of mypy's time, and the plugin uses none of them.
    parts = ("_dynamo", "_inductor", "_functorch", "ao", "distributed", "export", "fx", "onnx")
    with (inside["cwd"] / "pyproject.toml").open("a") as file:
        modules = [f"torch.{part}.*" for part in parts]
        file.write(f"[[tool.mypy.overrides]]\nmodule = {modules}\nfollow_imports = 'skip'\n")
    assert (
        "no issues found in 3 source files"
        in run_python("-m", "mypy", "--cache-dir", os.devnull, **inside).stdout
    )


SPIKES = """
    import json, sys, torch, trainbus as tb
    from trainbus_tools.command import main

    def train(plugins):
        net = torch.nn.ParameterList([torch.ones(())])
        trainer = tb.Trainer(plugins, max_epochs=1, device="cpu")
        trainer.provide("training_step")(lambda batch: net[0] * batch)
        trainer.fit(net, [1, 2, 50, 4], optimizers=torch.optim.SGD(net.parameters(), lr=1 / 64))
        return net[0].item()

    found = [train(["spikes"]), train(["spikes", "drop-spikes"]), train(["drop-spikes", "spikes"])]
    try:
        train(["drop-spikes"])
    except tb.ConfigurationError as error:
        found.append(str(error))
    found.append([name for name in ("hypothesis", "trainbus.testing") if name in sys.modules])
    print(json.dumps(found))
    main(["hooks", "loss_spike"])

    from trainbus.testing import check_plugin
    check_plugin(lambda: [tb.load_plugin("spikes")(factor=1.0), "drop-spikes"], examples=3)
"""


@pytest.mark.slow
def test_one_package_declares_a_hook_and_another_implements_it(authors):
    script = write(authors.folder / "train.py", SPIKES)
    found, *listing = run_python(script, **authors.here).stdout.splitlines()
    *weights, refusal, imported = json.loads(found)
    assert weights == [1 - 57 / 64, 1 - 7 / 64, 1 - 7 / 64]
    assert "'drop-spikes' requires 'spikes'" in refusal
    assert imported == []
    assert listing[0] == "loss_spike(loss, usual)  event, declared by spikes"
    assert listing[2].split() == ["calls:", "drop-spikes"]


def test_the_import_rules_cover_every_plugin():
    rules = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layers, forbidden, *_ = rules["contracts"]
    packages = [f"trainbus_{name}" for name in PLUGINS]
    top, others, _core = layers["layers"]
    assert top == "trainbus_lightning"
    assert sorted([top, *others.split(" | ")]) == forbidden["source_modules"] == packages
