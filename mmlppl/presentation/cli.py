"""Argument parsing for the ``mmlppl`` command. Numerical libraries are imported only after parsing succeeds."""

import argparse
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mmlppl import __version__
from mmlppl.errors import DataError, ModelError, SamplingWarning, require_probability

BAD_INPUT = 2
_MODEL_COMMANDS = {
    "fit": "fit each model and summarise its posterior",
    "check": "test NUTS against each model's exact posterior",
    "compare": "rank models by LOO, WAIC, evidence, AIC and BIC",
    "terms": "give the Bayes factor and the LOO gain for keeping each term",
    "critique": "say where each model fails the data, and what to try next",
    "effects": "give a predictor's effect, contrasts or slope, averaged over the models",
}
_EXPORT_FORMATS = "a .csv, .md, .json, .tex, .docx or .xlsx file"
_REGRESSION_COMMANDS = ("terms", "critique", "effects")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mmlppl",
        description="Which model should I believe, and can I trust these numbers?",
        epilog="Exit status: 0 for success, 1 for a failed check or critique or unconverged chains, 2 for bad input.",
    )
    parser.add_argument("--version", action="version", version=f"mmlppl {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _MODEL_COMMANDS.items():
        _add_fit_arguments(commands.add_parser(name, help=summary, description=summary), name)
    _add_search_arguments(commands.add_parser("search", help="score every subset of a formula's terms"))
    _add_predict_arguments(commands.add_parser("predict", help="predict new rows from a saved fit"))
    _add_table_arguments(commands.add_parser("table", help="put models side by side in a regression table"))
    demo = commands.add_parser("demo", help="check and compare models of scikit-learn's diabetes data")
    _add_prob_argument(demo)
    _add_common_arguments(demo)
    return parser


def _add_fit_arguments(command: argparse.ArgumentParser, name: str) -> None:
    _add_data_arguments(command)
    _add_model_arguments(command, only_formulas=name in _REGRESSION_COMMANDS)
    if name != "check":
        command.add_argument("--method", choices=("auto", "exact", "mcmc"), default="auto")
        command.add_argument("--draws", type=int, help="for each chain (default: 1000, more if needed)")
        command.add_argument("--chains", type=int, default=4)
    if name in ("fit", "effects", "compare"):
        _add_prob_argument(command)
    if name == "effects":
        _add_effect_arguments(command)
    if name == "compare":
        command.add_argument("--groups", metavar="COLUMN", help="leave out each level of this column, and not each row")
    if name in ("compare", "terms"):
        command.add_argument("--jobs", type=int, metavar="N", help="models to fit at once")
    if name in ("fit", "effects"):
        example = "coef[x] > 0" if name == "fit" else "value > 0.02"
        command.add_argument(
            "--hypothesis", action="append", metavar="TEXT", help=f'such as "{example}"; may be repeated'
        )
    if name == "fit":
        command.add_argument("--icc", action="store_true", help="give each grouping's share of the variance, or I^2")
        command.add_argument("--save", metavar="FILE", help="keep the fit, for mmlppl predict")
        command.add_argument("--include-data", action="store_true", help="store the model's columns in the saved fit")
    _add_common_arguments(command, can_report=name not in _REGRESSION_COMMANDS)


def _add_table_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("fits", metavar="FIT", nargs="+", help="a file from mmlppl fit --save, or NAME=FILE")
    _add_prob_argument(command)
    command.add_argument("--exponentiate", action="store_true", help="give coefficients as odds or rate ratios")
    command.add_argument(
        "--omit", action="append", default=[], metavar="TERM", help="hide its coefficients; may be repeated"
    )
    _add_export_arguments(command)


def _add_prob_argument(command: argparse.ArgumentParser) -> None:
    command.add_argument("--prob", type=float, default=0.89, help="the intervals' probability (default: 0.89)")


def _add_search_arguments(command: argparse.ArgumentParser) -> None:
    _add_data_arguments(command)
    command.add_argument("formula", metavar="FORMULA", help='such as "y ~ ."')
    command.add_argument("--family", help="gaussian, bernoulli or poisson")
    command.add_argument("--g", type=float, help="Zellner's g (default: the number of rows)")
    command.add_argument("--model-prior", choices=("uniform", "beta-binomial"), default="uniform")
    _add_common_arguments(command)


def _add_predict_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("fit", metavar="FIT", help="a file from mmlppl fit --save")
    _add_data_arguments(command, can_drop=False)
    _add_prob_argument(command)
    command.add_argument("--export", "--out", "-o", metavar="FILE", help=f"{_EXPORT_FORMATS} (default: CSV on stdout)")
    _add_overwrite_argument(command)


def _add_data_arguments(command: argparse.ArgumentParser, can_drop: bool = True) -> None:
    command.add_argument(
        "data", metavar="DATA", help="a CSV, TSV, Parquet, xlsx, SPSS, Stata, SAS or R file, or a directory"
    )
    group = command.add_argument_group("reading the file")
    if can_drop:
        group.add_argument("--missing", choices=("raise", "drop"), default="raise", help="for rows with a gap")
    group.add_argument("--na", action="append", metavar="CODE", help="a code for a missing value; may be repeated")
    group.add_argument("--sep", help="the separator, if it is not a comma, semicolon, tab or bar")
    group.add_argument("--decimal", help="the decimal mark")
    group.add_argument("--thousands", help="the thousands mark")
    group.add_argument("--encoding", default="utf-8-sig", help="(default: UTF-8)")
    group.add_argument("--skip", type=int, default=0, metavar="N", help="lines above the header")
    group.add_argument("--sheet", help="the name of a workbook's sheet or of an R data frame")
    group.add_argument("--dayfirst", action=argparse.BooleanOptionalAction, help="whether 03/04/2021 is 3 April")
    group.add_argument("--no-value-labels", dest="value_labels", action="store_false", help="keep SPSS or Stata codes")


def _add_model_arguments(command: argparse.ArgumentParser, only_formulas: bool) -> None:
    command.add_argument("formulas", metavar="FORMULA", nargs="*", help='in quotes, such as "y ~ x + g"')
    group = command.add_argument_group("the models")
    family = group.add_mutually_exclusive_group()
    family.add_argument("--family", help="such as student_t, poisson or gamma (default: gaussian)")
    family.add_argument("--logistic", action="store_true", help="the response has two values")
    group.add_argument("--trials", metavar="COLUMN", help="each row's trials, for --family binomial")
    group.add_argument("--weights", metavar="COLUMN", help="what each row's noise variance is divided by")
    group.add_argument("--prior", help='such as "Gaussian(sd=1)" or "Laplace(HalfNormal(1))"')
    group.add_argument("--intercept", help='such as "Flat()"')
    group.add_argument("--noise", help='a known sd, "evidence", a prior such as "HalfNormal(1)", or "~ x"')
    group.add_argument("--dispersion", help='a formula for the log of the shape or precision, such as "~ x"')
    group.add_argument("--link", help="logit, probit or cloglog")
    group.add_argument(
        "--zero-inflation", metavar="FORMULA", help='for the log odds of a structural zero, such as "~ x"'
    )
    group.add_argument("--hurdle", metavar="FORMULA", help="for the log odds of any zero")
    group.add_argument("--event", metavar="COLUMN", help="1 for an observed time, and 0 for a right-censored one")
    group.add_argument("--entry", metavar="COLUMN", help="the time of late entry")
    group.add_argument(
        "--censor-at", metavar="LOWER,UPPER", help="bounds at which the response is censored, such as 0,"
    )
    group.add_argument("--se", metavar="COLUMN", help="known standard errors, as in a meta-analysis")
    group.add_argument("--correlation", help='of the noise: "ar1(time | g)" or "unstructured(visit | g)"')
    if only_formulas:
        command.set_defaults(mixture=None, ppca=None, k=None, covariance=None)
        return
    group.add_argument("--mixture", metavar="COLUMNS", help="Gaussian mixtures of these columns, such as a,b")
    group.add_argument("--ppca", metavar="COLUMNS", help="probabilistic PCA of these columns")
    group.add_argument("--k", help="components or factors: 3, 1..5 or 2,4")
    group.add_argument("--covariance", help="full (the default), tied, diagonal or spherical")


def _add_effect_arguments(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("the question")
    query_group = group.add_mutually_exclusive_group(required=True)
    query_group.add_argument("--effect", "--of", metavar="COLUMN", help="the expected response along this predictor")
    query_group.add_argument(
        "--contrast",
        action="append",
        metavar="COLUMN",
        help="each pair of its levels; twice for differences of differences",
    )
    query_group.add_argument("--slope", metavar="COLUMN", help="the average change for each unit of it")
    group.add_argument("--by", action="append", metavar="COLUMN", help="a predictor to split by; may be repeated")
    group.add_argument("--at", action="append", metavar="COLUMN=VALUES", help="such as dose=1,2; may be repeated")
    group.add_argument("--over", metavar="ROWS", help='"observed", "balanced" or a file (default: DATA, in new groups)')
    group.add_argument("--kind", choices=("difference", "ratio", "odds_ratio"), help="for --contrast")
    group.add_argument("--part", choices=("mean", "zero", "positive"), default="mean", help="of a model with zeros")
    group.add_argument("--scale", choices=("response", "link"), help="for --effect or --contrast")
    group.add_argument("--best", choices=("highest", "lowest"), help="for --effect: rank its levels")
    group.add_argument(
        "--average", choices=("probability", "stacking"), default="probability", help="of several models"
    )


def _add_common_arguments(command: argparse.ArgumentParser, can_report: bool = True) -> None:
    command.add_argument("--seed", type=int, default=0)
    if can_report:
        command.add_argument("--report", metavar="FILE", help="write a self-contained HTML report")
    _add_export_arguments(command)


def _add_export_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--export", metavar="FILE", help=f"write the table to {_EXPORT_FORMATS}")
    _add_overwrite_argument(command)


def _add_overwrite_argument(command: argparse.ArgumentParser) -> None:
    command.add_argument("--overwrite", action="store_true", help="let --export replace a file that is no export")


@contextmanager
def _report_sampling_warnings() -> Iterator[set[str]]:
    """Print each distinct ``SamplingWarning`` once, whatever the warning filters say, and collect the messages."""
    messages: set[str] = set()
    default_show_warning = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *arguments: Any, **options: Any) -> None:
        if not issubclass(category, SamplingWarning):
            default_show_warning(message, category, *arguments, **options)
        elif str(message) not in messages:
            messages.add(str(message))
            print(f"mmlppl: warning: {message}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=SamplingWarning):
        warnings.showwarning = show_warning
        yield messages


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments, extra_arguments = parser.parse_known_args(argv)  # argparse stops collecting formulas at the first option
    if extra_arguments and (
        not hasattr(arguments, "formulas") or any(argument.startswith("-") for argument in extra_arguments)
    ):
        parser.error(f"unrecognized arguments: {' '.join(extra_arguments)}")
    getattr(arguments, "formulas", []).extend(extra_arguments)
    from mmlppl.presentation import commands

    try:
        if "prob" in arguments:
            require_probability("--prob", arguments.prob)
        commands.require_safe_outputs(arguments)
        with _report_sampling_warnings() as messages:
            return getattr(commands, f"run_{arguments.command}")(arguments) or int(bool(messages))
    except (DataError, ModelError) as error:
        print(f"mmlppl: error: {commands.translate_to_flags(str(error))}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return 130
