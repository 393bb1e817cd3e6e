"""Input past a stated limit is refused before it takes the memory that it asks for."""

import gzip
import json
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.io
from test_binary_files import Call, parquet, serialize
from test_readers import read

import hyperrec_kernels as hk
from hyperrec_kernels._core import host_memory, native
from hyperrec_kernels.cli import main
from hyperrec_kernels.data import DataError, Dataset, read_graph
from hyperrec_kernels.data.readers.limits import MAX_ID_BYTES, MAX_LINE_BYTES
from hyperrec_kernels.ops.motif import copurchases

SHARED_LIST = list(range(5000))
requires_lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")


def save_zeros(save, **options):
    return serialize(save, {"a": np.zeros((2**24, 2), np.uint8)}, **options)


def write_constant_parquet(file):
    zeros = np.zeros(2**23, np.int8)
    pd.DataFrame({"user": zeros, "item": zeros}).to_parquet(file, row_group_size=2**23)


EXPANDING_FILES = {
    "gzip": lambda: gzip.compress(b"1,2\n" * 2**18) * 5000,
    "pickled shared list": lambda: pickle.dumps(dict.fromkeys(range(5000), SHARED_LIST)),
    "pickled shared array": lambda: pickle.dumps([np.arange(50_000)] * 5000),
    "pickled shared text": lambda: pickle.dumps({0: ["x" * 4000] * 50_000}),
    "pickled copies": lambda: pickle.dumps([Call(set, SHARED_LIST) for _ in range(5000)]),
    "npz": lambda: save_zeros(lambda file, arrays: np.savez_compressed(file, **arrays)),
    "MATLAB": lambda: save_zeros(scipy.io.savemat, do_compression=True),
    "Parquet": lambda: serialize(write_constant_parquet),
}


@pytest.mark.parametrize("create_content", EXPANDING_FILES.values(), ids=EXPANDING_FILES)
def test_excessive_expansion_is_refused_early(tmp_path, create_content):
    content = create_content()
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="more than 100 times its size plus 16 MiB"):
            read(tmp_path, content)
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()


def test_the_length_of_an_id_is_limited(tmp_path):
    longest = "x" * MAX_ID_BYTES
    assert read(tmp_path, f"user,item\n1,{longest}\n")[0] == [("1", longest)]
    message = "the item id has 4,097 bytes, and the limit is 4,096"
    for content in (
        f"user,item\n1,{longest}x\n",
        f"1,{longest}x\n",
        parquet(user=[1], item=[longest + "x"]),
        pickle.dumps({1: [longest + "x"]}),
    ):
        with pytest.raises(DataError, match=message):
            read(tmp_path, content)
    with pytest.raises(DataError, match=message):
        Dataset.from_frame(pd.DataFrame({"user": [1], "item": [longest + "x"]}))
    with pytest.raises(DataError, match="line 1: the user id has 200,000 bytes"):
        read(tmp_path, "x" * 200_000 + ",1\n")
    huge = "x" * (MAX_LINE_BYTES + 1)
    for content in (pickle.dumps({huge: [1]}), parquet(user=[huge], item=[1])):
        with pytest.raises(DataError, match="an id may have 4,096 bytes"):
            read(tmp_path, content)
    with pytest.raises(DataError, match="line 2: is longer than the limit of 16 MiB"):
        read(tmp_path, b"user,item\n1," + b"x" * MAX_LINE_BYTES)


def test_a_matlab_file_that_crashes_scipy_is_refused(tmp_path):
    content = bytearray(serialize(scipy.io.savemat, {"a": np.ones((9, 2))}))
    content[176] = 0  # the element type of the values, which SciPy uses as an unchecked index
    with pytest.raises(DataError, match="cannot be read as a MATLAB file"):
        read(tmp_path, bytes(content))


