"""Files of marks as spreadsheets and people save them."""

import pytest
from helpers import table_of
from run_helpers import made_up_run

from mmseg_vbll import apis
from mmseg_vbll.errors import DataError


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    root = tmp_path_factory.mktemp("marks")
    made_up_run(root, list("abcde"))
    return root / "run", root / "audit.csv", apis.pick(root / "run", 3, "audit").names


def test_a_title_semicolons_and_notes_change_no_mark(audit):
    run, file, names = audit
    text = 'Audit, day 1\n\nName;Mark;note\n{};good;"two\nlines"\n;;\n{};bad;"big" one\n{};good;;;\n'
    file.write_text(text.format(*names))
    apis.decide(run, file)
    assert [table_of(run)[name]["verdict"] for name in names] == ["good", "bad", "good"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ('{},good,\n{},good,"unsure\n{},bad,', '" on line 3 that is not closed'),
        ('{},good,"unsure\n{},bad,\n{},bad,"blurred"', '" on line 2 that is not closed'),
        pytest.param("{},good\n" + "," * 100_000, "100,001 cells on line 3", id="commas"),
    ],
)
def test_a_broken_row_is_refused_with_its_line(rows, cause, audit):
    run, file, names = audit
    file.write_text(f"name,mark,note\n{rows.format(*names)}\n")
    with pytest.raises(DataError, match=rf"audit\.csv has .*{cause}"):
        apis.decide(run, file)
