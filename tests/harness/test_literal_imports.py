"""Which calls of `import_module` cannot load the project's code, and so do not tie their caller to every edit."""

import runpy

import pytest

from kernelgate.harness.literal_imports import find_literal_imports

HELPER = '''
def has(minimum, package="x"):
    """Return whether the package is new enough."""
    try:
        return importlib.import_module(package).__version__ >= minimum
    except ImportError:
        print(f"{package} is missing")
'''


@pytest.fixture
def find(tmp_path):
    def find_in(body, helper=HELPER, parameters="name"):
        file = tmp_path / "library.py"
        top = "import functools, importlib\nfrom importlib import import_module"
        file.write_text(f"{top}\n{helper}\ndef caller({parameters}):\n    {body}\n")
        caller = runpy.run_path(str(file))["caller"]
        return find_literal_imports(caller, set(caller.__code__.co_names), "mine".__eq__)

    return find_in


@pytest.mark.parametrize("body", ["importlib.import_module('a.b')", "import_module('a.b', None)"])
def test_a_direct_import_of_another_package(find, body):
    found = find(body)
    assert (found.modules, found.names, found.helpers) == ({"a.b"}, {"import_module"}, [])


def test_imports_through_a_helper(find):
    found = find("return has(name, 'triton-xpu') or has('3', 'triton')")
    assert (found.modules, found.names) == ({"triton-xpu", "triton"}, {"has"})
    assert [helper.__name__ for helper in found.helpers] == ["has"]


@pytest.mark.parametrize(
    "body",
    [
        "import_module(name)",
        "import_module('mine.a')",
        "import_module('.a', 'mine')",
        "import_module('a'); importlib.import_module(name)",
        "import_module('a'); list(map(import_module, name))",
        "has('3', name)",
        "has('3', 'mine')",
        "has('3')",
        "has('3', package=name)",
        "has(*name, 'a')",
        "has('3', 'a'); has('3', name)",
        "has('3', 'a'); functools.partial(has, '3')(name)",
        "has('3', 'a'); name.has('3', name)",
        "has('3', 'a'); [has('3', package) for package in name]",
        "from mine import has; has('3', 'a')",
        "import mine as importlib; importlib.import_module('a')",
    ],
)
def test_a_caller_that_may_pass_any_other_name_has_none(find, body):
    assert not find(body).names


def test_a_parameter_hides_the_helper(find):
    assert not find("has('3', 'a'); importlib.import_module(has)", parameters="has").names


@pytest.mark.parametrize(
    "body",
    [
        "package = 'mine.' + package; return import_module(package)",
        "return import_module('mine.' + package)",
        "return import_module(package, 'mine')",
        "return import_module(package), import_module(minimum)",
        "return import_module(PACKAGE)",
        "for package in minimum: import_module(package)",
        "return (lambda package: import_module(package))(minimum), import_module",
        "from mine import package; return import_module(package)",
        "(package := minimum); return import_module(package)",
    ],
)
def test_a_function_that_may_import_another_name_than_it_is_given_is_no_helper(find, body):
    assert not find("has('3', 'a')", helper=f"def has(minimum, package):\n    {body}").names


def test_a_decorated_function_is_no_helper(find):
    prefixing = "def prefixed(function):\n    return lambda minimum, package: function(minimum, 'mine.' + package)"
    assert not find("has('3', 'a')", helper=f"{prefixing}\n@prefixed{HELPER}").names
