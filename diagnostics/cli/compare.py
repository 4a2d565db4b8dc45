"""`diagnostics compare`: compare two ONNX models' outputs, and find the nodes that differ most."""

import argparse
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from diagnostics.checking import (
    Aspect,
    CheckResult,
    CheckSkippedError,
    Inconclusive,
    InputFiles,
    InputOrigin,
    Match,
    Mismatch,
    Sample,
    get_tolerance,
    report_result,
    report_unchecked,
    run_check,
)
from diagnostics.checking.comparison.formatting import format_criterion
from diagnostics.cli.errors import CHECK_FAILED, SUCCESS, CommandError, sanitize_line
from diagnostics.cli.outputs import require_replaceable
from diagnostics.cli.run import parse_cosine, parse_tolerance
from diagnostics.context import DiagnosticContext
from diagnostics.core.locations import Location
from diagnostics.core.options import DiagnosticOptions
from diagnostics.core.recorder import get_recorder
from diagnostics.instrumentation import Pass

if TYPE_CHECKING:
    from diagnostics.integrations.onnx.model_pairs import OutputError
    from diagnostics.integrations.onnx.samples import OnnxSample
    from diagnostics.integrations.onnx.snapshots import Snapshot


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 the outputs match, 1 they differ or only B fails to run, 2 the comparison "
        "is inconclusive or could not run."
    )
    parser.add_argument("first", metavar="A.onnx", help="the reference ONNX model")
    parser.add_argument("second", metavar="B.onnx", help="the ONNX model to compare with A")
    parser.add_argument(
        "--inputs",
        metavar="PATH",
        action="append",
        default=[],
        help="one set of inputs: an .npz file or an ONNX test_data_set_N directory; can be "
        "repeated (default: generated inputs)",
    )
    parser.add_argument(
        "--rtol", metavar="R", type=parse_tolerance, help="relative tolerance for the outputs"
    )
    parser.add_argument(
        "--atol", metavar="A", type=parse_tolerance, help="absolute tolerance for the outputs"
    )
    parser.add_argument(
        "--min-cosine",
        metavar="C",
        type=parse_cosine,
        help="accept a lossy B, such as a quantized model, if every output row has a cosine "
        "similarity of at least C",
    )
    parser.add_argument(
        "-o", "--output", metavar="LOG", help="also write the result as a SARIF log"
    )
    parser.add_argument(
        "--reproducers",
        action="store_true",
        help="write a reproducer for a mismatch, including weights, to a directory next to the "
        "log; requires -o",
    )


def run(args: argparse.Namespace) -> int:
    if args.reproducers and args.output is None:
        raise CommandError("--reproducers requires -o")
    if args.output is not None:
        require_replaceable(args.output, input_paths=[args.first, args.second, *args.inputs])
    from diagnostics.integrations.onnx.versions import require_packages

    try:
        require_packages()
    except CheckSkippedError as error:
        raise CommandError(f"diagnostics compare: {error}") from None
    options = DiagnosticOptions(rtol=args.rtol, atol=args.atol, reproducers=args.reproducers)
    # The context is not entered, because it would then save a log in `DIAGNOSTICS_DIR`.
    context: DiagnosticContext[Any] = DiagnosticContext(
        "diagnostics compare", _get_version(), options
    )
    pass_ = Pass.from_location(
        get_recorder(context), "compare", Location(os.path.abspath(args.second))
    )
    skip_reason, status = None, SUCCESS
    with pass_:
        try:
            status = _compare_models(args, pass_)
        except CheckSkippedError as error:
            report_unchecked(pass_, skip_reason := str(error))
    if args.output is not None:
        context.dump(args.output)
    if skip_reason is not None:
        raise CommandError(skip_reason)
    return status


def _get_version() -> str:
    from importlib import metadata

    try:
        return metadata.version("sarif-diagnostics")
    except metadata.PackageNotFoundError:
        return "unknown"


