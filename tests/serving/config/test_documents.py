import pytest

from serving.config.documents import MAX_BYTES, ConfigError, parse_documents, read_documents


def test_documents_anchors_crlf_and_a_bom_read_as_the_clean_file():
    text = "\ufeff---\r\na: &x {b: 1}\r\nc: {<<: *x}\r\n---\r\n# nothing\r\n---\r\nd: 2\r\n...\r\n"
    assert parse_documents(text.encode(), "f") == [{"a": {"b": 1}, "c": {"b": 1}}, {"d": 2}]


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
