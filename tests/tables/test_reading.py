import re
from pathlib import Path
from zipfile import ZipFile

import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import mmlppl as mp

CLEAN_CSV = "x,g,y\n1.5,a,2.25\n2.5,None,4.5\n3.25,a,5.75\n4.5,None,9.5\n5.5,a,1011.5\n"
FRAME = pd.DataFrame(
    {"x": [1.5, 2.5, 3.25, 4.5, 5.5], "g": ["a", "None", "a", "None", "a"], "y": [2.25, 4.5, 5.75, 9.5, 1011.5]}
)


def assert_same_fit(data):
    actual, expected = (mp.fit(mp.Regression("y ~ ."), source).summary() for source in (data, FRAME))
    pd.testing.assert_frame_equal(actual, expected)


@pytest.fixture
def write_csv(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "data.csv").write_bytes(text.encode(encoding))
        return tmp_path / "data.csv"

    return save


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        CLEAN_CSV.replace(",", ";"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        CLEAN_CSV.replace(",", " , "),
        "Results of the trial\n" + CLEAN_CSV.replace(",", " "),
        CLEAN_CSV.replace(",a,", "\ta \t").replace(",", "  "),
        "My title here\n" + CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.replace("\n", ",,\n"),
        "\ufeff" + CLEAN_CSV,
        "sep=;\n" + CLEAN_CSV.replace(",", ";"),
        "\n,,\n" + CLEAN_CSV.replace("\n2.5", "\n\n , ,\n2.5") + ",,\n",
        FRAME.to_csv(),
        "Trial 7\n" + CLEAN_CSV,
        "Trial 7,,\n,,\n" + CLEAN_CSV,
        "Trial 7, second season\n" + CLEAN_CSV,
        "Trial 7, second season, north field\n\n" + CLEAN_CSV,
        "Trial 7, second season, north field\n" + CLEAN_CSV.replace(",", ";").replace(".", ","),
        "Site,North\nYear,2020\n\n" + CLEAN_CSV,
        "# Made by: a, b, c, d\n# Units: kg\n" + CLEAN_CSV,
        "Input,,Output\n" + CLEAN_CSV,
        "Trial 7\n" + FRAME.to_csv(),
        FRAME.to_csv(index_label=False),
        FRAME.to_csv(index_label=False, sep=";", decimal=","),
        FRAME.to_csv(index_label=False, sep=" ", quoting=2),
        "Trial 7\n\n" + FRAME.to_csv(index_label=False, sep="\t"),
        CLEAN_CSV.replace("1011.5", '"1,011.5"'),
        CLEAN_CSV.replace(",", ";").replace(".", ",").replace("1011", "1.011"),
        CLEAN_CSV.replace(",", ";").replace(".", ",").replace("1011", "1\u00a0011"),
        CLEAN_CSV.replace(",a,", ', "a",'),
        CLEAN_CSV.replace("3.25,a", "3.25,a\0"),
        CLEAN_CSV.replace("3.25", "３．２５"),
        FRAME.to_csv(index=False, quoting=1),
    ],
)
def test_csv_variants_match_clean_file(write_csv, text):
    assert_same_fit(write_csv(text))


