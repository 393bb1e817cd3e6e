"""Downloads, against a server on loopback, and the commands that read data."""

import hashlib
import http.server
import json
import threading
import types
import zipfile

import numpy as np
import pytest
from test_binary_files import serialize

from hyperrec_kernels import datasets
from hyperrec_kernels.cli import main
from hyperrec_kernels.data import DataError, read_graph
from hyperrec_kernels.data.registry import REGISTRY

RATINGS = "".join(f"{n % 5} {n} {n % 4 + 1}\n" for n in range(40)).encode()
TRUST = b"0 1\n1 2\n2 0\n"


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Serves `files` by path, short by `missing` bytes, and lists the `requests`.

    Each of `faults` replaces one response: an HTTP status, "disconnect" or "stall".
    """
    state = types.SimpleNamespace(files={}, requests=[], missing=0, faults=[])
    monkeypatch.setattr(datasets, "_RETRY_DELAY_SECONDS", (0, 0, 0))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            if state.faults:
                if (fault := state.faults.pop(0)) == "stall":
                    self.rfile.read()  # returns when the client closes the connection
                return self.send_error(fault) if isinstance(fault, int) else None
            if (content := state.files.get(self.path)) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) - state.missing])

        def log_message(self, *_):
            pass

    monkeypatch.chdir(tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        monkeypatch.setenv("HYPERREC_MIRROR", f"http://127.0.0.1:{httpd.server_port}/")
        monkeypatch.setenv("HYPERREC_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        yield state
        httpd.shutdown()


@pytest.fixture
def publish(server, monkeypatch):
    """Serve test files at a set's URLs, and put their checksums in its registry entry."""

    def publish(name, **contents):
        entry, files = REGISTRY[name], {}
        for part, file in entry.files.items():
            server.files[f"/{entry.origin}/{file.path}"] = contents[part]
            files[part] = file._replace(sha256=hashlib.sha256(contents[part]).hexdigest())
        monkeypatch.setitem(REGISTRY, name, entry._replace(files=files))

    publish("filmtrust", path=RATINGS, social=TRUST)
    return publish


def test_a_set_is_downloaded_once_and_credited_every_time(publish, server, capsys):
    for options, total in (({}, 40), ({"min_rating": 3}, 20)):
        data = datasets.load("filmtrust", **options)
        assert sum(len(part.values()) for part in (data.train, data.valid, data.test)) == total
        assert len(data.social.values()) == 3
        assert len(server.requests) == 2
        assert "Guo, Zhang and Yorke-Smith" in capsys.readouterr().err


def test_a_mirror_may_be_a_directory_and_the_cache_follows_the_umask(
    publish, server, tmp_path, monkeypatch
):
    for remote_path, content in server.files.items():
        file = tmp_path / f"mirror{remote_path}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    monkeypatch.setenv("HYPERREC_MIRROR", (tmp_path / "mirror").as_uri())
    path = datasets.fetch("filmtrust")["path"]
    assert (path.read_bytes(), path.stat().st_mode) == (RATINGS, file.stat().st_mode)
    assert not server.requests


def test_a_damaged_cache_is_replaced(publish, server):
    path = datasets.fetch("filmtrust")["path"]
    path.write_bytes(RATINGS[:-6])
    assert datasets.fetch("filmtrust")["path"].read_bytes() == RATINGS
    assert len(server.requests) == 3


@pytest.mark.parametrize("message", ["SHA256 hash", "cut off", "404"])
def test_a_bad_download_is_refused_and_leaves_nothing(publish, server, tmp_path, message):
    if message == "cut off":
        server.missing = 6
    else:
        server.files = dict.fromkeys(server.files, TRUST if message == "SHA256 hash" else None)
    with pytest.raises(DataError, match=rf"ratings\.txt: .*{message}.*save that file as"):
        datasets.load("filmtrust")
    assert not list(tmp_path.rglob("*.*"))


def test_transient_failures_are_retried(publish, server):
    server.faults = [503, "disconnect", 429]
    assert datasets.fetch("filmtrust")["path"].read_bytes() == RATINGS
    assert len(server.requests) == 3 + 2


