import pytest

from tests.logs import tables
from tfa_ppo._logs import row_order, table_files


@pytest.fixture
def read_text(tmp_path):
    """Returns a function that reads its first argument as the file `log.csv`."""

    def read(text, spec=tables.SCALAR_SPEC, columns=None, **options):
        (tmp_path / "log.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return tables.read_log(tmp_path / "log.csv", spec, columns, **options)

    return read


@pytest.fixture(params=["one_batch", "small_batches"])
def batch_sizes(request, monkeypatch):
    """Runs a test with the default batches, and with one row in each."""
    if request.param == "small_batches":
        monkeypatch.setattr(table_files, "_BATCH_VALUES", 1)
        monkeypatch.setattr(row_order, "_SORTED_CHUNK_BYTES", 1)