@pytest.mark.parametrize(
    ("text", "pattern", "options"),
    [
        (CLEAN_CSV.replace("1011.5", '"1,011"'), "'1,011' at line 6.*thousands=", None),
        (CLEAN_CSV.replace("9.5", "?"), """'\\?' at line 5.*na="\\?\"""", None),
        (CLEAN_CSV.replace("9.5", "."), """'.' at line 5.*na="\\.\"""", None),
        (CLEAN_CSV.replace("None,9.5", 'None,"9.5'), "Line 5 .* never closed", None),
        (CLEAN_CSV.replace("None,9.5", '"None,9.5'), "Line 5 .* never closed", None),
        (CLEAN_CSV + "Source: our survey\n", "line 7, with 'Source: our survey' among numbers", None),
        (CLEAN_CSV.replace("9.5", "(9.5)"), "at line 5. Write it as a plain number", None),
        (CLEAN_CSV + "17.25,Total,1033.5\n", "Line 7 .* totals", None),
        (CLEAN_CSV + "\nx,g,y,z\n" + "1,a,2,3\n" * 9, "Line 8 .* more cells", None),
        ("x,y\n1,2\n3,4\n\nu,v,w\n" + "1,2,3\n" * 9, "Line 5 .* more cells", None),
        ("x,y\n1,2,5\n2,3,25\n3,4,75\n", "Line 2 .* more cells", None),
        ("Trial 7\n1,2\n3,4\n5,6\n", "Line 1 .* names the columns", None),
        ("p,q,r\n1,2,3\n" + CLEAN_CSV, "no column 'y'", {"skip": 2}),
        (CLEAN_CSV.replace("4.5,None,9.5", "4.5,None,#DIV/0!"), "'#DIV/0!' at line 5", None),
        (CLEAN_CSV.replace("\n1.5", "\ncm,,kg\n1.5").replace(",,", ",a,"), "'kg' at line 2|'cm' at line 2", None),
        (CLEAN_CSV.replace("x,g", "x,x"), "More than one column is named 'x'", None),
        (CLEAN_CSV.replace("3.25,a", "3.25,A"), "differ only in case", None),
        (CLEAN_CSV.replace("None", "10:30").replace(",a,", ",11:45,"), "times of day", None),
        (CLEAN_CSV.replace("3.25,a,", "3.25,a,7,"), "Line 4 .* more cells", None),
        (CLEAN_CSV.replace("3.25,a,5.75", "3.25,a"), "'y' at line 4", None),
        (CLEAN_CSV.replace("1.5,a,2.25", "refused,a,unknown"), "'refused' at line 2|'unknown' at line 2", None),
        (CLEAN_CSV.replace("1.5,a,2.25", "refused,b,refused"), "'refused' at line 2", None),
        (CLEAN_CSV.replace("9.5", "9.5%"), "'9.5%' at line 5", None),
        ("x;y\n1.234;1,5\n2.345;2,5\n950;4\n", "'1.234' at line 2.*thousands=", None),
        ("x;y\n80.928;1\n60.801;2\n12.000;4\n", "80.928 may be a thousands separator.*thousands=", None),
        ("1,2\n3,4\n", "only numbers", None),
        ("", "empty", None),
    ],
)
def test_malformed_file_errors_state_cause(write_csv, text, pattern, options):
    with pytest.raises(mp.DataError, match=pattern):
        mp.fit(mp.Regression("y ~ ."), write_csv(text))
    if options:
        assert_same_fit(mp.read(write_csv(text), **options))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_non_utf8_file_requires_encoding_option(write_csv, encoding):
    path = write_csv(CLEAN_CSV.replace("None", "é"), encoding)
    with pytest.raises(mp.DataError, match="encoding="):
        mp.read(path)
    assert mp.read(path, encoding=encoding)["g"][1] == "é"


def test_one_column(write_csv):
    assert mp.read(write_csv("velocity\n9172\n9350.5\n")).to_dict("list") == {"velocity": [9172, 9350.5]}
    with pytest.raises(mp.DataError, match='decimal=","'):
        mp.read(write_csv("velocity\n9,5\n3,25\n"))
    assert mp.read(write_csv("velocity\n9,5\n3,25\n"), decimal=",")["velocity"].tolist() == [9.5, 3.25]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        (",g\n0,a\n1,b\n2,c\n", {"g": ["a", "b", "c"]}),
        (",y\na,1.5\nb,2.5\n", {"y": [1.5, 2.5]}),
        ("site name\nplot 1\nplot 2\n", {"site name": ["plot 1", "plot 2"]}),
        ("Speeds\n\nv\n1\n2\n", {"v": [1, 2]}),
        ("Names\ng,h\na,b\nc,d\n", {"g": ["a", "c"], "h": ["b", "d"]}),
        ("GDP\nland,2019,2020\nFR,1,2\nDE,3,4\n", {"land": ["FR", "DE"], "2019": [1, 3], "2020": [2, 4]}),
        ("x   y\n1.5   2\n 3  4\n", {"x": [1.5, 3], "y": [2, 4]}),
        ("x\n1.50\n1.5\n2\n", {"x": [1.5, 1.5, 2]}),
    ],
)
def test_header_detection_in_small_table(write_csv, text, columns):
    assert mp.read(write_csv(text)).to_dict("list") == columns


