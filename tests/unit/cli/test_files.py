"""Records files in common dialects, and the commands that need no service."""

import csv
import json
import os
import socket
import subprocess
import sys

import openpyxl
import pytest

from deployments.cli.calibrate.records import read_records
from deployments.cli.main import main
from deployments.common.errors import SetupError
from deployments.schemas.verification.certificate import read_certificate
from tests.support.checkpoints import write_json
from tests.support.cluster import find_free_port

PLAIN_CSV = "decision,margin,reference_decision\nYES,1.5,YES\nNO,0.25,YES\n"


def parse_records(directory, content, name="records.csv"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_records(directory / name, None)[0]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffsep=;\r\nDecision;Margin;Reference decision\r\nyes;1,5;Yes\r\n;;\r\nno;0,25;TRUE\r\n",
        "Run of 2 March, ward 4\n\n margin \treference-decision\tdecision\tnote\n1.5\tYES\tYES\n.25\tYES\tNO\ta, b\n",
        'decision, margin, reference_decision,\n"YES", "1.5", "YES",\n' + PLAIN_CSV.replace("YES,1.5,YES\n", ""),
        '{"Decision": "YES", "margin": 1.5, "reference_decision": true}\n\n'
        '{"decision": "NO", "margin": "0.25", "reference_decision": "YES"}',
    ],
)
def test_dialects_parse_like_plain_csv(tmp_path, content):
    assert parse_records(tmp_path, content) == parse_records(tmp_path, PLAIN_CSV)


def test_workbook_cover_sheet_and_title_are_skipped(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Cover"])
    sheet = book.create_sheet()
    for row in [
        ["Title"],
        [],
        ["DECISION", "margin", "reference_decision"],
        ["YES", 1.5, True],
        [],
        ["NO", 0.25, "yes"],
    ]:
        sheet.append([None, *row])
    book.save(tmp_path / "book.xlsx")
    assert read_records(tmp_path / "book.xlsx", None)[0] == parse_records(tmp_path, PLAIN_CSV)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN_CSV + "YES,,NO\n", "line 4: margin is missing"),
        (PLAIN_CSV + "YES,nan,NO\n", "line 4: margin is 'nan'"),
        (PLAIN_CSV + "YES,-1,NO\n", "line 4: margin"),
        (PLAIN_CSV + "1,2,0\n", "line 4: decision is '1'"),
        (PLAIN_CSV + "YES,1,5,NO\n", "line 4: it has 4 cells"),
        (PLAIN_CSV + 'YES,"1\nNO,1,NO\n', "line 4: a quotation mark"),
        (PLAIN_CSV.encode() + "NÖ,1,NO".encode("cp1252"), "line 4: this is not UTF-8"),
        ("decision,Decision ,margin,reference_decision,margin\n", "duplicate column margin"),
        ("decision,margin\nYES,1\n", "reference_decision"),
        ('{"decision": "YES", "margin": 1, "reference_decision": "NO"}\n{"decision": ', "line 2"),
        (PLAIN_CSV.splitlines()[0], "no rows"),
    ],
)
def test_invalid_row_is_an_error(tmp_path, content, message):
    with pytest.raises(SetupError, match=message):
        parse_records(tmp_path, content)


