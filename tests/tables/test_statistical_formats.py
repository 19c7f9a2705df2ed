"""SPSS, Stata, SAS and R files keep their labels, missing codes and dates."""

from datetime import date

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import rdata
from pytest import approx
from rdata.conversion import ConverterFromPythonToR, convert_python_to_r_data, convert_python_to_r_object
from rdata.conversion.to_r import build_r_list
from rdata.unparser import unparse_file

import mmlppl as mp

FRAME = pd.DataFrame({"X": [1.5, 2.5, 4, 4.5, 6], "G": list("ababa"), "Y": [2.0, 4.5, 5, 9.5, 8]})
RATINGS = {1: "poor", 2: "fair", 10: "good", 99: "refused"}
WRITERS = {
    "sav": pyreadstat.write_sav,
    "zsav": lambda frame, path: pyreadstat.write_sav(frame, path, compress=True),
    "por": pyreadstat.write_por,
    "dta": pyreadstat.write_dta,
    "sas7bdat": pyreadstat.write_sas7bdat,
    "xpt": pyreadstat.write_xport,
    "rds": lambda frame, path: rdata.write_rds(path, frame.astype({"G": object})),
    "RData": lambda frame, path: rdata.write_rda(path, {"rows": frame.astype({"G": object}), "other": np.ones(2)}),
}


@pytest.mark.parametrize("extension", WRITERS)
def test_every_route_gives_the_fit_of_the_frame(tmp_path, extension):
    WRITERS[extension](FRAME, path := tmp_path / f"rows.{extension}")
    model = mp.Regression("Y ~ X + G", mp.Gaussian(sd=3), noise=1)
    expected = mp.fit(model, FRAME).predict().mean
    assert mp.read(path).to_dict("list") == FRAME.to_dict("list")
    for source in (path, mp.stream(path, block_rows=2), tmp_path):
        assert mp.fit(model, source).predict(path).mean == approx(expected)


@pytest.mark.parametrize("extension", WRITERS)
def test_corrupt_file_error_names_file(tmp_path, extension):
    FRAME.to_csv(path := tmp_path / f"rows.{extension}")
    with pytest.raises(mp.DataError, match=f"{path.name} cannot be read"):
        mp.read(path)


@pytest.mark.parametrize("extension", ["sav", "dta"])
def test_labels_missing_codes_and_dates(tmp_path, extension):
    code, options = (99, {"missing_ranges": {"g": [99]}})
    if extension == "dta":
        code, options = "a", {"missing_user_values": {"g": ["a"]}}
    frame = pd.DataFrame({"g": [10, 1, code, 2], "day": [date(2021, 3, 4)] * 4, "note": ["x", "", "y", "z"]})
    WRITERS[extension](frame, path := tmp_path / f"rows.{extension}", variable_value_labels={"g": RATINGS}, **options)
    actual = mp.read(path)
    assert actual["g"].dtype == pd.CategoricalDtype(["poor", "fair", "good"], ordered=True)
    assert actual["g"].cat.codes.tolist() == [2, 0, -1, 1]
    assert actual["day"][0] == pd.Timestamp("2021-03-04")
    assert actual["note"].isna().tolist() == [False, True, False, False]
    assert mp.read(path, value_labels=False)["g"].dropna().tolist() == [10, 1, 2]
    with pytest.raises(mp.DataError, match="g holds the categories.*ordinal.*value_labels=False"):
        mp.fit(mp.Regression("g ~ 1"), path, missing="drop")


def test_indicators_and_partly_labelled_columns_stay_numeric(tmp_path):
    frame = pd.DataFrame({"age": [31, 99, 45, 60], "scale": [1, 2, 3, 4], "died": [0, 1, 1, 0]})
    labels = {"age": {99: "refused"}, "scale": {1: "low", 4: "high"}, "died": {0: "no", 1: "dead"}}
    pyreadstat.write_sav(frame, path := tmp_path / "rows.sav", variable_value_labels=labels)
    with pytest.warns(UserWarning, match=r"numbers: 99 \('refused'\) in 'age'\. .*na="):
        assert mp.read(path).to_dict("list") == frame.to_dict("list")
    for code in (99, "refused"):
        actual = mp.read(path, na=code, text="died")
        assert actual["age"].dropna().tolist() == [31, 45, 60]
        assert list(actual["died"].cat.categories) == ["no", "dead"]


def test_r_factor_keeps_its_level_order(tmp_path):
    factor = pd.Categorical(["high", "low", None], ["low", "mid", "high"])
    rdata.write_rds(path := tmp_path / "rows.rds", pd.DataFrame({"g": factor}))
    actual = mp.read(path)["g"]
    assert list(actual.cat.categories) == ["low", "mid", "high"]
    assert actual.cat.codes.tolist() == [2, 0, -1]


def test_r_dates_and_haven_labels(tmp_path):
    def set_attributes(node, **attributes):
        values = {name: convert_python_to_r_object(np.array(value)) for name, value in attributes.items()}
        node.attributes = build_r_list(
            [(ConverterFromPythonToR().convert_to_r_sym(name), value) for name, value in values.items()]
        )
        node.info.attributes, node.info.object = True, "class" in attributes
        return values

    frame = pd.DataFrame({"day": [18690.0, np.nan, 0], "time": [3600.0, 0, 0], "g": [2.0, 9, 1]})
    r_data = convert_python_to_r_data(frame)
    day, time, labelled = r_data.object.value
    set_attributes(day, **{"class": ["Date"]})
    set_attributes(time, tzone=["Asia/Tokyo"], **{"class": ["POSIXct", "POSIXt"]})
    attributes = set_attributes(labelled, labels=[1.0, 2.0], na_values=[9.0], **{"class": ["haven_labelled"]})
    set_attributes(attributes["labels"], names=["low", "high"])
    unparse_file(path := tmp_path / "rows.rds", r_data)
    actual = mp.read(path)
    assert actual["day"].dropna().tolist() == [pd.Timestamp("2021-03-04"), pd.Timestamp("1970-01-01")]
    assert str(actual["time"][0]) == "1970-01-01 10:00:00+09:00"
    assert list(actual["g"].cat.categories) == ["low", "high"]
    assert actual["g"].cat.codes.tolist() == [1, -1, 0]


def test_workspace_with_several_data_frames_requires_sheet(tmp_path):
    rdata.write_rda(path := tmp_path / "all.rda", {"first": FRAME[["X"]], "second": FRAME[["Y"]]})
    with pytest.raises(mp.DataError, match="'first', 'second'.*sheet="):
        mp.read(path)
    assert list(mp.read(path, sheet="second")) == list(mp.read(path, sheet=1)) == ["Y"]
    with pytest.raises(mp.DataError, match="Did you mean 'second'"):
        mp.read(path, sheet="secnd")
    rdata.write_rda(path, {"vector": np.ones(2)})
    with pytest.raises(mp.DataError, match="no data frame.*as.data.frame"):
        mp.read(path)
