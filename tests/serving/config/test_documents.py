import pytest

from router.config.bounds import CONFIG_VARIABLE
from serving.config.file import ConfigError, parse_documents, read_documents


def test_documents_anchors_crlf_and_a_bom_read_as_the_clean_file():
    text = "\ufeff---\r\na: &x {b: 1}\r\nc: {<<: *x}\r\n---\r\n# nothing\r\n---\r\nd: 2\r\n...\r\n"
    assert parse_documents(text.encode(), "f") == [{"a": {"b": 1}, "c": {"b": 1}}, {"d": 2}]


def test_a_key_that_overrides_a_merge_is_no_duplicate_however_deep_its_anchor():
    text = b"a: [[&x {k: 1}, &y {<<: *x, k: 2}]]\nb: {<<: *y}\n"
    assert parse_documents(text, "f") == [{"a": [[{"k": 1}, {"k": 2}]], "b": {"k": 2}}]


@pytest.mark.parametrize("value", ["!!bool maybe", "!!int ''", "!!timestamp soon"])
def test_a_value_that_belies_its_tag_is_refused(value):
    with pytest.raises(ConfigError, match="does not fit its !! tag"):
        parse_documents(f"a: {value}".encode(), "f")


def test_a_duplicate_key_names_its_line_in_the_file():
    with pytest.raises(ConfigError, match="f: line 4: the key 'b' is given twice"):
        parse_documents(b"a: 1\n---\nb: 1\nb: 2\n", "f")


@pytest.mark.parametrize(
    ("fits", "does_not", "problem"),
    [
        ("a: &a " + "x" * 500 + "\nb: [*a, *a", ", *a", "is over 1,600 bytes"),
        ("a: &a {" + "x" * 500 + ": 1}\nb: [<<: *a, <<: *a", ", <<: *a", "is over 1,600 bytes"),
        ("a: &a [1, 2]\nb: [" + "*a, " * 31, "1", "has over 100 values"),
        ("[1]\n---\n" * 49 + "[1", ", 1", "has over 100 values"),
        ("[" * 64, "[]", "is nested over 64 deep"),
        ("[&a [[], &b []], " + "[" * 61 + "*a, [*b]", ", [*a]", "is nested over 64 deep"),
        ("&a [1", ", *a", "is nested over 64 deep"),
    ],
)
def test_limits_are_on_what_the_aliases_come_to(monkeypatch, fits, does_not, problem):
    monkeypatch.setenv(CONFIG_VARIABLE, "1.6k")
    end = "]" * (fits.count("[") - fits.count("]"))
    assert parse_documents(f"{fits}{end}".encode(), "f")
    with pytest.raises(ConfigError, match=f"with its aliases written out, it {problem}"):
        parse_documents(f"{fits}{does_not}{end}".encode(), "f")


def test_a_file_past_the_limit_is_not_parsed_until_that_is_raised(tmp_path, monkeypatch):
    (file := tmp_path / "big.yaml").write_bytes(b"#" * 1001)
    for limit, problem in [("1k", "is over 1,000 bytes"), ("lots", "is not a whole quantity")]:
        monkeypatch.setenv(CONFIG_VARIABLE, limit)
        with pytest.raises(ConfigError, match=problem) as raised:
            read_documents(file)
        assert CONFIG_VARIABLE in str(raised.value)
    for limit in ("1001", "none"):
        monkeypatch.setenv(CONFIG_VARIABLE, limit)
        assert read_documents(file) == []
