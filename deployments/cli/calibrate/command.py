"""`appellate calibrate`: turns the command line into the pipeline's inputs, and prints its results."""

from argparse import Namespace
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from deployments.cascade.calibration.pipeline.collector import CollectionInterruptedError
from deployments.cascade.calibration.pipeline.inputs import CalibrationOptions, InputRow, TaskContext
from deployments.cascade.calibration.pipeline.recording import certify_records, record_outputs
from deployments.cascade.calibration.pipeline.reference import PrecomputedAnswersError
from deployments.cascade.calibration.pipeline.remarks import format_names
from deployments.cascade.calibration.run import ALPHAS
from deployments.cascade.stats.miss_rate import MissRateOptions
from deployments.cli.calibrate import records, summary
from deployments.cli.calibrate.input_rows import Columns, read_input_rows
from deployments.cli.calibrate.measurer import HttpMeasurer
from deployments.cli.client import Client
from deployments.common.errors import SetupError, format_validation_errors
from deployments.schemas.verification.task import YES_NO, TaskDefinition

CACHE_FILE = "answers.jsonl"


class _Job(NamedTuple):
    context: TaskContext
    rows: list[InputRow]
    measurer: HttpMeasurer
    options: CalibrationOptions
    remarks: list[str]  # on the rows that could not be read


def run_calibrate(arguments: Namespace) -> None:
    _validate_arguments(arguments)
    arguments.labels = _parse_definition(labels=arguments.labels).labels
    if arguments.records:
        _calibrate_from_records(arguments)
        return
    job = _prepare_job(arguments)
    try:
        if arguments.learn or arguments.dry_run:
            _learn_stand_ins(arguments, job)
        else:
            _calibrate_quantized_model(arguments, job)
    except CollectionInterruptedError as error:
        cache_path = arguments.out / CACHE_FILE
        raise SetupError(f"{error}. The answers so far are in {cache_path}; run the command again to resume") from None
    except PrecomputedAnswersError as error:
        raise SetupError(f"--answers: these are not this reference's: {error}. For true labels, use --gold") from None


def _validate_arguments(arguments: Namespace) -> None:
    if (arguments.prompts is None) == (arguments.records is None) or (arguments.prompts and not arguments.task):
        raise SetupError("give either --task NAME with a file of prompts, or --records FILE")
    if arguments.records and (arguments.learn or arguments.dry_run or arguments.template):
        raise SetupError("--learn, --dry-run and --template need a file of prompts, not --records")
    if (arguments.answers or arguments.features) and not arguments.learn:
        raise SetupError("--answers and --features go with --learn")
    if arguments.critical and arguments.max_miss_rate == 1:
        raise SetupError("--critical asks for a bound on a miss rate, which --max-miss-rate 1 disables")
    writes_records = arguments.prompts and not (arguments.learn or arguments.dry_run)
    if writes_records and arguments.group in records.RESERVED_COLUMNS:
        raise SetupError(f"--group: the records have their own column {arguments.group}; rename yours")


def _parse_definition(**definition: Any) -> TaskDefinition:
    try:
        return TaskDefinition(**definition)
    except ValidationError as error:
        raise SetupError(format_validation_errors(error.errors())) from None


def _parse_options(arguments: Namespace, labels: list[str] | None) -> CalibrationOptions:
    labels_by_folded_name = {label.casefold(): label for label in labels or YES_NO}
    critical_labels = []
    for name in arguments.critical or []:
        label = labels_by_folded_name.get(name.strip().casefold())
        if label is None:
            label_names = format_names(list(labels_by_folded_name.values()))
            raise SetupError(f"--critical: {name!r} is not a label; the labels are {label_names}")
        critical_labels.append(label)
    return CalibrationOptions(
        alphas=tuple(sorted(set(arguments.alpha or ALPHAS))),
        per_label=arguments.per_label,
        group_column=arguments.group,
        miss_rate_options=MissRateOptions(arguments.max_miss_rate, tuple(dict.fromkeys(critical_labels))),
    )


def _prepare_job(arguments: Namespace) -> _Job:
    """Resolve the task and read the rows. No model is called yet."""
    client = Client(arguments.url, admin=True)
    definition: TaskDefinition | None
    if arguments.template:
        definition = _parse_definition(template=arguments.template, labels=arguments.labels, chat=True)
        model = arguments.model
        fields = definition.fields
        labels = definition.labels
    else:
        task = client.fetch_task_status(arguments.task, arguments.model, "; to define it, give --template")
        definition = task["definition"] and TaskDefinition.model_validate(task["definition"])
        model = task["model"]
        fields = task["fields"]
        labels = task["labels"]
        if arguments.labels and arguments.labels != labels:
            raise SetupError(f"--labels: the task {arguments.task} has its own; to define another, give --template")
    options = _parse_options(arguments, labels)
    columns = Columns(arguments.group, arguments.gold, arguments.answers)
    rows, remarks = read_input_rows(arguments.prompts, fields, labels, columns)
    measurer = HttpMeasurer(client, model, arguments.task, definition)
    context, suggested_models = measurer.fetch_context(labels)
    feature_models = tuple(dict.fromkeys(arguments.features or suggested_models))
    return _Job(context, rows, measurer, replace(options, feature_models=feature_models), remarks)


def _learn_stand_ins(arguments: Namespace, job: _Job) -> None:
    """Train and certify stand-in models and write the results or, with --dry-run, only print an estimate."""
    from deployments.cascade.calibration.pipeline.learning import LearningPipeline  # scikit-learn is slow to import

    cache_path = arguments.out / CACHE_FILE
    pipeline = LearningPipeline(job.context, job.rows, job.measurer, job.options, cache_path, arguments.learn)
    if arguments.dry_run:
        estimate = pipeline.estimate_savings()
        counts = (estimate.sample_size, estimate.row_count, estimate.unanswered_count)
        summary.print_estimate(estimate.candidate, estimate.run, estimate.alpha, *counts)
        print(*estimate.remarks, *job.remarks, sep="\n")
        return
    result, run_info = pipeline.certify_chain()
    result.remarks += job.remarks
    serves_rows = any(outcome.served for outcomes in result.outcomes.values() for outcome in outcomes.values())
    summary.write_results(result, run_info, arguments.out, keep_certificate=serves_rows)


def _calibrate_quantized_model(arguments: Namespace, job: _Job) -> None:
    """Record both models' outputs, certify the quantized model, and write the results.

    The certificate is made from the written records, so that --records on them gives the same one.
    """
    if not job.context.fingerprint.stand_in:
        raise SetupError("this verifier has no stand_in to certify; give --learn")
    recording = record_outputs(job.context, job.rows, job.measurer, job.options, arguments.out / CACHE_FILE)
    records_path = records.write_records(arguments.out, recording, has_gold=bool(arguments.gold))
    record_set = records.read_records(records_path, arguments.group, gold=arguments.gold and records.GOLD_COLUMN)
    result = certify_records(record_set, replace(job.options, alphas=recording.alphas), arguments.task)
    result.remarks += job.remarks + recording.remarks
    summary.write_results(result, record_set.run, arguments.out)


def _calibrate_from_records(arguments: Namespace) -> None:
    record_set = records.read_records(arguments.records, arguments.group, arguments.labels, arguments.gold)
    result = certify_records(record_set, _parse_options(arguments, record_set.labels), arguments.task)
    summary.write_results(result, record_set.run, arguments.out)
