"""`patched` replaces an attribute and restores it."""

import pytest

from kernelgate.patching import patched


class Parent:
    inherited = "parent's"


class Child(Parent):
    @staticmethod
    def own():
        return "child's"


def test_every_kind_of_attribute_is_as_it_was_after_an_exception():
    before = dict(vars(Child))
    with pytest.raises(KeyError), patched(Child, own=1, inherited=2, new=3):
        assert (Child.own, Child.inherited, Child.new, Parent.inherited) == (1, 2, 3, "parent's")
        raise KeyError
    assert dict(vars(Child)) == before
    assert Child().own() == "child's"