def _compare_models(args: argparse.Namespace, pass_: Pass) -> int:
    """Compare the two models, report the result to `pass_`, print it and return the exit status.

    Raise `CheckSkippedError` if the comparison is inconclusive.
    """
    from diagnostics.integrations.onnx.execution import WORKER

    WORKER.start()
    from diagnostics.integrations.onnx import model_pairs

    first, second = _read_model(args.first), _read_model(args.second)
    if conflict := model_pairs.find_input_conflict(first, second, (args.first, args.second)):
        raise CheckSkippedError(f"the models' inputs differ: {conflict}")
    samples = _create_samples(args, pass_, first, second)
    stage = model_pairs.ComparisonStage(first, second, args.min_cosine)
    result = run_check(pass_, stage, samples)
    if isinstance(verdict := result.verdict, Inconclusive):
        raise CheckSkippedError(f"{args.second}: cannot be compared: {verdict.reason}")
    report_result(pass_, result)
    origin = "supplied" if args.inputs else "generated"
    sample_count_text = f"{len(samples)} {'set' if len(samples) == 1 else 'sets'}"
    lines = [
        f"A is {args.first} and B is {args.second}, on {sample_count_text} of {origin} inputs."
    ]
    if retyped_names := model_pairs.find_retyped_values(first, second):
        lines.append(f"Cast to B's floating-point type: {', '.join(retyped_names)}")
    is_mismatch = isinstance(verdict, Mismatch)
    if isinstance(verdict, Match) or verdict.aspect is not Aspect.FAILURE:
        outputs = stage.measure_outputs(samples, get_tolerance(pass_), is_mismatch)
        lines += ["", *_format_output_errors(outputs), ""]
    if (similarity := verdict.similarity) is not None:
        lines.append(f"The lowest cosine similarity of an output row is {similarity.cosine:.4g}.")
    lines += _format_mismatch(args, result) if is_mismatch else ["The models agree."]
    print("\n".join(map(sanitize_line, lines)))
    return CHECK_FAILED if is_mismatch else SUCCESS


def _read_model(path: str) -> Snapshot:
    """Load the model at `path`. Raise `CheckSkippedError` if it is invalid or incomplete."""
    import onnx

    from diagnostics.integrations.onnx.snapshots import load_snapshot

    with open(path, "rb") as file:
        content = file.read()
    try:
        graph = onnx.ModelProto.FromString(content).graph
    except Exception:  # Each version of protobuf raises another class.
        graph = onnx.GraphProto()
    if not graph.output:
        raise CheckSkippedError(f"{path}: not an ONNX model ({_describe_content(content)})")
    entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
    for name in {entry.value for entry in entries if entry.key == "location"}:
        if not os.path.exists(os.path.join(os.path.dirname(path), name)):
            raise CheckSkippedError(f"{path}: its external data file {name} does not exist")
    del content, graph
    try:
        return load_snapshot(path)
    except CheckSkippedError as error:
        raise CheckSkippedError(f"{path}: {error}") from None


def _describe_content(content: bytes) -> str:
    """Return the probable reason why `content` is not an ONNX model."""
    if not content:
        return "it is empty"
    if content.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    if content.startswith(b"PK"):
        return "it is a zip archive, such as torch.save writes"
    if content[4:8] == b"ORTM":
        return "it is in onnxruntime's ORT format; pass the original .onnx file"
    if content.lstrip().startswith(b"{"):
        return "it is JSON; `diagnostics diff` compares logs"
    return "it is truncated, or has no graph with outputs"


def _create_samples(
    args: argparse.Namespace, pass_: Pass, first: Snapshot, second: Snapshot
) -> list[OnnxSample]:
    """Return the samples from `--inputs`, or generated ones, with the outputs of `first`."""
    from diagnostics.integrations.onnx.feeds import create_feed
    from diagnostics.integrations.onnx.programs import OnnxProgram
    from diagnostics.integrations.onnx.samples import generate_samples, restrict_inputs

    graph = restrict_inputs(first, second)
    program = OnnxProgram(first)
    files = InputFiles(args.inputs)
    feeds = []
    for index, path in enumerate(args.inputs):
        try:
            feeds.append(create_feed(graph, files[index]))
        except ValueError as error:
            raise CommandError(str(error)) from None
        except CheckSkippedError as error:
            raise CheckSkippedError(f"{path}: {error}") from None
    try:
        if feeds:
            return [
                Sample(feed, InputOrigin.SUPPLIED, expected=program.run(feed)) for feed in feeds
            ]
        return generate_samples(pass_, program, graph, is_typical=args.min_cosine is not None)
    except CheckSkippedError as error:
        hint = "" if feeds or not getattr(error, "has_loaded", True) else " (try --inputs)"
        raise CheckSkippedError(f"{args.first}: {error}{hint}") from None


def _format_mismatch(args: argparse.Namespace, result: CheckResult) -> list[str]:
    [root_cause] = result.root_causes
    lines = [
        line for detail in root_cause.explanation.details for line in (*detail.splitlines(), "")
    ]
    lines += filter(None, [root_cause.message, format_criterion(root_cause.mismatch)])
    has_tolerance = any(value is not None for value in (args.rtol, args.atol, args.min_cosine))
    if not has_tolerance and root_cause.mismatch.absolute_error is not None:
        lines.append("To accept some error, pass --min-cosine, --rtol or --atol.")
    return lines


def _format_output_errors(outputs: Sequence[OutputError]) -> list[str]:
    from diagnostics.integrations.onnx.locations import format_table

    rows = [["Output", "Largest error", "Mean error", "Relative error", ""]]
    for name, norms, is_mismatch in outputs:
        cells = ["-"] * 3 if norms is None else [f"{norm:.3g}" for norm in norms]
        rows.append([name, *cells, "differs" if is_mismatch else "agrees"])
    return format_table(rows)