@pytest.mark.parametrize(
    ("faults", "limits", "message", "request_count"),
    [
        ([500] * 9, {}, "500", 4),
        ([403] * 9, {}, "403", 1),
        (["stall"], {"_READ_TIMEOUT_SECONDS": 0.05, "_RETRY_DELAY_SECONDS": ()}, "timed out", None),
        ([], {"_TOTAL_TIMEOUT_SECONDS": -1}, "timed out after", 4),
        ([], {"_MAX_BYTES": 10}, "limit of 10 bytes", 1),
    ],
)
def test_a_download_ends_at_its_limits(
    publish, server, monkeypatch, faults, limits, message, request_count
):
    server.faults = list(faults)
    for name, value in limits.items():
        monkeypatch.setattr(datasets, name, value)
    with pytest.raises(DataError, match=f"the download failed .*{message}"):
        datasets.fetch("filmtrust")
    assert request_count in (None, len(server.requests))


def test_a_zip_gives_its_members(publish, server):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("directory/train.txt", "0 0 1 2 3 4\n1 0 1 5\n2 2 3 4 5\n")
            archive.writestr("directory/test.txt", "1 2 3\n2 0 1\n")

    content = serialize(write)
    publish("gowalla", path=content, test=content)
    datasets.fetch("gowalla")["test"].write_text("1 2\n")
    assert len(datasets.load("gowalla").test.values()) == 4
    assert len(server.requests) == 1


def test_lists_pickled_in_npy_files(publish):
    train, test, links = {0: set(range(9)), 1: {1, 2}}, {1: [3]}, {0: [1], 1: [0]}
    files = {"path": train, "test": test, "social": links}
    publish("yelp-social", **{part: serialize(np.save, lists) for part, lists in files.items()})
    expected = "Dataset(users=2, items=9, train=10, valid=1, test=1, links=2)"
    assert repr(datasets.load("yelp-social")) == expected


def test_names_that_cannot_be_loaded(server):
    with pytest.raises(DataError, match="there are filmtrust, "):
        datasets.load("filmtrusts")
    with pytest.raises(DataError, match="links and no interactions"):
        datasets.load("wiki-vote")
    assert not server.requests


@pytest.mark.parametrize(
    "name", [n for n in datasets.names() if n not in ("gowalla", "yelp-social")]
)
def test_the_registry_matches_the_published_files(real_data, server, name):
    entry = REGISTRY[name]
    directory = real_data / (name if "path" in entry.files else "graphs")
    for file in entry.files.values():
        content = (directory / file.path.rpartition("/")[2]).read_bytes()
        server.files[f"/{entry.origin}/{file.path}"] = content
    if "path" in entry.files:
        assert datasets.load(name).num_users > 1000
    else:
        assert len(read_graph(datasets.fetch(name)["social"]).user_ids) > 1000


@pytest.fixture
def report(capsys):
    def report(command):
        assert main([*command.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return report


def test_commands_take_a_name_unless_a_file_has_it(publish, report, tmp_path):
    assert report("data filmtrust --undirected")["links"] == 6
    assert report("motifs --social filmtrust --data filmtrust")["M1"]["instances"] == 1
    assert report("motifs --social filmtrust --undirected")["M4"]["instances"] == 1
    (tmp_path / "filmtrust").write_text("1 2\n")
    assert report("data filmtrust")["interactions"] == 1


def test_the_data_command_counts_what_was_dropped(report, tmp_path, capsys):
    (tmp_path / "main").write_bytes(RATINGS + b"3 3 4\n9 3 1\n")
    (tmp_path / "trust").write_bytes(TRUST + b"0 1\n0 1\n4 4\n0 7\n7 1\n2 7\n")
    (tmp_path / "test").write_text("0 3\n3 3\n")
    command = "data main --social trust --test test --min-rating 2 --drop-social-only"
    found = report(command)
    notes = found.pop("notes")
    assert found.pop("dropped") == {
        "below_min_rating": 11,
        "duplicates": 1,
        "social_only_users": 1,
        "social_only_links": 3,
        "self_links": 1,
        "duplicate_links": 2,
        "also_in_training": 1,
    }
    sizes = {"train": 27, "valid": 3, "test": 1}
    assert found == {"users": 5, "items": 30, "interactions": 31, "links": 3, **sizes}
    main(command.split())
    lines = capsys.readouterr().out.splitlines()
    assert [line.split() for line in lines[:7]] == [[k, str(n)] for k, n in found.items()]
    assert lines[7:] == [f"note: {note}" for note in notes]


def test_the_data_command_shows_a_file_too_small_to_split(report, tmp_path):
    (tmp_path / "main").write_bytes(TRUST)
    found = report("data main")
    assert found["interactions"] == 3
    assert "cannot be split" in found["notes"][-1]
