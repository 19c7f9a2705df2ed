"""Command handlers. Each ``run_<command>`` returns the exit status."""

import ast
import os
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mmlppl as mp
from mmlppl import priors
from mmlppl.core.base import Model
from mmlppl.display import Displayable, make_printable
from mmlppl.errors import DataError, ModelError
from mmlppl.evaluation.candidates import assign_model_names
from mmlppl.files import REPORT, SAVED_FIT, require_writable_path
from mmlppl.inference.fit_summary import FitSummary
from mmlppl.inference.hypotheses.parameters import list_labels
from mmlppl.inference.hypotheses.result import parse_hypotheses
from mmlppl.presentation.export import EXPORT, format_csv, require_export_suffix, write_table
from mmlppl.tables.folders import list_table_files
from mmlppl.tables.options import ReadOptions
from mmlppl.tables.reading import coerce_table, read_table
from mmlppl.tables.stream import Stream, coerce_stream
from mmlppl.tables.table import Table

_OUTPUTS = {"save": SAVED_FIT, "export": EXPORT, "report": REPORT}
"""In write order: the output that is most expensive to recompute comes first."""
_OUTPUT_OPTIONS = {"save": ["include_data"], "export": ["overwrite"], "report": ["prob"]}


def require_safe_outputs(arguments: Namespace) -> None:
    """Raise unless every output path is writable and differs from the inputs and other outputs. Runs before fitting."""
    paths = [getattr(arguments, name, None) for name in ("data", "fit", "over")]
    paths += [_split_named_path(entry)[1] for entry in getattr(arguments, "fits", [])]
    inputs = [Path(os.path.expanduser(path)) for path in paths if path]
    input_directories = [path.resolve() for path in inputs if path.is_dir()]
    if getattr(arguments, "include_data", False) and arguments.save is None:
        raise ModelError("--include-data goes with --save.")
    reserved_paths = inputs + [file for directory in input_directories for file in list_table_files(directory)]
    for name, path in _get_output_paths(arguments).items():
        target = require_writable_path(path)
        if any(_is_same_file(target, other) for other in reserved_paths):
            raise DataError(f"--{name} {path} would overwrite an input or another output. Choose another name.")
        if name == "export":
            require_export_suffix(path)
            if any(directory in target.parents for directory in input_directories):
                raise DataError(f"--export {path} is inside the input folder, where it would be read as data.")
        reserved_paths.append(
            require_writable_path(path, None if name == "export" and arguments.overwrite else _OUTPUTS[name])
        )


def _get_output_paths(arguments: Namespace) -> dict[str, str]:
    return {name: path for name in _OUTPUTS if (path := getattr(arguments, name, None)) is not None}


def _is_same_file(first: Path, second: Path) -> bool:
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


def _emit_result(
    result: Displayable, arguments: Namespace, heading: str = "", extras: Sequence[Displayable] = ()
) -> None:
    """Write the output files, then print ``result``. A failed write does not prevent the others.

    ``extras`` are printed too, and the last is exported instead of ``result``.
    """
    printed = [FitSummary(result, arguments.prob) if isinstance(result, mp.Fit) else result, *extras]
    failures = []
    for name, path in _get_output_paths(arguments).items():
        options = {option: value for option, value in vars(arguments).items() if option in _OUTPUT_OPTIONS[name]}
        try:
            getattr(printed[-1] if name == "export" else result, name)(path, **options)
        except DataError as error:
            failures.append(str(error))
    _write_stdout(heading + "".join(f"{part}\n\n" for part in printed))
    if failures:
        raise DataError(" ".join(failures))


