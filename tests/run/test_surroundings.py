"""What counts as a change of the software around a project."""

from kernelgate.run.surroundings import digest_software


def test_a_package_on_the_import_path_is_known_by_its_record_and_other_code_by_its_contents(tmp_path):
    folder = tmp_path / "libraries"
    for name in ("installed/__init__.py", "installed-1.0.dist-info/RECORD", "copied/__init__.py"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text("installed/__init__.py,sha256=first,0\n")

    def changed_by_an_edit_of(name):
        before = digest_software([folder], tmp_path / "project")
        (folder / name).write_text("installed/__init__.py,sha256=second,0\n")
        return [key for key, digest in digest_software([folder], tmp_path / "project").items() if before[key] != digest]

    assert changed_by_an_edit_of("copied/__init__.py") == [str(folder / "copied/__init__.py")]
    assert changed_by_an_edit_of("installed-1.0.dist-info/RECORD") == ["installed-1.0"]
    assert str(folder / "installed/__init__.py") not in digest_software([folder], tmp_path / "project")
