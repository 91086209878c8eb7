import hypothesis
import pytest
from hypothesis import strategies as st

from tfa_ppo.errors import UserError
from tfa_ppo.training.config import flagfile

CANONICAL_TEXT = "--env=CartPole-v1\n--root_dir=my runs/é\n--nogreedy\n"
EXPECTED = [("env", "CartPole-v1"), ("root_dir", "my runs/é"), ("nogreedy", None)]
SPECIAL_CHARACTER_TEXT = st.lists(
    st.sampled_from([*"-=#'\"\\ \t\n\r${}/aU0\u201c\u201d\ufeff\ufffd", "--", " --x", "$'", "//"])
).map("".join)


def read_flags(tmp_path, content):
    path = tmp_path / "my.flags"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(entry.name, entry.value) for entry in flagfile.read(path)]


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_TEXT.rstrip(),
        CANONICAL_TEXT.replace("\n", "\r\n"),
        CANONICAL_TEXT.replace("\n", "\r"),
        *(
            CANONICAL_TEXT.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        ),
        "# café\n".encode("cp1252") + CANONICAL_TEXT.encode(),
        CANONICAL_TEXT.replace("--", " \t--").replace("\n", " \xa0\t\n\n"),
        "// title\n" + CANONICAL_TEXT.replace("\n", "  # it's --why=1\n"),
        CANONICAL_TEXT.replace("=", " "),
        CANONICAL_TEXT.replace("=", " = "),
        CANONICAL_TEXT.replace("\n", " \\\n"),
        CANONICAL_TEXT.replace("\n", " "),
        CANONICAL_TEXT.replace("--", "\u2013"),
        CANONICAL_TEXT.replace("\n", "\n\ufeff") + "\x1a",
        '--env=\'CartPole-v1\'\n--root-dir "my runs/é" # "quoted"\n-nogreedy',
        "--env=\u201cCartPole-v1\u201d\n--root_dir=\u2018my runs/é\u2019\n--nogreedy",
    ],
)
def test_flagfile_accepts_encoding_and_formatting_variants(tmp_path, content):
    assert read_flags(tmp_path, content) == EXPECTED


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (r'"C:\new runs\table"', r"C:\new runs\table"),
        ("runs/#1", "runs/#1"),
        ("bob's runs", "bob's runs"),
        ('{"a": "x # y --z"}  # note', '{"a": "x # y --z"}'),
        ("""'{"a": "b"}'""", '{"a": "b"}'),
        ("-0.5", "-0.5"),
        ("//server/share", "//server/share"),
        (" # nothing", ""),
    ],
)
def test_value_preserves_punctuation(tmp_path, text, value):
    assert read_flags(tmp_path, f"--x={text}") == [("x", value)]


@pytest.mark.parametrize("line", [b"gamma=0.9", b"--env='open", b"--env=caf\xe9", b"--gamma:0.9"])
def test_parse_error_reports_line_number(tmp_path, line):
    with pytest.raises(UserError, match=r"my\.flags, line 3: "):
        read_flags(tmp_path, b"# title\r\n--seed=1\r\n" + line)


def test_include_is_expanded_inline_and_resolved_relative_to_parent(tmp_path):
    (tmp_path / "base.flags").write_text("--b=2")
    text = "--a=1\n--flagfile=base.flags\n--c=3\n--flagfile base.flags"
    assert [name for name, _ in read_flags(tmp_path, text)] == ["a", "b", "c", "b"]


def test_missing_or_circular_include_reports_line_number(tmp_path):
    with pytest.raises(UserError, match=r"line 2: Cannot read the flagfile 'absent\.flags'"):
        read_flags(tmp_path, "\n--flagfile=absent.flags")
    with pytest.raises(UserError, match=r"line 1: .* includes itself"):
        read_flags(tmp_path, "--flagfile=my.flags")


@hypothesis.settings(max_examples=300)
@hypothesis.given(SPECIAL_CHARACTER_TEXT | st.text(st.characters()))
def test_render_and_parse_round_trip_any_text(value):
    text = flagfile.render({"x": value, "y": "1"}).encode().decode()
    assert [entry[:2] for entry in flagfile.parse(text, "")] == [("x", value), ("y", "1")]


@hypothesis.settings(max_examples=300)
@hypothesis.given(
    st.binary()
    | SPECIAL_CHARACTER_TEXT.map("--x={}".format)
    | SPECIAL_CHARACTER_TEXT.map("--flagfile={}".format)
)
def test_any_file_parses_or_raises_one_line_error(tmp_path_factory, content):
    try:
        entries = read_flags(tmp_path_factory.getbasetemp(), content)
    except UserError as error:
        assert "my.flags, line " in str(error) and "\n" not in str(error)
    else:
        assert all(name.isidentifier() for name, _ in entries)


def test_empty_flagfile_logs_warning(tmp_path, caplog):
    assert read_flags(tmp_path, "") == []
    assert "my.flags holds no flags" in caplog.text
