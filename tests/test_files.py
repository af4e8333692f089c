import pytest

from mlnood.errors import FileError
from mlnood.files import atomic, check_outputs, write_text


def test_a_failure_leaves_the_earlier_file_and_nothing_else(tmp_path):
    path = tmp_path / "out.txt"
    write_text(path, "earlier")
    with pytest.raises(KeyboardInterrupt), atomic(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "earlier"
    assert list(tmp_path.iterdir()) == [path]


def test_links_and_permissions_survive(tmp_path):
    path, link = tmp_path / "out.txt", tmp_path / "link.txt"
    path.touch(mode=0o600)
    link.symlink_to(path)
    write_text(link, "new")
    assert link.is_symlink() and path.read_text() == "new"
    assert path.stat().st_mode & 0o777 == 0o600


def test_places_that_cannot_be_written(tmp_path):
    for path in (tmp_path, tmp_path / "absent/out.txt"):
        with pytest.raises(FileError, match="cannot write"):
            write_text(path, "")


def test_an_input_under_another_name_is_not_overwritten(tmp_path):
    data, alias = tmp_path / "data", tmp_path / "alias"
    data.touch()
    alias.hardlink_to(data)
    check_outputs([tmp_path / "new"], [data, None])
    with pytest.raises(FileError, match="also an input"):
        check_outputs([alias], [None, data])
