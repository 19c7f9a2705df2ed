"""Read SPSS, Stata and SAS files."""

from pathlib import Path
from typing import Any

import pyreadstat

from mmlppl.errors import DataError
from mmlppl.tables.options import ReadOptions
from mmlppl.tables.table import Table
from mmlppl.tables.value_labels import build_labelled_table


def read_statistical_file(path: Path, reader_name: str, options: ReadOptions) -> Table:
    """Read ``path`` with a function of pyreadstat, which converts user-defined missing codes to missing values."""
    keywords: dict[str, Any] = {"dates_as_pandas_datetime": True}
    if options.encoding != ReadOptions.encoding and reader_name != "read_por":  # a portable file has its own table
        keywords["encoding"] = options.encoding
    try:
        frame, metadata = getattr(pyreadstat, reader_name)(path, **keywords)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise DataError(
            f"{path.name} cannot be read: {error}. Check its extension and the encoding= option, or export it again."
        ) from None
    # These formats store missing text as an empty string.
    return build_labelled_table(frame.replace("", None).infer_objects(), metadata.variable_value_labels, options)
