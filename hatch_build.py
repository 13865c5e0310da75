"""Builds the root distribution from its members: the core, and each folder under plugins/."""

import shutil
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

BUNDLE = "trainbus_bundled"


def _members(root: str) -> list[Path]:
    plugins = sorted(path.parent for path in Path(root).glob("plugins/*/pyproject.toml"))
    return [Path(root, "core"), *plugins]


def _foreign(requirements: list[str]) -> list[str]:
    names = {line: Requirement(line).name for line in requirements}
    return sorted(line for line, name in names.items() if name.partition("-")[0] != "trainbus")


class MergeMembers(MetadataHookInterface):
    """Gives the root every member's dependencies, extras, scripts and entry points."""

    def update(self, metadata: dict[str, Any]) -> None:
        projects = [
            tomllib.loads((member / "pyproject.toml").read_text(encoding="utf-8"))["project"]
            for member in _members(self.root)
        ]
        extras = {name: list(lines) for name, lines in self.config.get("extras", {}).items()}
        groups: dict[str, dict[str, str]] = {}
        for project in projects:
            for name, lines in project.get("optional-dependencies", {}).items():
                extras.setdefault(name, []).extend(lines)
            for group, points in project.get("entry-points", {}).items():
                groups.setdefault(group, {}).update(points)
        # The local version makes pip replace a core-only install, where it would skip an equal one.
        metadata["version"] = f"{projects[0]['version']}+all"
        metadata["dependencies"] = _foreign([d for p in projects for d in p["dependencies"]])
        metadata["optional-dependencies"] = {name: _foreign(d) for name, d in extras.items()}
        metadata["scripts"] = {k: v for p in projects for k, v in p.get("scripts", {}).items()}
        metadata["entry-points"] = groups


class BundlePlugins(BuildHookInterface[Any]):
    """Puts the plugins in a folder of their own, which a .pth file adds to the end of the path.

    A plugin installed by itself then wins, and shares no file with the bundle, so removing it
    breaks nothing.
    """

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sources = [member / "src" for member in _members(self.root)]
        self._scratch = Path(tempfile.mkdtemp())
        pth = self._scratch / f"{BUNDLE}.pth"
        if version == "editable":
            pth.write_text("".join(f"{source}\n" for source in sources[1:]), encoding="utf-8")
            build_data["force_include_editable"][str(pth)] = pth.name
            return
        pth.write_text(f"{BUNDLE}\n", encoding="utf-8")
        build_data["force_include"][str(pth)] = pth.name
        for source in sources[1:]:
            for package in source.glob("trainbus_*/"):
                build_data["force_include"][str(package)] = f"{BUNDLE}/{package.name}"

    def finalize(self, _version: str, _build_data: dict[str, Any], _artifact_path: str) -> None:
        shutil.rmtree(self._scratch)
