import pytest

from kvrelay.checkpoint.files import allowed_destination, allowed_source
from kvrelay.protocol.errors import OperatorError


def test_a_root_admits_what_is_within_it_and_the_hub(tmp_path):
    (tmp_path / "a").mkdir()
    for path in ("a", "./a/", str(tmp_path / "a")):
        assert allowed_source(path, str(tmp_path), "--root", False) == str(tmp_path / "a")
    assert allowed_source("some/model", str(tmp_path), "--root", False) == "some/model"
    assert {allowed_destination(path, "s3://b/x/", "--root", False) for path in ("a/b", "s3://b/x/a/b")} == {
        "s3://b/x/a/b"
    }


@pytest.mark.parametrize("find", [allowed_source, allowed_destination])
@pytest.mark.parametrize("path", ["../a", "/etc", "./link", "file:///etc", "s3://b/xy", "s3://b/x/../y", "./a\0"])
@pytest.mark.parametrize("root", ["folder", "s3://b/x", None])
def test_all_else_is_refused(find, path, root, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path.parent)
    with pytest.raises(OperatorError, match=r"--root|not a folder"):
        find(path, str(tmp_path) if root == "folder" else root, "--root", False)
