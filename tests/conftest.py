import os

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores

import pytest
import torch
from hypothesis import settings

os.environ["KERAS_BACKEND"] = "torch"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are first imported

settings.register_profile("seeded", derandomize=True, max_examples=15, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def use_temporary_cache(tmp_path_factory):
    os.environ["DBREFOCUS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def run_cli(monkeypatch):
    """Return a function that runs a command in this process, and returns its exit code or error."""
    pytest.importorskip("hdf5plugin")  # a bare checkout on a GPU machine may lack it
    from dbrefocus.cli import main

    def run_command(*arguments):
        monkeypatch.setattr("sys.argv", ["dbrefocus", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            main()
        return raised.value.code

    return run_command


@pytest.fixture
def draw_image(run_cli, tmp_path, monkeypatch):
    """Return a function that runs `image` on a file, and returns x, z (mm) and the dB panels."""
    saved = []

    def record_panels(path, grid, panels_db, range_db):
        saved[:] = 1e3 * grid.x_m, 1e3 * grid.z_m, *panels_db.values()
        path.touch()

    def draw_file(path):
        assert run_cli("image", path, "-o", tmp_path / "out.png", "--force") == 0
        return tuple(saved)

    monkeypatch.setattr("dbrefocus.cli.image.save_panels", record_panels)
    return draw_file
