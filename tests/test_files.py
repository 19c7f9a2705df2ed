"""Writing a file never loses computed results or existing files."""

import io
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import xarray as xr

import mmlppl as mp
from mmlppl.presentation.cli import main

WRITERS = [("save", "fit.nc"), ("report", "fit.html"), ("export", "fit.csv")]


@pytest.fixture
def fit(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data.to_csv("data.csv", index=False)
    return mp.fit(mp.Regression("y ~ 1"), data)


@pytest.mark.parametrize(("method", "name"), WRITERS)
def test_overwriting_keeps_the_mode_and_the_link_and_respects_read_only(fit, tmp_path, method, name):
    write, path, link = getattr(fit, method), tmp_path / name, tmp_path / f"link-{name}"
    path.touch()
    write(path)
    path.chmod(0o640)
    link.symlink_to(path)
    write(link)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640 and link.is_symlink()
    path.chmod(0o444)
    with pytest.raises(mp.DataError, match="read-only"):
        write(path)


@pytest.mark.parametrize(("method", "name"), WRITERS)
def test_a_pipe_is_not_replaced(fit, tmp_path, method, name):
    os.mkfifo(name)
    with pytest.raises(mp.DataError, match="ordinary file"):
        getattr(fit, method)(name)
    assert (tmp_path / name).is_fifo()


def test_file_of_other_type_is_not_replaced(fit, tmp_path):
    xr.Dataset({"rain": ("day", [1.0, 2.0])}).to_netcdf("weather.nc", engine="h5netcdf")
    (tmp_path / "index.html").write_text("<!doctype html><p>Notes on mmlppl 0.1</p>")
    fit.save("fit.nc")
    fit.report("fit.html")
    original_content = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for write, output_name in ((fit.save, "fit.nc"), (fit.report, "fit.html")):
        for path in set(original_content) - {tmp_path / output_name}:
            with pytest.raises(mp.DataError, match="exists and is not"):
                write(path)
    assert main(["fit", "data.csv", "y ~ x", "--save", "weather.nc"]) == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_content


def test_sigint_during_save_raises_and_preserves_existing_file(fit, data, tmp_path, monkeypatch):
    ThreadPoolExecutor(1).submit(fit.save, "fit.nc").result()  # a non-main thread cannot set signal handlers
    original_content, to_netcdf = (tmp_path / "fit.nc").read_bytes(), xr.DataTree.to_netcdf

    class Finalised:
        def __del__(self):  # Python ignores what is raised here, as it does in h5py's finalisers
            signal.raise_signal(signal.SIGINT)

    def interrupted_to_netcdf(*arguments, **options):
        Finalised()
        return to_netcdf(*arguments, **options)

    monkeypatch.setattr(xr.DataTree, "to_netcdf", interrupted_to_netcdf)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        mp.fit(mp.Regression("y ~ x"), data).save("fit.nc")
    assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler
    assert (tmp_path / "fit.nc").read_bytes() == original_content and sorted(os.listdir()) == ["data.csv", "fit.nc"]


def run_fit_command(*arguments, **options):
    argv = [sys.executable, "-m", "mmlppl", "fit", "data.csv", "y ~ x", *arguments]
    return subprocess.run(argv, stderr=subprocess.PIPE, text=True, **options)


def test_full_disk_fails_only_oversized_output(fit, tmp_path):
    resource = pytest.importorskip("resource")
    fit.save("fit.nc")
    original_content = (tmp_path / "fit.nc").read_bytes()
    limit_file_size = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    process = run_fit_command(
        "--save", "fit.nc", "--export", "fit.csv", stdout=subprocess.PIPE, preexec_fn=limit_file_size
    )
    assert process.returncode == 2 and "Cannot write 'fit.nc'" in process.stderr and "Intercept" in process.stdout
    assert (tmp_path / "fit.nc").read_bytes() == original_content and sorted(os.listdir()) == [
        "data.csv",
        "fit.csv",
        "fit.nc",
    ]


def test_closed_stdout_pipe_does_not_prevent_save(fit):
    reader, writer = os.pipe()
    os.close(reader)
    process = run_fit_command("--save", "fit.nc", stdout=writer)
    os.close(writer)
    assert (process.returncode, process.stderr) == (0, "") and mp.load("fit.nc").model.formula == "y ~ x"


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_unencodable_characters_are_transliterated(data, monkeypatch, encoding):
    model = mp.Regression("y ~ 体重", prior=mp.Gaussian(sd=1), noise=1.0)
    estimate = mp.map_estimate(model, data.rename(columns={"x": "体重"}))
    assert "λ" in repr(estimate)
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), encoding))
    print(estimate, flush=True)
    assert b"lambda = 1" in console.buffer.getvalue() and rb"\u4f53" in console.buffer.getvalue()
