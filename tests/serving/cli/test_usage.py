"""`sluice usage`, on the ledger of an app that is not running."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from router.config.routing import Retention
from router.usage.ledger import UsageLedger
from serving.cli.main import app
from tests.e2e.harness import free_port
from tests.router.usage.ledgers import DAY, row, saved, tariff, write
from tests.serving.simulation.configs import args

MARCH_1 = 1_709_251_200


@pytest.fixture(autouse=True)
def stopped_app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = args() | {"stateDir": str(tmp_path)}
    served = {"name": "mine", "import_path": "serving.app:build", "args": settings}
    http = {"host": "127.0.0.1", "port": free_port()}
    Path("app.yaml").write_text(yaml.safe_dump({"http_options": http, "applications": [served]}))
    rows = [
        row("search", ended=MARCH_1 - 1, input_tokens=1200),
        row("search", ended=MARCH_1, objective="batch"),
        row("[red]ads", ended=MARCH_1 + DAY, model="big", outcome="cancelled", estimated=True),
    ]
    saved(Path("mine/usage.db"), rows)


def usage(line):
    return CliRunner().invoke(app, ["usage", *line.split()], catch_exceptions=False)


def test_the_table_of_an_app_that_is_down_comes_from_its_file():
    done = usage("--config app.yaml")
    assert [line.split() for line in done.stdout.splitlines()[:5]] == [
        ["Day", "Tenant", "Model", "Requests", "Cancelled", "Input", "Output"],
        ["2024-02-29", "search", "chat", "1", "0", "1,200", "3"],
        ["2024-03-01", "search", "chat", "1", "0", "10", "3"],
        ["2024-03-02", "[red]ads", "big", "1", "1", "10", "3"],
        ["Total", "3", "1", "1,220", "9"],
    ]
    assert "an estimate for 1 of these" in done.stdout
    assert "cannot reach Sluice" in done.stderr and "mine/usage.db" in done.stderr


@pytest.mark.parametrize(
    ("choice", "days"),
    [
        ("--on 2024-03", ["2024-03-01", "2024-03-02"]),
        ("--since 29/2/2024 --until 2024-03-01", ["2024-02-29", "2024-03-01"]),
        ("--tenant search --since 2024-03-01", ["2024-03-01"]),
        ("--model big", ["2024-03-02"]),
        ("--on yesterday", []),
    ],
)
def test_days_tenants_and_models_can_be_chosen(choice, days):
    report = json.loads(usage(f"--file mine/usage.db --json {choice}").stdout)
    assert (list(report["days"]), report["total"]["requests"]) == (days, len(days))


def test_rows_are_grouped_as_asked():
    report = json.loads(usage("--file mine/usage.db --json --by Objective,tenants").stdout)
    assert [
        (each["objective"], each["tenant"], each["inputTokens"]) for each in report["rows"]
    ] == [
        ("", "[red]ads", 10),
        ("", "search", 1200),
        ("batch", "search", 10),
    ]


def test_a_bill_by_month_and_key_gives_costs_in_full_and_gpu_hours():
    times = [MARCH_1]
    ledger = UsageLedger(Path("priced.db"), clock=lambda: times[-1])
    ledger.configure(Retention(), [], {"chat": tariff(input=0.02, output=0)})
    ledger.hold_gpus({"chat": 2})
    times.append(MARCH_1 + 1800)
    write(ledger, [row(ended=MARCH_1, key="=ann"), row(ended=MARCH_1, input_tokens=10**9)])
    ledger.close()
    table = usage("--file priced.db --by month,key").stdout.splitlines()
    assert [line.split()[-2:] for line in table] == [
        ["Cost", "GPU-hours"],
        ["20.0000000", "1.000"],
        ["0.0000002", "0.000"],
        ["20.0000002", "1.000"],
    ]
    data = usage("--file priced.db --by month,key --key =ann --csv").stdout
    (line,) = csv.DictReader(io.StringIO(data))
    assert line == line | {"month": "2024-03", "key": "'=ann", "cost": "0.0000002"}


def test_no_name_becomes_a_formula_or_another_name_in_a_spreadsheet():
    marked = ["=1+1", "+1", "-1", "@SUM(A1)", "\uff1d1", '"=1', "'quoted", "007", "1e3"]
    plain = ['say "hi", then', "研究", "Zoë", "a-b", "42", "me@example.com"]
    saved(Path("names.db"), [row(name) for name in [*marked, *plain, "a;=1;  @b"]])
    data = usage("--file names.db --csv --by tenant").stdout_bytes
    rows = list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"))))
    expected = {*(f"'{name}" for name in marked), *plain, "a;'=1;'  @b"}
    assert {each["tenant"] for each in rows} == expected
    assert {each["inputTokens"] for each in rows} == {"10"}
    assert data.startswith(b"\xef\xbb\xbf")
    assert usage("--file mine/usage.db --csv").stdout_bytes.startswith(b'"day","tenant","model"')


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--file mine/usage.db --on 1/3/2024", "the day or the month could come first"),
        ("--file mine/usage.db --by tennant", "did you mean 'tenant'"),
        ("--file mine/usage.db --csv --json", "choose one"),
        ("--file mine/usage.db --app mine", "goes with no"),
        ("--file missing.db", "No such file"),
        ("--file mine", "is a folder"),
        ("--file app.yaml", "not a database"),
        ("--config app.yaml --url nonsense", "cannot reach Sluice"),
    ],
)
def test_a_mistake_is_a_plain_error(line, cause):
    done = usage(line)
    assert (done.exit_code, done.stdout) == (1, "")
    assert cause in done.stderr


@pytest.mark.slow
def test_the_command_imports_no_ray():
    program = (
        "import sys; from serving.cli.main import app\n"
        "app(['usage', '--config', sys.argv[1]], standalone_mode=False)\n"
        "assert 'ray' not in sys.modules"
    )
    command, root = [sys.executable, "-c", program, Path("app.yaml").resolve()], Path(__file__)
    assert b"1,220" in subprocess.check_output(command, cwd=root.parents[3])
