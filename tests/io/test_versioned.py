import pytest

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.versioned import VersionedJson

NOTE = VersionedJson("note", 2, "a note")


def read(path):
    with NOTE.reading(path) as content:
        return content["format_version"], content["text"]


def test_what_is_written_is_read_and_may_state_an_older_version(tmp_path):
    for content, version in ((dict(text="é"), 2), (dict(text="é", format_version=1), 1)):
        (tmp_path / "a.json").write_text(NOTE.dumps(content))
        assert read(tmp_path / "a.json") == (version, "é")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "other", "format_version": 1}', "is not a note. Move it away"),
        ('{"format": "note", "format_version": 3}', "is from a newer mmseg-vbll"),
        ('{"format": "note", "format_version": 2}', r"cannot be read as a note \('text' is missing"),
        ('{"format": "no', "cannot be read as a note"),
        ("[]", "cannot be read as a note"),
    ],
)
def test_another_format_a_newer_version_and_damage_are_refused(text, message, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(DataError, match=message):
        read(tmp_path / "a.json")
