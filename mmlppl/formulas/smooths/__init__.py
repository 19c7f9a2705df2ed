"""The kinds of ``s()``, and ``gp()``. There is a file for each."""

import ast

from mmlppl.formulas.smooths import cyclic, natural, process, surface
from mmlppl.formulas.smooths.base import SmoothKind

SMOOTH_KINDS = (natural.KIND, cyclic.KIND)
"""The first is the default."""


def get_smooth_kind(call: ast.Call) -> SmoothKind:
    if getattr(call.func, "id", None) == "gp":
        return process.KIND
    if call.args[1:] and any(isinstance(node, ast.Name) for node in ast.walk(call.args[1])):
        return surface.KIND
    keywords = {keyword.arg for keyword in call.keywords}
    return next((kind for kind in SMOOTH_KINDS if kind.keyword in keywords), SMOOTH_KINDS[0])
