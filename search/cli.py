"""The command line. Commands import their dependencies lazily, so that `--help` and `status` start quickly."""

import inspect
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from msa_search.data.errors import InputError
from msa_search.search.config.options import SEARCH_COMMAND, SearchOptions, get_flag, get_option_specs, parse_options
from msa_search.search.exceptions import SearchFailed
from msa_search.search.executor.signals import TIME_LIMIT, Stopped

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

RunArgument = Annotated[Path, Argument(metavar="DIR", help="A run directory.")]


def _add_options[F: Callable[..., None]](command: str, *names: str) -> Callable[[F], F]:
    """Replace `**values` in the signature that typer reads with the options of `command`, or only with `names`."""

    def set_signature(function: F) -> F:
        parameters = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=False if spec.cli_type is bool else None,
                annotation=Annotated[
                    spec.cli_type | None, Option(get_flag(name), metavar=spec.metavar, help=spec.help)
                ],
            )
            for name, spec in get_option_specs(command).items()
            if name in names or not names
        ]
        *declared_parameters, _ = inspect.signature(function).parameters.values()
        signature = inspect.Signature(sorted([*parameters, *declared_parameters], key=lambda parameter: parameter.kind))
        function.__signature__ = signature  # type: ignore[attr-defined]
        function.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        return function

    return set_signature


def _run_and_exit(options: SearchOptions) -> None:
    from msa_search.search.runner import run_session

    raise typer.Exit(TIME_LIMIT.exit_code if run_session(options).timed_out else 0)


@app.callback(invoke_without_command=True, no_args_is_help=True, subcommand_metavar="| COMMAND ...")
@_add_options(SEARCH_COMMAND)
def run_search(
    context: typer.Context,
    *,
    version: Annotated[bool, Option("--version", help="Show the version and a digest of the source code.")] = False,
    **values: Any,
) -> None:
    """Search the hyperparameters of a multimodal sentiment model. Repeat the command to resume the search.

    Without --data, it runs on a generated demo dataset: msa-search --space spaces/misa_gmc.yaml
    """
    if context.invoked_subcommand is not None:
        if any(value is not False and value not in (None, (), []) for value in context.params.values()):  # 0 == False
            raise InputError(f"options precede the command; write msa-search {context.invoked_subcommand} --...")
    elif version:
        from msa_search.search.executor.protocol import get_build_id

        print(f"msa-search {get_build_id()}")
    else:
        _run_and_exit(parse_options(SEARCH_COMMAND, values))


@app.command("check")
@_add_options("check")
def check_search(**values: Any) -> None:
    """Validate a space and its data, without training."""
    from msa_search.search.executor.driver.resources import create_local_placement
    from msa_search.search.output.preflight import print_check_summary
    from msa_search.search.prepare import check_custom_model, check_frame_encoders, prepare_inputs
    from msa_search.search.resolver import resolve_budget, resolve_config

    options = parse_options("check", values)
    resolved = resolve_config(options)
    budget, placement = resolve_budget(options, resolved, None), create_local_placement(options, resolved)
    check_frame_encoders(resolved)
    if resolved.model.source:
        check_custom_model(resolved, prepare_inputs(resolved, options.allows_gpus).cache_paths, options.allows_gpus)
    print_check_summary(resolved, budget, placement)


@app.command("prepare")
@_add_options("prepare")
def prepare_search(**values: Any) -> None:
    """Download and convert the inputs for an offline search."""
    from msa_search.search.output.console import print_line
    from msa_search.search.output.preflight import print_data_summary
    from msa_search.search.prepare import prepare_inputs
    from msa_search.search.resolver import resolve_config

    resolved = resolve_config(parse_options("prepare", values))
    print_data_summary(resolved)
    prepare_inputs(resolved)
    print_line(f"All inputs of this search are cached in {resolved.cache_root}.")


@app.command("status")
def show_status(directory: RunArgument) -> None:
    """Show a run's progress and best trials, also while it runs."""
    from msa_search.search.output.status import print_status
    from msa_search.search.storage.ledger import is_running, read_run

    print_status(read_run(directory), is_running(directory))


@app.command("report")
def write_report(
    directories: Annotated[list[Path], Argument(metavar="DIR...", help="Run directories.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Output directory for several runs (comparison).")] = None,
    optuna: Annotated[bool, Option("--optuna", help="Also write optuna.log, for optuna-dashboard.")] = False,
) -> None:
    """Rebuild tables and report; several runs give a comparison."""
    from msa_search.search.output.export import rebuild_reports

    rebuild_reports(directories, out, optuna)


@app.command("ablate")
@_add_options("ablate")
def run_ablations(directory: RunArgument, **values: Any) -> None:
    """Train the papers' ablations of the winner. Resumable."""
    _run_and_exit(parse_options("ablate", values, directory.expanduser()))


@app.command("predict")
@_add_options(SEARCH_COMMAND, "column_map", "cache_dir")
def write_predictions(
    directory: RunArgument,
    data: Annotated[Path, Option(help="The clips to score. They need no label or split.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .parquet or .csv file.")] = Path("predictions.parquet"),
    no_ensemble: Annotated[bool, Option("--no-ensemble", help="Use the best seed, not the mean of all.")] = False,
    **values: Any,
) -> None:
    """Score new clips with the winner's weights."""
    from msa_search.search.predict import predict_to_file

    predict_to_file(directory, data, out, not no_ensemble, **values)


@app.command("spaces")
def show_spaces(name: Annotated[str | None, Argument(metavar="[NAME]")] = None) -> None:
    """List the bundled spaces, or print one to copy."""
    from msa_search.search.config.bundled_spaces import find_space, list_bundled_spaces

    if name is not None:
        print(find_space(name).read_text(encoding="utf-8"), end="")
        return
    for space, path in list_bundled_spaces().items():
        print(f"{space:<22}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a batch job's locale can be ASCII
    try:
        app(prog_name="msa-search")
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except SearchFailed as error:
        print(f"The search failed: {error}.", file=sys.stderr)
        sys.exit(1)
    except Stopped as stopped:
        if stopped.is_before_training:
            print(stopped, file=sys.stderr)
        sys.exit(stopped.stop.exit_code)
