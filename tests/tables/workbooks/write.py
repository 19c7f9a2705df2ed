"""Writes the workbooks beside it. It needs xlwt, odfpy and pyxlsbwriter, which the tests do not."""

from pathlib import Path

import pandas as pd
import xlwt
from pyxlsbwriter import XlsbWriter

HERE = Path(__file__).parent
SHEETS = {
    "Notes": [["Measured in spring"]],
    "Rows": [
        ["x", "g", "y", "count"],
        [1.5, "a", 2.25, 3],
        [2.5, "None", 4.5, None],
        [3.25, "a", 5.75, -7],
        [4.5, "None", 9.5, 0],
        [5.5, "a", 1011.5, 12],
    ],
}

if __name__ == "__main__":
    xls = xlwt.Workbook()
    with pd.ExcelWriter(HERE / "rows.ods") as ods, XlsbWriter(str(HERE / "rows.xlsb")) as xlsb:
        for title, rows in SHEETS.items():
            pd.DataFrame(rows).to_excel(ods, sheet_name=title, header=False, index=False)
            xlsb.add_sheet(title)
            xlsb.write_sheet(rows)
            sheet = xls.add_sheet(title)
            for line, row in enumerate(rows):
                for place, cell in enumerate(row):
                    sheet.write(line, place, cell)
    xls.save(HERE / "rows.xls")