def run_with_import_log(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "hyperrec_kernels", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@requires_lazy_imports
def test_the_data_command_does_not_import_torch(tmp_path):
    (tmp_path / "data").write_text("1,2\n")
    process = run_with_import_log("data", tmp_path / "data")
    assert process.returncode == 0
    assert " pyarrow." in process.stderr
    assert " torch." not in process.stderr


@requires_lazy_imports
def test_the_motifs_command_refuses_a_file_before_importing_torch_or_scipy(tmp_path):
    (tmp_path / "links").write_bytes(parquet(source=["x" * (MAX_LINE_BYTES + 1)], target=[1]))
    process = run_with_import_log("motifs", "--social", tmp_path / "links")
    assert process.returncode == 1
    assert "an id may have 4,096 bytes" in process.stderr
    assert " torch." not in process.stderr
    assert " scipy." not in process.stderr


@requires_lazy_imports
@pytest.mark.parametrize("command", ["train", "tune"])
def test_a_model_command_refuses_a_file_before_importing_torch(tmp_path, command):
    (tmp_path / "data").write_text("user,item,plays\n1,2,-3\n")
    flags = ["--data", tmp_path / "data", "--lr", "0.1", "--no-refit", "--weight-column=plays"]
    process = run_with_import_log(command, "sht", *flags)
    assert process.returncode == 1
    assert "line 2: the weight -3 is negative" in process.stderr
    assert " torch." not in process.stderr


@pytest.mark.parametrize("flag", ["--min-shared", "--max-item-degree"])
@pytest.mark.parametrize("count", [0, 2**31])
def test_the_motifs_command_refuses_a_count_out_of_range(flag, count, capsys):
    assert main(["motifs", "--social=links", f"{flag}={count}"]) == 1
    assert f"{flag} must be between 1 and 2^31 - 1, got {count}" in capsys.readouterr().err


@pytest.fixture
def shared_item_graph(tmp_path, monkeypatch):
    """300 users in a chain of links. All have one item, and a third of them each of three more."""
    monkeypatch.chdir(tmp_path)
    rows = (f"{user},{item}\n" for user in range(300) for item in (3, user % 3))
    (tmp_path / "data").write_text("".join(rows))
    (tmp_path / "links").write_text("".join(f"{user},{user + 3}\n" for user in range(297)))
    return read_graph("links", "data")


@pytest.mark.parametrize("settings", [{}, {"min_shared": 2}, {"max_item_degree": 100}], ids=str)
def test_the_motifs_command_counts_m10_in_blocks(shared_item_graph, settings, monkeypatch, capsys):
    graph, allocated_sizes, allocate = shared_item_graph, [], native.new_empty
    values = hk.motif_adjacency(graph.social, graph.interactions, **settings)["M10"].values()

    def record_allocation(*arguments):
        allocated_sizes.append((tensor := allocate(*arguments)).numel())
        return tensor

    monkeypatch.setattr(copurchases, "_BLOCK_ENTRIES", 1000)
    monkeypatch.setattr(native, "new_empty", record_allocation)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert main(["motifs", "--social=links", "--data=data", "--json", *flags]) == 0
    totals = json.loads(capsys.readouterr().out)["M10"]
    assert (totals["sum"], totals["entries"]) == (values.sum(), len(values))
    assert max(allocated_sizes) < len(values) // 5


def test_the_motifs_command_advises_its_own_flags(shared_item_graph, monkeypatch, capsys):
    monkeypatch.setattr(copurchases, "MAX_COUNTED_ENTRIES", 50_000)
    command = ["motifs", "--social=links", "--data=data"]
    assert main(command) == 1
    message = capsys.readouterr().err
    assert "the limit is 50,000" in message
    for flag, value in (("--min-shared", "2"), ("--max-item-degree", "100"), ("--motifs", "M9")):
        assert flag in message
        assert main([*command, flag, value]) == 0


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 2**20}),
        ("0::/pod/job", {"pod/memory.max": 2**20, "pod/job/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/id\n0::/", {"memory/memory.limit_in_bytes": 2**20}),
    ],
)
def test_m10_honours_the_cgroup_limit(shared_item_graph, tmp_path, monkeypatch, membership, limits):
    monkeypatch.setattr(host_memory, "_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "_CGROUP_ROOT", tmp_path)
    matrices = shared_item_graph.social, shared_item_graph.interactions
    assert len(hk.motif_adjacency(*matrices)["M10"].values()) == 300 * 299 - 2 * 297
    for path, content in {"cgroup": membership, **limits}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")
    assert host_memory.get_memory_limit() == 2**20
    with pytest.raises(ValueError, match="more than half of the memory available on cpu"):
        hk.motif_adjacency(*matrices)
