"""Read a data frame from an R file: .rds, .rda or .RData."""

import lzma
import warnings
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from rdata.conversion import DEFAULT_CLASS_MAP, SimpleConverter, dataframe_constructor
from rdata.parser import RObject, RObjectType, parse_file

from mmlppl.arrays import Array
from mmlppl.errors import DataError, format_list, format_suggestion
from mmlppl.tables.options import ReadOptions
from mmlppl.tables.table import Table
from mmlppl.tables.value_labels import ValueLabels, build_labelled_table

type Attributes = Mapping[str, Any]


class _LabelledColumn(NamedTuple):
    codes: Array
    labels: ValueLabels


def read_r_file(path: Path, options: ReadOptions) -> Table:
    constructors = {
        **DEFAULT_CLASS_MAP,
        "factor": _convert_factor,
        "ordered": _convert_factor,
        "Date": lambda days, _: pd.to_datetime(_to_floats(days), unit="D").array,
        "POSIXct": _convert_times,
        "haven_labelled": _convert_labelled,
        "data.frame": _convert_data_frame,
    }
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # one for each subclass, such as a tibble
        try:
            parsed_file = parse_file(path)
            encoding = parsed_file.extra.encoding if options.encoding == ReadOptions.encoding else options.encoding
            converter = SimpleConverter(constructors, default_encoding=encoding or "utf-8")
            frames = dict(_iter_data_frames(parsed_file.object, path.stem, converter))
            frame, labels_by_column = converter.convert(_select_data_frame(frames, path.name, options.sheet))
        except (NotImplementedError, AssertionError, EOFError, TypeError, zlib.error, lzma.LZMAError) as error:
            raise DataError(
                f"{path.name} cannot be read: {error!r}. In R, save a plain data frame with saveRDS."
            ) from None
    return build_labelled_table(frame, labels_by_column, options)


def _iter_data_frames(node: RObject, name: str, converter: SimpleConverter) -> Iterator[tuple[str, RObject]]:
    """Yield the unconverted data frames. A workspace's other objects, such as models, may not be convertible."""
    attributes = node.attributes if node.info.type == RObjectType.VEC else None
    if attributes and "data.frame" in converter.convert(attributes).get("class", ()):
        yield name, node
    while node.info.type == RObjectType.LIST and node.tag:  # a workspace is a linked list
        yield from _iter_data_frames(node.value[0], str(converter.convert(node.tag)), converter)
        node = node.value[1]


def _select_data_frame(frames: dict[str, RObject], source: str, sheet: str | int | None) -> RObject:
    names = list(frames)
    if not names:
        raise DataError(f"{source} holds no data frame. In R, convert the table with as.data.frame and save it again.")
    if sheet is None and len(names) > 1:
        raise DataError(f"{source} has the data frames {format_list(map(repr, names))}. Pick one with sheet=.")
    name = names[sheet or 0] if not isinstance(sheet, str) and 0 <= (sheet or 0) < len(names) else str(sheet)
    if name not in frames:
        raise DataError(f"{source} has no data frame {sheet!r}. {format_suggestion(name, names)}")
    return frames[name]


def _to_floats(values: Array) -> Array:
    return np.ma.filled(values.astype(float), np.nan)


def _convert_factor(codes: Array, attributes: Attributes) -> pd.Categorical:
    """rdata's own conversion loops over the rows."""
    return pd.Categorical.from_codes(np.ma.filled(codes, 0) - 1, attributes["levels"], "ordered" in attributes["class"])


def _convert_times(seconds: Array, attributes: Attributes) -> pd.arrays.DatetimeArray:
    times = pd.to_datetime(_to_floats(seconds), unit="s", utc=True)
    return times.tz_convert(str(attributes.get("tzone", [""])[0]) or "UTC").array


def _convert_labelled(codes: Array, attributes: Attributes) -> _LabelledColumn:
    values = pd.Series(codes)
    is_missing = values.isin(attributes.get("na_values", []))
    if "na_range" in attributes:
        is_missing |= values.between(*attributes["na_range"])
    labels = attributes["labels"].to_series() if "labels" in attributes else {}
    return _LabelledColumn(values.mask(is_missing).to_numpy(), {code: label for label, code in labels.items()})


def _convert_data_frame(columns: Attributes, attributes: Attributes) -> tuple[pd.DataFrame, dict[str, ValueLabels]]:
    vectors, labels_by_column = {}, {}
    for name, values in columns.items():
        if isinstance(values, _LabelledColumn):
            labels_by_column[str(name)] = values.labels
            values = values.codes
        if hasattr(values, "coords"):  # a named vector
            values = values.to_numpy()
        if getattr(values, "ndim", 1) > 1:  # scale() returns a matrix of one column
            values = (
                values[:, 0] if isinstance(values, np.ndarray) and values.shape[1] == 1 else list(np.asarray(values))
            )
        vectors[str(name)] = values
    frame = dataframe_constructor(vectors, attributes)
    return frame.reset_index(drop=True) if isinstance(frame.index, pd.RangeIndex) else frame, labels_by_column
