"""Apply the value labels of SPSS and Stata files, and of the R columns that the haven package imports from them."""

from collections.abc import Hashable, Mapping

import pandas as pd

from mmlppl.errors import format_list, warn_user
from mmlppl.tables.columns import mask_missing_codes
from mmlppl.tables.frames import apply_cell_options, convert_frame_to_table
from mmlppl.tables.labels import normalize_label
from mmlppl.tables.options import ReadOptions
from mmlppl.tables.table import Table, align_column_names

type ValueLabels = Mapping[Hashable, str]
"""The label of each code of one column."""


def build_labelled_table(
    frame: pd.DataFrame, labels_by_column: Mapping[str, ValueLabels], options: ReadOptions
) -> Table:
    """Convert each fully labelled column to an ordered factor. 0/1 and partly labelled columns stay numeric."""
    frame, suspect_codes = frame.copy(deep=False), []
    aliases = dict(zip(frame.columns, align_column_names(list(frame.columns), options.text), strict=True))
    for name, all_labels in labels_by_column.items() if options.value_labels else ():
        labels = {code: label.strip() for code, label in all_labels.items() if label.strip()}
        missing_codes = [code for code, label in labels.items() if label in options.na]
        values = mask_missing_codes(frame[name].mask(frame[name].isin(missing_codes)), options.na)
        codes = sorted(values.dropna().unique())
        is_indicator = {0, 1} >= set(codes) and 2 not in labels  # a scale from 0 may lack its other codes in this file
        if aliases[name] in options.text or (labels.keys() >= set(codes) and not is_indicator):
            levels = {code: labels.get(code) or normalize_label(code) for code in codes}
            values = values.map(levels).astype(pd.CategoricalDtype(list(dict.fromkeys(levels.values())), ordered=True))
        elif values.dtype.kind in "iuf":
            suspect_codes += [
                f"{code:g} ({labels[code]!r}) in {name!r}" for code in _find_isolated_codes(codes, labels)
            ]
        frame[name] = values
    if suspect_codes:
        warn_user(
            "These codes have labels but are not declared missing, so they are read as numbers: "
            f"{format_list(suspect_codes)}. If they mark missing values, pass their labels as the na= option."
        )
    return apply_cell_options(convert_frame_to_table(frame), options)


def _find_isolated_codes(codes: list[float], labels: ValueLabels) -> list[float]:
    """Return labelled codes such as 99 among ages. The labelled ends of a scale adjoin its other codes."""
    unlabelled_codes = [code for code in codes if code not in labels]
    if not unlabelled_codes:
        return []
    return [code for code in codes if not unlabelled_codes[0] - 1 <= code <= unlabelled_codes[-1] + 1]
