import stat

from router.config.admin_token import (
    METRICS_TOKEN_VARIABLE,
    READ_TOKEN_VARIABLE,
    TOKEN_VARIABLE,
    ensure_token,
    metrics_token,
    token_path,
)


def test_a_token_is_made_once_in_a_private_file(tmp_path, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    path = token_path(str(tmp_path), "app")
    assert ensure_token(path) == ensure_token(path) == path.read_text().strip() != ""
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_token_in_the_environment_is_not_written_down(tmp_path, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "given")
    monkeypatch.setenv(METRICS_TOKEN_VARIABLE, "theirs")
    monkeypatch.setenv(READ_TOKEN_VARIABLE, "and theirs")
    assert (ensure_token(tmp_path / "token"), list(tmp_path.iterdir())) == ("given", [])
    assert metrics_token("given") == "theirs"


def test_the_metrics_token_is_kept_beside_the_admin_token_and_follows_it(tmp_path, monkeypatch):
    monkeypatch.delenv(METRICS_TOKEN_VARIABLE, raising=False)
    for admin in ("first", "second"):
        monkeypatch.setenv(TOKEN_VARIABLE, admin)
        ensure_token(tmp_path / "token")
        assert (tmp_path / "metrics-token").read_text().strip() == metrics_token(admin)
    assert metrics_token("first") != metrics_token("second")
    assert stat.S_IMODE((tmp_path / "metrics-token").stat().st_mode) == 0o600


def test_a_token_file_that_an_editor_saved_is_read(tmp_path, monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    (path := tmp_path / "token").write_text("mine\n", encoding="utf-8-sig", newline="\r\n")
    assert ensure_token(path) == "mine"
