import pytest

from serving.config.documents import MAX_BYTES, ConfigError, parse_documents, read_documents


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
    "text",
    [
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
        "a: &a [*a]",
    ],
)
def test_aliases_may_not_expand_without_bound(text):
    with pytest.raises(ConfigError, match="with its aliases written out"):
        parse_documents(text.encode(), "f")


def test_a_file_past_the_limit_is_not_parsed(tmp_path):
    (file := tmp_path / "big.yaml").write_bytes(b"#" * (MAX_BYTES + 1))
    with pytest.raises(ConfigError, match="is over 8 MiB"):
        read_documents(file)
