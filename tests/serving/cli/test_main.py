"""What all commands share, and `sluice key`."""

import hashlib
import json
import os
import socket
import subprocess
import sys

import pytest
import yaml

from router.config.keys import hash_of
from tests.e2e.harness import free_port, run
from tests.serving.cli.commands import EXAMPLE, sluice


@pytest.mark.slow
@pytest.mark.parametrize(
    ("argv", "printed"),
    [(["--help"], "check"), (["check", str(EXAMPLE)], "models:"), (["doctor"], "open files")],
)
def test_a_command_does_not_import_ray(argv, printed):
    script = (
        "import sys; from serving.cli.main import app;"
        f"app({argv!r}, standalone_mode=False); sys.exit('ray' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0
    assert printed in done.stdout


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["check", "missing.yaml"], "cannot read missing.yaml"),
        (["status", "--url", f"http://127.0.0.1:{free_port()}"], "cannot reach Sluice"),
        (["status", "--url", "nonsense"], "cannot reach Sluice"),
    ],
)
def test_a_missing_file_or_app_is_a_plain_error(argv, words):
    done = sluice(*argv)
    assert done.exit_code == 1
    assert words in done.stderr


@pytest.mark.slow
def test_the_token_goes_to_the_files_app_and_never_to_a_proxy(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        address = f"http://127.0.0.1:{elsewhere.getsockname()[1]}"
        port = free_port()
        (tmp_path / "app.yaml").write_text(EXAMPLE.read_text().replace("8000", str(port)))
        env = os.environ | {"http_proxy": address, "no_proxy": "", "SLUICE_URL": address}
        done = run("sluice", "apply", tmp_path / "app.yaml", env=env, timeout=60)
    assert f"cannot reach Sluice at http://127.0.0.1:{port}" in done.stderr


def test_each_key_is_new_and_comes_with_its_hash():
    made = [yaml.safe_load(sluice("key").stdout), json.loads(sluice("key", "--json").stdout)]
    assert made[0]["key"] != made[1]["key"]
    for each in made:
        assert each["hash"] == f"sha256:{hashlib.sha256(each['key'].encode()).hexdigest()}"


@pytest.mark.parametrize("saved", [b"a", b"a\n", b"\xef\xbb\xbfa\r\n"])
def test_an_existing_key_is_hashed_however_it_was_saved(saved):
    assert sluice("key", "--stdin", stdin=saved).stdout == f"hash: {hash_of(b'a')}\n"


@pytest.mark.parametrize("saved", [b"", b"one\ntwo", "a".encode("utf-16")])
def test_what_could_not_be_sent_as_a_key_is_refused(saved):
    done = sluice("key", "--stdin", stdin=saved)
    assert (done.exit_code, done.stdout) == (1, "")
