"""Wraps every private part of pytest that kernelgate uses, so that a new pytest release breaks only this module.

The driver imports this module, so it must not import torch.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import pytest
from _pytest.assertion import rewrite
from _pytest.config import _prepareconfig

# The loader that executes test modules and conftests, after rewriting their assertions.
AssertionRewritingHook = rewrite.AssertionRewritingHook


def configure(arguments: list[str], plugins: Sequence[object]) -> pytest.Config:
    """Parse a pytest command line and configure the plugins, as `pytest.main` does before it starts a session."""
    config = _prepareconfig(arguments, plugins=plugins)
    config._do_configure()
    return config


def unconfigure(config: pytest.Config) -> None:
    """Shut down the plugins of a config that `configure` returned, as `pytest.main` does at its end."""
    config._ensure_unconfigure()


def keep_parametrizations(metafunc: pytest.Metafunc, ids: Collection[str]) -> None:
    """Drop a test function's parametrisations whose ids are not in `ids`, unless that would drop them all."""
    wanted = [call for call in metafunc._calls if call.id in ids]
    if wanted:
        metafunc._calls = wanted


def keep_first_parametrization(metafunc: pytest.Metafunc) -> None:
    """Drop all of a test function's parametrisations but the first."""
    del metafunc._calls[1:]


def fixture_functions(item: pytest.Item) -> list[Callable[..., Any]]:
    """Return the functions of all the fixtures that a test uses, with those that other fixtures override."""
    definitions_by_name = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    return [definition.func for definitions in definitions_by_name.values() for definition in definitions]
