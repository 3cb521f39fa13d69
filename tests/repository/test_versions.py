"""The releases that the README and pyproject.toml name are those that CI tests."""

import tomllib

from packaging.requirements import Requirement
from packaging.version import Version
from support.paths import REPOSITORY

LIBRARIES = ["torch", "Triton", "Ray", "pytest"]


def versions_in(lines):
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    return {it.name: Version(clause.version) for it in requirements for clause in it.specifier}


def pinned_in(name):
    return versions_in((REPOSITORY / "ci" / name).read_text().splitlines())


def in_words(versions):
    named = [f"{name} {versions[name.lower()].major}.{versions[name.lower()].minor}" for name in LIBRARIES]
    return f"{', '.join(named[:-1])} and {named[-1]}"


def test_the_lower_bounds_are_the_oldest_releases_that_are_tested():
    bounds = versions_in(tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"])
    assert {name.lower(): bounds[name.lower()] for name in LIBRARIES} == pinned_in("versions/oldest.txt")


def test_the_readme_names_the_releases_that_are_tested():
    oldest = pinned_in("versions/oldest.txt")
    newest = pinned_in("requirements.txt") | pinned_in("versions/newest.txt")
    readme = " ".join((REPOSITORY / "README.md").read_text().split())
    assert f"from {in_words(oldest)} to {in_words(newest)}" in readme