def test_description_rows_below_header_are_skipped_with_warning(write_csv):
    text = CLEAN_CSV.replace("y\n", 'y\n"Your\nage?",Your town?,Score\n{QID1},{QID2},{QID3}\n')
    for source in (write_csv(text), mp.stream(write_csv(text), block_rows=2)):
        with pytest.warns(UserWarning, match="Line 1 of data.csv is read as the header.*line 3, 4"):
            assert_same_fit(source)
    with pytest.warns(UserWarning, match="header"), pytest.raises(mp.DataError, match="'\\?' at line 8"):
        assert_same_fit(write_csv(text.replace("9.5", "?")))


def test_percentages_are_numbers_as_written(write_csv):
    path = write_csv("share;y\n12,5 %;1\n-3%;2\n;4\n100%;3\n")
    assert mp.read(path)["share"].dropna().tolist() == [12.5, -3, 100]
    assert "coef[C(share)[T.100%]]" in mp.fit(mp.Regression("y ~ C(share)"), path, missing="drop").summary().index


def test_digits_and_a_frequent_interval_are_levels():
    rows, model = {"y": range(24)}, mp.Regression("y ~ g")
    summary = mp.fit(model, rows | {"g": ["0", "1", "2", "3+"] * 6}).summary()
    assert list(summary.index[1:4]) == ["coef[g[T.1]]", "coef[g[T.2]]", "coef[g[T.3+]]"]
    for cells in (["0", "1", "2", "?"] * 6, ["1"] * 12 + ["2"] * 11 + ["1-2"], ["12", "17", "31", "<5"] * 6):
        with pytest.raises(mp.DataError, match=f"looks numeric but has '{re.escape(cells[-1])}'"):
            mp.fit(model, rows | {"g": cells})


def test_identifiers_are_not_factors(data):
    with pytest.raises(mp.DataError, match="'id' looks like an identifier"):
        mp.fit(mp.Regression("y ~ ."), data.assign(id=[f"P{i}" for i in range(23)]))