def _write_stdout(text: str) -> None:
    """Print ``text``. A broken pipe is ignored, so that the output files and the exit status are unaffected."""
    try:
        print(make_printable(text), end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # prevents a second flush at exit
        if not isinstance(error, BrokenPipeError):
            raise DataError(f"Cannot write to the standard output: {error.strerror or error}.") from None


def _load_models_and_table(arguments: Namespace) -> tuple[list[Model], Table | Stream]:
    models, table = list(_build_models(arguments).values()), _open_table(arguments)
    if len(models) > 1 and _get_output_paths(arguments):
        raise ModelError(f"{arguments.command} writes the files of one model. Pass one model, or use compare.")
    for model in models:
        model.list_required_columns(table.head if isinstance(table, Stream) else table)
    return models, table


_REGRESSION_OPTIONS = (
    "family",
    "link",
    "trials",
    "weights",
    "se",
    "correlation",
    "dispersion",
    "zero_inflation",
    "hurdle",
    "event",
    "entry",
)


def run_fit(arguments: Namespace) -> int:
    models, source = _load_models_and_table(arguments)
    table = (
        coerce_table(source) if arguments.include_data or arguments.icc else source
    )  # a streamed fit does not retain its rows
    for model in models if arguments.hypothesis else ():  # a misspelt label must not cost a fit
        parse_hypotheses(arguments.hypothesis, list_labels(model.create_problem(table, arguments.missing)))
    for model in models:
        result = mp.fit(model, table, **_get_sampling_options(arguments))
        extras: list[Displayable] = [result.compute_icc(arguments.prob)] if arguments.icc else []
        extras += [result.test_hypothesis(arguments.hypothesis)] if arguments.hypothesis else []
        _emit_result(result, arguments, extras=extras)
    return 0


def _split_named_path(entry: str) -> tuple[str, str]:
    """Split ``NAME=FILE``. A bare file is named by its stem."""
    name, separator, path = entry.partition("=")
    return (name, path) if separator and not os.path.exists(entry) else (Path(entry).stem, entry)


def run_table(arguments: Namespace) -> int:
    paths = dict(map(_split_named_path, arguments.fits))
    if len(paths) < len(arguments.fits):
        raise ModelError("Two fits have the same name. Name each one, as in first=a/fit.nc second=b/fit.nc.")
    fits = {name: mp.load(path) for name, path in paths.items()}
    _emit_result(mp.tabulate_fits(fits, arguments.prob, arguments.exponentiate, omit=arguments.omit), arguments)
    return 0


def run_check(arguments: Namespace) -> int:
    (models, table), passed = _load_models_and_table(arguments), True
    for model in models:
        _emit_result(result := mp.check(model, table, seed=arguments.seed, missing=arguments.missing), arguments)
        passed &= result.verdict == "pass"
    return int(not passed)


def run_compare(arguments: Namespace) -> int:
    _emit_result(
        mp.compare(
            _build_models(arguments),
            _open_table(arguments),
            groups=arguments.groups,
            n_jobs=arguments.jobs,
            **_get_sampling_options(arguments),
        ),
        arguments,
    )
    return 0


def run_terms(arguments: Namespace) -> int:
    models, table = _load_models_and_table(arguments)
    for model in models:
        _emit_result(mp.drop_terms(model, table, n_jobs=arguments.jobs, **_get_sampling_options(arguments)), arguments)
    return 0


def run_critique(arguments: Namespace) -> int:
    (models, source), passed = _load_models_and_table(arguments), True
    table = coerce_table(source)  # a streamed fit does not retain its rows
    for model in models:
        result = mp.fit(model, table, **_get_sampling_options(arguments)).critique()
        _emit_result(result, arguments, heading=f"{model.title}\n" * (len(models) > 1))
        passed &= result.verdict == "pass"
    return int(not passed)


def run_effects(arguments: Namespace) -> int:
    query = next(name for name in ("effect", "contrast", "slope") if getattr(arguments, name) is not None)
    for option, queries in (("kind", ["contrast"]), ("scale", ["effect", "contrast"]), ("best", ["effect"])):
        if getattr(arguments, option) is not None and query not in queries:
            raise ModelError(f"--{option} goes with --{' or --'.join(queries)}.")
    names = ("by", "over", "part", "prob", "kind", "scale")
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if arguments.over not in (None, "observed", "balanced"):
        options["over"] = coerce_table(_open_table(arguments, arguments.over))
    models = _build_models(arguments)
    table = coerce_table(_open_table(arguments))
    options["at"] = _parse_at_values(arguments.at or [], table)
    estimator: mp.Fit | mp.Comparison
    if len(models) > 1:
        estimator, options["weights"] = mp.compare(models, table, **_get_sampling_options(arguments)), arguments.average
    else:
        estimator = mp.fit(next(iter(models.values())), table, **_get_sampling_options(arguments))
    result = getattr(estimator, query)(getattr(arguments, query), **options)
    extras = [result.rank_levels(arguments.best)] if arguments.best else []
    extras += [result.test_hypothesis(arguments.hypothesis)] if arguments.hypothesis else []
    _emit_result(result, arguments, extras=extras)
    return 0


def _parse_at_values(settings: list[str], table: Table) -> dict[str, list[float | str]]:
    """Parse ``name=1,2`` settings. Values are floats if the column holds numbers."""
    values_by_column: dict[str, list[float | str]] = {}
    for setting in settings:
        name, _, text = (part.strip() for part in setting.partition("="))
        if not name or not text:
            raise ModelError(f"--at must be like dose=1,2 or diet=a, not {setting!r}.")
        column = table.select_complete([name], "drop")
        parse_value = float if column.is_numeric(name) and not column.is_date(name) else str.strip
        try:
            values_by_column.setdefault(name, []).extend(parse_value(token) for token in text.split(","))
        except ValueError:
            raise ModelError(f"--at {setting!r}: {name!r} holds numbers; pass values such as {name}=1,2.5.") from None
    return values_by_column


def run_search(arguments: Namespace) -> int:
    options = {name: getattr(arguments, name) for name in ("family", "model_prior", "missing", "seed")}
    _emit_result(mp.search(arguments.formula, _open_table(arguments), arguments.g, **options), arguments)
    return 0


def run_predict(arguments: Namespace) -> int:
    fitted, rows = mp.load(arguments.fit), coerce_table(_open_table(arguments))
    labelled = rows.index_by_line()
    prediction = fitted.predict(labelled)
    table = prediction.to_frame(arguments.prob)
    if table.index.names == [None]:
        table = table.rename_axis("row" if labelled is rows else "line")
    if arguments.export:
        write_table(table, arguments.export, arguments.overwrite)
    else:
        _write_stdout(format_csv(table))
    for note in prediction.notes:
        print(note, file=sys.stderr)
    return 0


def run_demo(arguments: Namespace) -> int:
    from sklearn.datasets import load_diabetes

    data = load_diabetes(as_frame=True, scaled=False).frame.rename(columns={"target": "y"})
    models = {
        "all ten": mp.Regression("y ~ ."),
        "five": mp.Regression("y ~ sex + bmi + bp + s3 + s5"),
        "two": mp.Regression("y ~ bmi + s5"),
        "bmi curve": mp.Regression("y ~ rbf(bmi, 6)"),
        "mean only": mp.Regression("y ~ 1"),
    }
    _write_stdout("Diabetes progression in 442 patients (Efron, Hastie, Johnstone and Tibshirani, 2004).\n\n")
    _write_stdout("".join(f"  {name:<10} {model.formula}\n" for name, model in models.items()) + "\n")
    result = mp.check(models["all ten"], data, seed=arguments.seed)
    _write_stdout(f"{result}\n\n")
    _emit_result(mp.compare(models, data, seed=arguments.seed), arguments)
    return int(result.verdict != "pass")


def translate_to_flags(message: str) -> str:
    """Replace the library's keyword arguments in ``message`` with command-line flags."""
    message = re.sub(r'\b(missing|method|decimal|family|link|kind|scale|part|over)="([^"]+)"', r"--\1 \2", message)
    message = message.replace("overwrite=True", "--overwrite").replace("include_data=True", "--include-data")
    message = message.replace("exponentiate=True", "--exponentiate").replace("value_labels=False", "--no-value-labels")
    message = message.replace("dayfirst=True", "--dayfirst").replace("dayfirst=False", "--no-dayfirst")
    message = re.sub(r'\bweights="(probability|stacking)"', r"--average \1", message)
    message = re.sub(r'\bna="([^"]+)"', lambda match: f"--na={shlex.quote(match[1])}", message)
    names = "|".join(["sep|decimal|thousands|encoding|skip|sheet|noise|censor_at", *_REGRESSION_OPTIONS])
    return re.sub(rf"\b({names})=(?=[ .,])", lambda match: f"--{match[1].replace('_', '-')}", message)


def _open_table(arguments: Namespace, path: str | None = None) -> Table | Stream:
    read_arguments = {
        name: getattr(arguments, name)
        for name in ("decimal", "thousands", "encoding", "skip", "sheet", "na", "dayfirst", "value_labels")
    }
    options = ReadOptions.from_keywords(sep="\t" if arguments.sep == r"\t" else arguments.sep, **read_arguments)
    path = path or arguments.data
    return coerce_stream(path, options) or read_table(Path(path), options)


def _get_sampling_options(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("method", "draws", "chains", "seed", "missing")}


def _build_models(arguments: Namespace) -> dict[str, Model]:
    models = [*_build_regressions(arguments), *_build_latent_models(arguments)]
    if not models:
        latent_hint = ", or --mixture or --ppca" * (arguments.command in ("fit", "check", "compare"))
        raise ModelError(f'Give at least one formula, in quotes, such as "y ~ x"{latent_hint}.')
    return assign_model_names(models)


def _build_regressions(arguments: Namespace) -> list[Model]:
    prior_texts = {name: getattr(arguments, name) for name in ("prior", "intercept", "noise")}
    options = {name: _parse_prior(name, text) for name, text in prior_texts.items() if text is not None}
    if arguments.logistic and "noise" in options:
        raise ModelError("A logistic regression has no noise. Omit --noise.")
    options |= {name: value for name in _REGRESSION_OPTIONS if (value := getattr(arguments, name))}
    if arguments.censor_at:
        options["censor_at"] = _parse_bounds(arguments.censor_at)
    if (options or arguments.logistic) and not arguments.formulas:
        raise ModelError(f"--{next(iter(options), 'logistic')} applies to formulas, and none is given.")
    model_class = mp.Logistic if arguments.logistic else mp.Regression
    return [model_class(formula, **options) for formula in arguments.formulas]


def _parse_bounds(text: str) -> tuple[float | None, ...]:
    try:
        return tuple(None if part.strip() in ("", "None") else float(part) for part in text.split(","))
    except ValueError:
        raise ModelError(f"--censor-at must be like 0,100 or 0, or ,100, not {text!r}.") from None


def _build_latent_models(arguments: Namespace) -> list[Model]:
    mixture, ppca, covariance = arguments.mixture, arguments.ppca, arguments.covariance
    if bool(arguments.k) != bool(mixture or ppca) or (covariance and not mixture):
        raise ModelError("--k goes with --mixture or --ppca, and --covariance with --mixture.")
    counts = _parse_counts(arguments.k) if arguments.k else []
    mixtures = [mp.Mixture(_parse_column_names(mixture), k, covariance=covariance) for k in counts if mixture]
    return [*mixtures, *(mp.PPCA(_parse_column_names(ppca), k) for k in counts if ppca)]


def _parse_column_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _parse_counts(text: str) -> list[int]:
    if not re.fullmatch(r"\d{1,3}((\.\.|-)\d{1,3})?(,\d{1,3})*", text):
        raise ModelError(f"--k must be like 3, 1..5 or 2,4, not {text!r}.")
    ranges = ([int(bound) for bound in re.split(r"\.\.|-", part)] for part in text.split(","))
    return [k for bounds in ranges for k in range(min(bounds), max(bounds) + 1)]


def _parse_prior(option: str, text: str) -> Any:
    """Parse a prior in Python syntax from ``text`` without executing it."""
    if option == "noise" and "~" in text:
        return text

    def evaluate_node(node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return node.id
        if isinstance(node, ast.Dict) and all(node.keys):
            return {
                evaluate_node(key): evaluate_node(value)
                for key, value in zip(node.keys, node.values, strict=True)
                if key
            }
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        prior_class = getattr(mp, ast.unparse(node.func).removeprefix("mp."), None)
        if not (isinstance(prior_class, type) and issubclass(prior_class, priors.Prior)):
            raise TypeError
        return prior_class(
            *map(evaluate_node, node.args),
            **{str(keyword.arg): evaluate_node(keyword.value) for keyword in node.keywords},
        )

    try:
        return evaluate_node(ast.parse(text.strip(), mode="eval").body)
    except ModelError:
        raise
    except SyntaxError, TypeError, ValueError, RecursionError, MemoryError:
        raise ModelError(
            f'--{option} {text!r} is not a number or a prior such as "Gaussian(sd=1)" or "HalfNormal(1)".'
        ) from None
