"""Reading operators' YAML files."""

import pytest

from kvrelay.protocol.errors import StartupError
from kvrelay.yaml_file import MAX_BYTES, YamlFile


def read(tmp_path, data):
    (tmp_path / "f.yaml").write_bytes(data)
    file = YamlFile(tmp_path / "f.yaml", "--flag")
    return {key.value: file.value(value) for key, value in file.entries(file.root, "names with values")}


def test_a_file_as_windows_saves_it_reads_the_same(tmp_path):
    assert read(tmp_path, b"\xef\xbb\xbfa: 1\r\nb: [x]\r\n") == {"a": 1, "b": ["x"]}
    assert read(tmp_path, b"# nothing\n") == read(tmp_path, b"---\n") == {}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a: 1\n b: 2\n", "line 2: mapping values are not allowed"),
        (b"a: 1\nb: [2\n\n", "line 2: while parsing a flow sequence"),
        (b"a: 1\n\na: 2\n", "line 3: 'a' is given twice"),
        (b"\n- a\n", "line 2: expected names with values"),
        (b"a: &x 1\nb: *x\n", "line 2: aliases are not supported"),
        (b"a: 1\nb: " + b"[" * 20 + b"]" * 20, "line 2: it is nested more than 16 deep"),
        (b"a: 1\nb: caf\xe9\n", "line 2: it is not UTF-8"),
        (b"a: \xc3\xa9\nb: \x00\n", "line 2: it has a control character"),
        (b"a: 1\nb: !!python/name:os.system\n", "line 2: this value is not plain data"),
        (b"a: 1\n---\nb: 2\n", "line 2: expected a single document"),
        (b"#" * (MAX_BYTES + 1), "is larger than 4 MiB"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, data, cause):
    with pytest.raises(StartupError, match=f"^--flag .*f.yaml,? {cause}"):
        read(tmp_path, data)