def test_calibrating_from_records(tmp_path, capsys):
    with (tmp_path / "records.csv").open("w") as file:
        rows = [["YES", n / 100, "NO" if n < 20 else "YES", n // 2] for n in range(600)] + [
            ["NO", 1, "NO", f"n{n}"] for n in range(20)
        ]
        csv.writer(file).writerows([["decision", "margin", "reference_decision", "<i>patient"], *rows])
    main(
        [
            "calibrate",
            "--records",
            str(tmp_path / "records.csv"),
            "--out",
            str(tmp_path),
            "--group",
            "<I>Patient",
            "--task",
            "<b>",
        ]
    )
    certificate = json.loads((tmp_path / "certa_thresholds.json").read_text())
    level = certificate["alpha"]["0.10"]["class_conditional"]
    assert list(certificate["alpha"]) == ["0.01", "0.05", "0.10"] and certificate["calibration"]["rows"] == 320
    assert level["tau_yes"] is not None and level["tau_no"] is None
    assert "NO would need about" in capsys.readouterr().out
    report = (tmp_path / "report.html").read_text()
    assert "over groups" in report and report.count("<svg") == 4
    assert not any(markup in report for markup in ("<b>", "<I>", "http", "<script"))


def test_commands_start_without_torch_or_ray_and_fail_in_one_line(tmp_path):
    modules = "beliefs", "calibrate.command", "project", "verify.command"
    imports = ", ".join(f"deployments.cli.{module}" for module in modules)
    check = f"import sys, {imports}; assert not {{'torch', 'ray'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
    with pytest.raises(SystemExit, match="is the service running"):
        main(["verify", "--task", "t", "in.csv", "--out", "out.csv", "--url", f"127.0.0.1:{find_free_port()}"])
    main(["init", str(tmp_path)])
    (tmp_path / "serve_config.yaml").write_text("mine")
    with pytest.raises(SystemExit, match="nothing was written"):
        main(["init", str(tmp_path)])


def test_check_rejects_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        content = {"http_options": {"port": other.getsockname()[1]}, "applications": [{"import_path": "graph:build"}]}
        (tmp_path / "serve_config.yaml").write_text(json.dumps(content))
        with pytest.raises(SystemExit, match=rf"is taken by \S+ \(pid {os.getpid()}\)"):
            main(["check", "--free-ports", str(tmp_path / "serve_config.yaml")])


def test_margin_ignores_the_number_format(tmp_path):
    book = openpyxl.Workbook()
    for row in [["decision", "margin", "reference_decision"], ["YES", 0.4375, "YES"]]:
        book.active.append(row)
    book.active["B2"].number_format = "0"
    book.save(tmp_path / "book.xlsx")
    assert read_records(tmp_path / "book.xlsx", None)[0][0].margin == 0.4375


def run_calibration(directory, capsys, rows):
    (directory / "in.csv").write_text(
        "decision,margin,reference_decision\n" + "".join(f"{a},{1 + n % 9},{b}\n" for n, (a, b) in enumerate(rows))
    )
    main(["calibrate", "--records", str(directory / "in.csv"), "--out", str(directory), "--alpha", "0.01"])
    return capsys.readouterr().out, (directory / "report.html").read_text()


def test_advice_is_per_label(tmp_path, capsys):
    for text in run_calibration(tmp_path, capsys, [("YES", "YES")] * 160 + [("YES", "NO")] * 46 + [("NO", "NO")] * 94):
        assert "would certify YES: 46 of its 206 disagree" in text and "NO would need about" in text
        assert "answered YES on 53.3% of the rows, and NO on 46.7%" in text


def test_constant_reference_is_reported(tmp_path, capsys):
    assert all("answered NO on every row" in text for text in run_calibration(tmp_path, capsys, [("NO", "NO")] * 400))


@pytest.mark.parametrize(
    ("model", "hf_config", "message"),
    [
        ({"kind": "reranker", "model": "./m"}, {"id2label": dict(enumerate("abc"))}, "3 labels"),
        (
            {"kind": "verifier", "stand_in": {"model": "./m"}, "reference": {"model": "./other"}},
            {"architectures": ["DistilBertForMaskedLM"]},
            "not a causal or encoder-decoder language model",
        ),
        ({"kind": "embedder", "model": "./m"}, {"auto_map": {"AutoModel": "own.Model"}}, "custom code"),
    ],
)
def test_check_reads_the_checkpoints_config(tmp_path, capsys, model, hf_config, message):
    write_json(tmp_path / "m" / "config.json", {"model_type": "distilbert", **hf_config})
    write_json(tmp_path / "models.yaml", {"models": {"a": model}})
    write_json(
        tmp_path / "serve.yaml", {"applications": [{"import_path": "graph:build", "args": {"config": "models.yaml"}}]}
    )
    with pytest.raises(SystemExit, match="a cannot be served"):
        main(["check", str(tmp_path / "serve.yaml")])
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(("options", "bounds"), [([], ["*"]), (["--per-label"], ["A", "b", "c, d"])])
def test_records_with_any_labels(tmp_path, capsys, options, bounds):
    rows = [[label, 1 + n % 9, label.upper() if n % 2 else label] for n in range(300) for label in ("A", "b", "c, d")]
    rows[300][2] = "b"
    with (tmp_path / "in.csv").open("w") as file:
        csv.writer(file).writerows([["decision", "margin", "reference_decision"], *rows])
    main(["calibrate", "--records", str(tmp_path / "in.csv"), "--out", str(tmp_path), *options])
    certificate = read_certificate(tmp_path / "certa_thresholds.json")
    assert certificate.labels == ["A", "b", "c, d"] and list(certificate.policies[0.05].coverage) == bounds
    printed = capsys.readouterr().out
    assert printed.startswith("100% served, at most 5% differ") and "line 302" in printed
    main(["calibrate", "--records", str(tmp_path / "in.csv"), "--out", str(tmp_path), "--labels", 'A,b,"c, d",e'])
    assert "never answered these labels, so they always escalate: e." in capsys.readouterr().out
