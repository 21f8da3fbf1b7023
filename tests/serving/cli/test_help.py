import subprocess
import sys


def test_help_imports_no_ray():
    script = (
        "import sys; from serving.cli.main import app;"
        "app(['--help'], standalone_mode=False); sys.exit('ray' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, "check" in done.stdout) == (0, True)
