"""Holds the workspace to the table of crates in docs/architecture.md."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
WORKSPACE = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]
SECTION = (ROOT / "docs/architecture.md").read_text().split("\n## Crates\n")[1].split("\n## ")[0]
ROWS = {
    folder: (re.findall(r"[\w/]+", never), unsafe.strip())
    for folder, never, unsafe in re.findall(r"(?m)^\| `(.+?)` \|.*\|(.*)\|(.*)\|$", SECTION)
}


def manifest(folder: str) -> dict:
    return tomllib.loads((ROOT / folder / "Cargo.toml").read_text())


def uses(folder: str) -> set[str]:
    """The crates that it depends on, directly or not, and "Python" if any of them needs an interpreter."""
    folders = {manifest(other)["package"]["name"]: other for other in ROWS}
    names = manifest(folder).get("dependencies", {})
    direct = {folders[name] for name in names if name in folders}
    return direct.union(*map(uses, direct), ["Python"] if "pyo3" in names else [])


def test_the_table_lists_every_crate():
    members = {str(path.relative_to(ROOT)) for pattern in WORKSPACE["members"] for path in ROOT.glob(pattern)}
    assert set(ROWS) == {member for member in members if not member.startswith("tests/")}


@pytest.mark.parametrize("folder", ROWS)
def test_a_crate_uses_only_what_it_may(folder):
    above, never = {"Python", *list(ROWS)[: list(ROWS).index(folder)]}, set(ROWS[folder][0])
    assert never <= {"Python", *ROWS}
    assert uses(folder) <= above - never


@pytest.mark.parametrize("folder", ROWS)
def test_only_the_edges_allow_unsafe(folder):
    assert WORKSPACE["lints"]["rust"]["unsafe_code"] == "deny" and manifest(folder)["lints"] == {"workspace": True}
    allows = any("unsafe_code" in file.read_text() for file in (ROOT / folder).glob("src/**/*.rs"))
    assert allows == bool(ROWS[folder][1])
