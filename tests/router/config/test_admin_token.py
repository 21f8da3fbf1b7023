import stat

from router.config.admin_token import TOKEN_VARIABLE, ensure_token, token_path


def test_a_token_is_made_once_in_a_private_file(tmp_path, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    path = token_path(str(tmp_path), "app")
    assert ensure_token(path) == ensure_token(path) == path.read_text().strip() != ""
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_token_in_the_environment_is_not_written_down(tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "given")
    assert (ensure_token(tmp_path / "token"), list(tmp_path.iterdir())) == ("given", [])


def test_a_token_file_that_an_editor_saved_is_read(tmp_path, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    (path := tmp_path / "token").write_text("mine\n", encoding="utf-8-sig", newline="\r\n")
    assert ensure_token(path) == "mine"
