"""Parses the command line. Each command's module is imported only when it runs, so that all start quickly."""

import argparse
import csv
import os
import pkgutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from deployments.common.errors import ServiceError, SetupError

_Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def main(arguments: list[str] | None = None) -> None:
    options = _build_parser().parse_args(arguments)
    try:
        pkgutil.resolve_name(f"deployments.cli.{options.handler}")(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (SetupError, ServiceError, OSError) as error:
        sys.exit(f"appellate: {error}")
    except KeyboardInterrupt:
        print("appellate: interrupted", file=sys.stderr)
        sys.exit(130)


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a positive integer")
    return int(text)


def _parse_alpha(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError("must be between 0 and 1, such as 0.05")
    return float(text)


def _parse_miss_rate(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError("must be above 0 and at most 1, such as 0.1")


def _parse_names(text: str) -> list[str]:
    """Split a comma-separated list. A name that contains a comma must be in double quotes."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="appellate")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_project_commands(commands)
    _add_calibrate_command(commands)
    _add_load_command(commands)
    _add_verify_command(commands)
    _add_belief_commands(commands)
    return parser


def _add_command(commands: _Subparsers, name: str, handler: str, summary: str) -> argparse.ArgumentParser:
    """Add a subcommand. `handler` is `module:function`, relative to this package."""
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(handler=handler)
    return parser


def _add_service_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the service (default: %(default)s)")
    parser.add_argument("--model", help="the model's name, if the service has several of that kind")


def _add_history_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repo", type=Path, metavar="REPO")
    parser.add_argument("--range", default="HEAD", help="a git revision or range, such as v1..v2")
    parser.add_argument("-n", "--count", type=_parse_positive_int, help="only the newest COUNT commits")


def _add_project_commands(commands: _Subparsers) -> None:
    init = _add_command(
        commands, "init", "project:run_init", "Write serve_config.yaml and configs/, ready for `serve run`"
    )
    init.add_argument("project_directory", type=Path, metavar="DIR")
    init.add_argument("--only", default="", metavar="NAME,...", help="keep these models and what they need")

    check = _add_command(
        commands, "check", "project:run_check", "Check a serve_config.yaml and the config that it names"
    )
    check.add_argument("file", type=Path, nargs="?", default=Path("serve_config.yaml"))
    check.add_argument("--free-ports", action="store_true", help="also fail if another process listens on its ports")


def _add_calibrate_command(commands: _Subparsers) -> None:
    calibrate = _add_command(
        commands, "calibrate", "calibrate.command:run_calibrate", "Make a certificate and a report for a task"
    )
    _add_service_arguments(calibrate)
    calibrate.add_argument("prompts", type=Path, nargs="?", metavar="PROMPTS", help="JSONL, CSV or xlsx")
    calibrate.add_argument("--task")
    calibrate.add_argument("--template", help="defines the task here; a {field} is a column's heading")
    calibrate.add_argument("--labels", type=_parse_names, metavar="A,B,...", help="its answers (default: YES and NO)")
    calibrate.add_argument("--learn", action="store_true", help="train stand-ins, and certify their cheapest chain")
    calibrate.add_argument(
        "--features", type=_parse_names, metavar="MODEL,...", help="embedders or classifiers to learn on"
    )
    calibrate.add_argument("--answers", metavar="COLUMN", help="the reference's answers, already paid for")
    calibrate.add_argument("--gold", metavar="COLUMN", help="true labels, only for reporting accuracy")
    calibrate.add_argument("--per-label", action="store_true", help="a bound for each label, not one over all")
    calibrate.add_argument(
        "--max-miss-rate",
        type=_parse_miss_rate,
        metavar="RATE",
        help="the share of a label's rows that may be served as another label; 1 disables the bound",
    )
    calibrate.add_argument(
        "--critical", action="append", metavar="LABEL", help="a label whose miss rate must be bounded; repeatable"
    )
    calibrate.add_argument("--dry-run", action="store_true", help="estimate cost and saving from a sample")
    calibrate.add_argument("--records", type=Path, metavar="FILE", help="recorded outputs, in place of PROMPTS")
    calibrate.add_argument("--out", type=Path, required=True, metavar="DIR")
    calibrate.add_argument("--group", metavar="COLUMN", help="rows with the same value here are dependent")
    calibrate.add_argument(
        "--alpha", type=_parse_alpha, action="append", help="repeatable (default: 0.01, 0.05 and 0.10)"
    )


def _add_load_command(commands: _Subparsers) -> None:
    load = _add_command(
        commands,
        "load",
        "load:run_load",
        "Put a certificate, with its task and stand-ins, in force in the running service",
    )
    _add_service_arguments(load)
    load.add_argument("certificate", type=Path, metavar="CERTIFICATE", help="its file or its directory")
    load.add_argument("--task", help="default: the task that the certificate names")


def _add_verify_command(commands: _Subparsers) -> None:
    verify = _add_command(commands, "verify", "verify.command:run_verify", "Decide every row of a file")
    _add_service_arguments(verify)
    verify.add_argument("prompts", type=Path, metavar="PROMPTS", help="JSONL, CSV or xlsx")
    verify.add_argument("--task", required=True)
    verify.add_argument("--out", type=Path, required=True, metavar="FILE", help=".jsonl, .csv, .tsv or .xlsx")
    verify.add_argument("--alpha", type=_parse_alpha)


def _add_belief_commands(commands: _Subparsers) -> None:
    """Add `narrative`, which prints a git history as text, and `beliefs`, which infers a team's habits from it."""
    narrative = _add_command(commands, "narrative", "beliefs:print_narrative", "Print a git repository's narrative")
    _add_history_arguments(narrative)

    beliefs = _add_command(commands, "beliefs", "beliefs:run", "Print ranked beliefs about a git repository")
    _add_history_arguments(beliefs)
    _add_service_arguments(beliefs)
    beliefs.add_argument(
        "--passes", type=_parse_positive_int, default=5, help="MC Dropout passes per chunk (default: %(default)s)"
    )
    beliefs.add_argument("--format", choices=["table", "markdown", "json"], default="table")
    beliefs.add_argument("--top", type=_parse_positive_int, help="print only the first TOP beliefs")
    beliefs.add_argument("--seed", type=int)
    beliefs.add_argument("--max-new-tokens", type=_parse_positive_int)
    beliefs.add_argument(
        "--parallel", type=_parse_positive_int, default=3, help="chunks at a time (default: %(default)s)"
    )