def test_other_formats_and_frames(tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet")
    FRAME.to_excel(tmp_path / "a.XLSX", engine="openpyxl", startrow=2, startcol=1, index=False)
    for source in (
        tmp_path / "a.parquet",
        str(tmp_path / "a.XLSX"),
        pl.from_pandas(FRAME),
        pa.table(FRAME),
        dict(FRAME),
    ):
        assert_same_fit(source)


def test_workbooks_with_several_sheets_or_an_error_cell(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as writer:
        FRAME[:2].to_excel(writer, sheet_name="old", index=False)
        FRAME.to_excel(writer, sheet_name="new", index=False)
    with pytest.raises(mp.DataError, match="'old', 'new'"):
        mp.read(path)
    assert_same_fit(mp.read(path, sheet="new"))
    book = openpyxl.load_workbook(path)
    del book["old"]
    book["new"]["A3"] = "#DIV/0!"
    book.save(path)
    with pytest.raises(mp.DataError, match="'#DIV/0!' at line 3"):
        mp.fit(mp.Regression("y ~ x"), path, missing="drop")


@pytest.mark.parametrize("name", ["broken.xlsx", "broken.parquet", "old.xls"])
def test_corrupt_file_error_names_file(tmp_path, name):
    (tmp_path / name).write_text(CLEAN_CSV)
    with pytest.raises(mp.DataError, match=name):
        mp.read(tmp_path / name)


def test_letter_case_of_headers_and_unicode_forms_of_levels(write_csv):
    uppercase_fit = mp.fit(
        mp.Regression("y ~ . - g + x:g"), write_csv(CLEAN_CSV.replace("x,g,y", "X,G,Y").replace("3.25,a", "3.25,ａ"))
    )
    assert uppercase_fit.summary().equals(mp.fit(mp.Regression("y ~ x + x:g"), FRAME).summary())


def test_a_row_of_explicit_missing_values_is_not_an_empty_row(write_csv):
    with pytest.raises(mp.DataError, match="'x' at line 4"):
        mp.fit(mp.Regression("y ~ x"), FRAME).predict(write_csv("x\n1\n\nNA\n2\n"))


def test_zero_padded_levels_are_preserved_in_streaming_and_prediction(write_csv):
    rows = "c,y\n" + "".join(f"{level},{i % 7}\n" for i, level in enumerate(["01"] * 9 + ["02"] * 9 + ["A1"] * 9))
    in_memory, streamed = (
        mp.fit(mp.Regression("y ~ C(c)"), source)
        for source in (write_csv(rows), mp.stream(write_csv(rows), block_rows=5))
    )
    pd.testing.assert_frame_equal(in_memory.summary(), streamed.summary())
    assert in_memory.predict(write_csv("c\n02\n01\n")).mean == pytest.approx(in_memory.predict().mean[[9, 0]])


def test_directory_reader_skips_no_data_files(tmp_path):
    FRAME.assign(g=["a", None, "b", "a", "b"]).to_parquet(tmp_path / "rows", partition_cols=["g"])
    with pytest.raises(mp.DataError, match="missing in 'g'"):
        mp.fit(mp.Regression("y ~ g"), tmp_path / "rows")
    for name in ("README.txt", "_SUCCESS", ".DS_Store", "analysis.py"):
        (tmp_path / "rows" / name).write_text("No rows here")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "rows" / "linked").symlink_to(tmp_path / "elsewhere")
    for name in ("more.csv.gz", "more.tsv.bz2", "_more.csv", "linked/more.CSV"):
        FRAME.to_csv(tmp_path / "rows" / name)
    assert len(mp.fit(mp.Regression("y ~ x"), tmp_path / "rows").observed.values) == 25
    for name in ("more.csv.xz", "000000_0", "more.dat", "other.csv"):
        (unsupported_file := tmp_path / "rows" / name).write_text("p,q\n1,2\n")
        with pytest.raises(mp.DataError, match=name):
            mp.fit(mp.Regression("y ~ x"), tmp_path / "rows", missing="drop")
        unsupported_file.unlink()


def test_a_line_break_in_a_header(write_csv):
    path = write_csv(CLEAN_CSV.replace("x,g", '"weight\r\n(kg)",g').replace("9.5", "?"))
    assert list(mp.read(path)) == ["weight (kg)", "g", "y"]
    with pytest.raises(mp.DataError, match="at line 6"):
        mp.fit(mp.Regression("y ~ `weight (kg)`"), path)


def test_ambiguous_number_separators_are_not_inferred(write_csv):
    assert mp.read(write_csv("a,b\n1.5-,2-\n2,1\n")).to_dict("list") == {"a": [-1.5, 2], "b": ["2-", "1"]}
    assert mp.read(write_csv("a;b\n1.234;1,5\n2.345;2,5\n")).to_dict("list") == {
        "a": ["1.234", "2.345"],
        "b": [1.5, 2.5],
    }
    assert mp.read(write_csv('a,b\n"1,2",1\n"1,3",2\n'))["a"].tolist() == ["1,2", "1,3"]
    assert mp.read(write_csv('a,b\n"0,2",1\n"1,3",2\n'))["a"].tolist() == [0.2, 1.3]
    assert mp.read(write_csv('a,b\n"1,234",−1\n5,2\n'), thousands=",").to_dict("list") == {"a": [1234, 5], "b": [-1, 2]}
    assert mp.read(write_csv('a,b\n"1,5",1\n5,2\n'), thousands=",")["a"].tolist() == ["1,5", "5"]


def test_late_irregular_row_causes_no_lost_or_duplicate_rows(write_csv):
    rows = [f"{i},{i % 7}.5,a" for i in range(150_000)]
    rows[140_000] = "140000,1.5"
    frame = mp.read(write_csv("i,y,g\n" + "\n".join(rows)))
    assert frame["i"].tolist() == list(range(150_000)) and frame.index[frame["g"].isna()].tolist() == [140_000]


@pytest.mark.parametrize("extension", ["csv", "xlsx", "parquet"])
def test_codes_for_missing_values(tmp_path, extension):
    extra = pd.DataFrame({"x": [-999.0, 1.0], "g": ["a", "?"], "y": [3.0, 4.0]})
    path, writer = tmp_path / f"rows.{extension}", "to_excel" if extension == "xlsx" else f"to_{extension}"
    getattr(pd.concat([FRAME, extra]), writer)(path, index=False)
    expected = mp.fit(mp.Regression("y ~ ."), FRAME).evidence().log
    for source in (mp.read(path, na=["?", -999]), mp.stream(path, block_rows=2, na=["?", -999])):
        assert mp.fit(mp.Regression("y ~ ."), source, missing="drop").evidence().log == pytest.approx(expected)


def test_columns_kept_as_text(write_csv):
    path = write_csv("zip,y\n01002,1\n10001,2\n")
    assert mp.read(path, text="zip")["zip"].tolist() == ["01002", "10001"]
    with pytest.raises(mp.DataError, match="Did you mean 'zip'"):
        mp.read(path, text="zap")


@pytest.mark.parametrize("options", [{"sep": ";;"}, {"na": {"x": 1}}, {"encoding": "x"}, {"decimal": "5"}])
def test_invalid_option_error_names_option(write_csv, options):
    with pytest.raises(mp.DataError, match=next(iter(options))):
        mp.read(write_csv(CLEAN_CSV), **options)


def test_sheet_is_selected_by_visibility_and_model_columns(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as writer:
        pd.DataFrame({"About": ["Collected in spring."]}).to_excel(writer, sheet_name="Read me", index=False)
        FRAME[:3].to_excel(writer, sheet_name="draft", index=False)
        FRAME.to_excel(writer, sheet_name="data", index=False, startrow=2)
        writer.sheets["draft"].sheet_state, writer.sheets["data"]["A1"] = "hidden", "Trial 7"
    assert_same_fit(path)
    pd.testing.assert_frame_equal(mp.read(path), FRAME)
    assert len(mp.read(path, sheet="draft")) == 3
    with pd.ExcelWriter(path, mode="a") as writer:
        pd.DataFrame({"g": ["a", "None"], "area": [3, 4]}).to_excel(writer, sheet_name="fields", index=False)
    model = mp.Regression("y ~ x + g")
    fit = mp.fit(model, path)
    assert fit.summary().equals(mp.fit(model, FRAME).summary())
    assert fit.predict(path).mean == pytest.approx(fit.predict().mean)
    assert mp.search("y ~ x + g", path).inclusion.equals(mp.search("y ~ x + g", FRAME).inclusion)
    for ambiguous in (lambda: mp.read(path), lambda: mp.fit(mp.Regression("y ~ ."), path)):
        with pytest.raises(mp.DataError, match="sheet="):
            ambiguous()


def test_stale_sheet_dimensions_are_ignored(tmp_path):
    FRAME.to_excel(tmp_path / "good.xlsx", index=False)
    with ZipFile(tmp_path / "good.xlsx") as good, ZipFile(tmp_path / "stale.xlsx", "w") as stale:
        for name in good.namelist():
            stale.writestr(name, good.read(name).replace(b'ref="A1:C6"', b'ref="A1:B3"'))
    assert_same_fit(tmp_path / "stale.xlsx")


def test_series_in_a_dict_are_paired_by_index():
    assert_same_fit({"x": FRAME.x, "g": FRAME.g[::-1], "y": FRAME[["y"]].sort_values("y", ascending=False)})
    for misaligned in ({"y": FRAME.y.set_axis(range(1, 6))}, {"y": FRAME.y[::-1], "g": list(FRAME.g)}):
        with pytest.raises(mp.DataError, match="'x' and 'y' have different indexes"):
            mp.fit(mp.Regression("y ~ x"), {"x": FRAME.x} | misaligned)


def test_ambiguous_point_in_semicolon_file_is_rejected(tmp_path):
    (path := tmp_path / "holders.csv").write_text("holders;claims\n197;38\n1.680;156\n")
    with pytest.raises(mp.DataError, match=r"1\.680.*thousands="):
        mp.read(path)
    assert mp.read(path, thousands=".").holders.tolist() == [197, 1680]
    assert mp.read(path, decimal=".").holders.tolist() == [197, 1.68]
    path.write_text("holders;share\n197;0.5\n1.680;0.25\n")
    assert mp.read(path).holders.tolist() == [197, 1.68]


@pytest.mark.parametrize("extension", ["xls", "xlsb", "ods"])
def test_other_workbook_formats_match_frame(extension):
    path = Path(__file__).with_name("workbooks") / f"rows.{extension}"
    pd.testing.assert_frame_equal(mp.read(path), FRAME.assign(count=[3, None, -7, 0, 12]))
    with pytest.raises(mp.DataError, match="'count' at line 3"):
        mp.fit(mp.Regression("y ~ count"), path)


@pytest.mark.parametrize(("extension", "codec"), [("gz", "gzip"), ("bz2", "bz2"), ("zst", "zstd")])
def test_compressed_text_is_read_and_streamed(tmp_path, extension, codec):
    with pa.output_stream(path := tmp_path / f"rows.csv.{extension}", compression=codec) as file:
        file.write(CLEAN_CSV.encode())
    assert_same_fit(path)
    assert_same_fit(mp.stream(path, block_rows=2))
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(mp.DataError, match=f"{path.name} cannot be read"):
        mp.read(path)
