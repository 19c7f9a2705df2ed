"""Find a predictor's smooth in a model's formula, and rewrite it."""

import ast
import re
from typing import NamedTuple, cast

from mmlppl.formulas.expression import format_node, get_function_name
from mmlppl.formulas.formula import list_column_names
from mmlppl.formulas.smooths import get_smooth_kind
from mmlppl.formulas.smooths.base import DEFAULT_KNOT_COUNT
from mmlppl.inference.critique.context import CheckContext
from mmlppl.inference.critique.next_model import NextModel

MIN_DISTINCT_FOR_SMOOTH = 7


class SmoothTerm(NamedTuple):
    """``s(argument, k=knot_count, by=by)``."""

    argument: str
    knot_count: int = DEFAULT_KNOT_COUNT
    by: str | None = None
    options: tuple[str, ...] = ()
    """The source code of any other keyword arguments."""

    def __str__(self) -> str:
        arguments = [self.argument, *self.options]
        if self.knot_count != DEFAULT_KNOT_COUNT:
            arguments.append(f"k={self.knot_count}")
        if self.by:
            arguments.append(f"by={self.by}")
        return f"s({', '.join(arguments)})"


def find_smooth(context: CheckContext, name: str) -> SmoothTerm | None:
    """Return the first smooth of the column ``name``."""
    for basis, by in context.formula.smooths:
        call = cast(ast.Call, context.formula.factors[basis])
        if list_column_names([call]) == [name] and get_function_name(call) == "s":
            unpenalised_count = 1 + get_smooth_kind(call).has_linear_part  # the basis excludes these columns
            knot_count = context.model.design.learnt.kinds[basis]["width"] + unpenalised_count
            options = tuple(
                f"{keyword.arg}={format_node(keyword.value)}" for keyword in call.keywords if keyword.arg != "k"
            )
            return SmoothTerm(format_node(call.args[0]), knot_count, by, options)
    return None


def replace_smooth(model: NextModel, smooth: SmoothTerm) -> NextModel:
    """Replace the first smooth that has the same argument, whatever its spacing and options."""
    argument = r"\s*".join(map(re.escape, smooth.argument.replace(" ", "")))
    options = r"(?:,(?:[^()]|\([^()]*\))*)?"
    terms, count = re.subn(rf"(?<![\w.])s\s*\(\s*{argument}\s*{options}\)", lambda _: str(smooth), model.terms, count=1)
    return model.replace_terms(terms) if count else model.add_term(str(smooth))
