"""Against an S3-compatible server on loopback, which can be told to fail."""

import logging
import multiprocessing
import sys
import threading
import urllib.request
from unittest import mock

import aiohttp
import fsspec
import numpy as np
import pytest
from botocore.exceptions import NoCredentialsError
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from selfsup.data.batches.training import load_training_images
from selfsup.data.opening import open_images, open_splits
from selfsup.data.settings import DataSettings
from selfsup.data.store import remote
from selfsup.data.store.cache import cached
from selfsup.errors import SelfsupError
from tests.data.pictures import class_names, encoded, loaded, picture, write_tar
from tests.data.test_parquet import NAMES, write_parquet
from tests.data.test_tars import samples


class Server:
    """`faults` are met by the next requests in turn: a status, 'cut', or None for no fault."""

    def __init__(self):
        self.app = DomainDispatcherApplication(create_backend_app)
        self.faults, self.down, self.downloads = [], False, 0

    def __call__(self, environ, start_response):
        is_get = environ["REQUEST_METHOD"] == "GET" and not environ["QUERY_STRING"]
        fault = "503 Slow Down" if self.down else self.faults.pop(0) if self.faults else None
        if fault not in (None, "cut"):
            start_response(fault, [("Content-Length", "0")])
            return []
        self.downloads += is_get
        body = b"".join(self.app(environ, start_response))
        return [body[: len(body) // 2] if fault == "cut" else body]

    def put(self, name, data):
        headers = {"x-amz-acl": "public-read", "Content-Type": "application/octet-stream"}
        request = urllib.request.Request(f"{self.url}/{name}", data, headers, method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server, files = Server(), tmp_path_factory.mktemp("bucket")
    http = make_server("127.0.0.1", 0, server, threaded=True)
    server.url = f"http://127.0.0.1:{http.server_port}"
    threading.Thread(target=http.serve_forever, daemon=True).start()
    server.put("sets", b"")
    for name, numbers in (("train-0", range(4)), ("train-1", range(4, 8)), ("val-0", [9])):
        server.put(f"sets/tars/{name}.tar", write_tar(files / "a", samples(numbers)).read_bytes())
        server.put(f"sets/hub/{name}.parquet", write_parquet(files / "a", numbers).read_bytes())
    for n in range(8):
        server.put(f"sets/lists/images/{n}.png", encoded(picture(n)))
    server.put("sets/lists/train.txt", b"".join(b"%d.png %d\n" % (n, n % 2) for n in range(8)))
    server.put("sets/lists/val.csv", b"id,label\n8,1\n99,0\n")
    server.put("sets/lists/images/8.png", encoded(picture(8)))
    yield server
    http.shutdown()


@pytest.fixture
def server(running, tmp_path, monkeypatch):
    for name, value in dict(
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=tmp_path / "none",
        AWS_SHARED_CREDENTIALS_FILE=tmp_path / "none",
        NO_PROXY="127.0.0.1",
        SELFSUP_CACHE=tmp_path / "cache",
        SELFSUP_RETRIES=3,
    ).items():
        monkeypatch.setenv(name, str(value))
    # With the libraries' own retries off, only ours can get past a fault.
    once = {"retries": {"total_max_attempts": 1}, "region_name": "us-east-1"}
    options = dict(endpoint_url=running.url, key="dummy", secret="dummy", config_kwargs=once)
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setattr(remote, "_FIRST_WAIT", 0)
    running.faults, running.down, running.downloads = [], False, 0
    return running


PICTURES = [picture(n) for n in range(8)]


@pytest.mark.parametrize("cache_mb", ["100", "0"])
@pytest.mark.parametrize(
    ("folder", "labels"), [("tars", ["0", "5"]), ("hub/", NAMES[:2]), ("lists", ["0", "1"])]
)
def test_a_set_reads_as_it_does_from_disk(server, monkeypatch, folder, labels, cache_mb):
    monkeypatch.setenv("SELFSUP_CACHE_MB", cache_mb)
    splits = open_splits(DataSettings(source=f"s3://sets/{folder}"))
    assert np.array_equal(loaded(splits.train, range(7, -1, -1)), PICTURES[::-1])
    assert class_names(splits.bank)[:2] == labels and splits.query_split == "val"
    assert splits.train.path(0).startswith(f"s3://sets/{folder}")


@pytest.mark.parametrize(
    "name", ["tars/train-{0..1}.tar", "tars/train-*.tar", "hub/train-?.parquet", "lists/train.txt"]
)
def test_faults_that_pass_are_outlasted_and_the_cache_outlasts_the_server(server, name):
    server.faults = ["503 Slow Down", None, "500 Oops", None, None, "cut", None, None, "cut"] * 3
    images = open_images(f"s3://sets/{name}")
    assert np.array_equal(loaded(images, range(8)), PICTURES)
    server.faults, server.downloads = [], 0
    again = open_images(f"s3://sets/{name}")
    assert np.array_equal(loaded(again, range(8)), PICTURES) and not server.downloads
    server.down = True
    assert np.array_equal(loaded(again, range(8)), PICTURES)


def test_plain_http(server):
    server.faults = ["503 Slow Down"] * 3
    images = open_images(f"{server.url}/sets/tars/train-{{0,1}}.tar")
    assert np.array_equal(loaded(images, range(8)), PICTURES)
    with pytest.raises(SelfsupError, match="does not exist"):
        open_images(f"{server.url}/sets/tars/other.tar")
    server.faults = ["403 Forbidden"] * 3  # for the two requests of its size, and one read
    with pytest.raises(SelfsupError, match="credentials"):
        open_images(f"{server.url}/sets/tars/val-0.tar")


def test_an_outage_stops_a_run_but_a_missing_image_does_not(server, tmp_path):
    urls = [f"s3://sets/lists/images/{n}.png" for n in (0, 99, 2)]
    (tmp_path / "urls.txt").write_text("\n".join(urls))
    images = open_images(tmp_path / "urls.txt")
    server.down = True
    with pytest.raises(SelfsupError, match=r"0\.png after 4 tries"):
        load_training_images(images, [0])
    server.down = False
    assert [path for path, _ in load_training_images(images, [0, 1])[2]] == [urls[1]]


def test_a_shard_that_is_replaced_is_noticed(server, tmp_path, monkeypatch):
    def put(numbers):
        server.put("sets/a.tar", write_tar(tmp_path / "a.tar", samples(numbers)).read_bytes())

    put([0])
    kept = open_images("s3://sets/a.tar")
    put([1])
    monkeypatch.setenv("SELFSUP_CACHE", str(tmp_path / "small"))
    monkeypatch.setenv("SELFSUP_CACHE_MB", "0")
    in_ranges = open_images("s3://sets/a.tar")
    assert np.array_equal([kept.load(0), in_ranges.load(0)], PICTURES[:2])
    put([2])
    with pytest.raises(SelfsupError, match=r"s3://sets/a\.tar was changed"):
        in_ranges.load(0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_reads_too(server):
    images = open_images("s3://sets/lists/train.txt")
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not np.array_equal(images.load(5), PICTURES[5])), daemon=True
    )
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


def test_mistakes_are_explained_at_once(server):
    for url, message in {
        "s3://sets/tars/none.tar": "does not exist",
        "s3://sets/tars/none-*.tar": "No file matches",
        "s3://sets/lists/images": "list of images",
        "nonsense://sets/a.tar": "not known",
    }.items():
        with pytest.raises(SelfsupError, match=message):
            open_images(url)
    server.faults = ["403 Forbidden"] * 2
    with pytest.raises(SelfsupError, match="credentials"):
        open_images("s3://sets/tars/val-0.tar")


def test_missing_credentials_are_not_retried_and_a_public_bucket_needs_none(server, monkeypatch):
    asked = mock.Mock(side_effect=NoCredentialsError)
    with mock.patch.object(remote, "_details", asked), pytest.raises(SelfsupError, match="S3_ANON"):
        open_images("s3://sets/tars/val-0.tar")
    assert asked.call_count == 1
    stated = {}
    fsspec.config.set_conf_env(stated, {"FSSPEC_S3_ANON": "true"})
    monkeypatch.setitem(fsspec.config.conf, "s3", fsspec.config.conf["s3"] | stated["s3"])
    assert np.array_equal(open_images("s3://sets/tars/val-0.tar").load(0), picture(9))


class Site(dict):
    """Files by the exact target of a request. Like a private bucket, it forbids all others."""

    etags = True

    def __call__(self, environ, start_response):
        body = self.get(environ["RAW_URI"])
        if not isinstance(body, bytes):
            start_response(*(("302 Found", [("Location", body)]) if body else ("403 No", [])))
            return []
        tag = [("ETag", f'"{hash(body)}"')] if self.etags else []
        start_response("200 OK", [("Content-Length", str(len(body))), *tag])
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]


@pytest.fixture
def site(server):
    files = Site()
    http = make_server("127.0.0.1", 0, files, threaded=True)
    files.url = f"http://127.0.0.1:{http.server_port}"
    threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
    yield files
    http.shutdown()


SIGNED = "?Credential=me%2Fhere%3D&Signature=secret~"


def test_queries_are_sent_as_written_and_stay_out_of_messages(site, tmp_path):
    site[f"/a.tar{SIGNED}"] = write_tar(tmp_path / "a.tar", samples([0, 1])).read_bytes()
    site["/a.parquet?download=true"] = f"/blob{SIGNED}"
    site[f"/blob{SIGNED}"] = write_parquet(tmp_path / "a.parquet", [0, 1]).read_bytes()
    site.update({f"/{n}.png{SIGNED}": encoded(PICTURES[n]) for n in (0, 1)})
    for name, row in (("a.txt", "{} {}"), ("a.csv", "{},{}")):
        rows = (row.format(f"{site.url}/{n}.png{SIGNED}", "ab"[n]) for n in (0, 1))
        site[f"/{name}{SIGNED}"] = "\n".join(rows).encode()
        assert open_images(f"{site.url}/{name}{SIGNED}").classes == ("a", "b")
    for name in (f"a.tar{SIGNED}", "a.parquet?download=true", f"a.txt{SIGNED}", f"a.csv{SIGNED}"):
        assert np.array_equal(loaded(open_images(f"{site.url}/{name}"), range(2)), PICTURES[:2])
    with pytest.raises(SelfsupError, match="credentials") as caught:
        open_images(f"{site.url}/b.tar{SIGNED}")
    assert "secret" not in str(caught.value)


def test_listed_names_are_file_names_and_a_refusal_does_not_end_the_search(site):
    site["/set/a.csv"] = b"a#1.png,x\n50%25.png,y\nb c?.png,x\n"
    for n, name in enumerate(["a%231.png", "50%2525.png", "b%20c%3F.png"]):
        site[f"/set/images/{name}"] = encoded(PICTURES[n])
    assert np.array_equal(loaded(open_images(f"{site.url}/set/a.csv"), range(3)), PICTURES[:3])


@pytest.mark.parametrize("etags", [True, False])
def test_an_image_that_is_replaced_is_read_anew(site, tmp_path, etags):
    site.etags = etags
    (tmp_path / "urls.txt").write_text(f"{site.url}/a.bmp\n")
    for own in PICTURES[:2]:
        site["/a.bmp"] = encoded(own, "BMP")  # both have one length
        images = cached(open_images(tmp_path / "urls.txt"), None, DataSettings())
        assert images.shard is not None and np.array_equal(images.load(0), own)


def test_a_proxy_is_used_and_a_download_has_no_deadline(site, server, tmp_path, monkeypatch):
    url = f"{server.url}/only/through/the/proxy.tar"
    site[url] = write_tar(tmp_path / "a.tar", samples([0])).read_bytes()
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", site.url)
    assert np.array_equal(open_images(url).load(0), PICTURES[0])
    timeout = remote._file_system(url)[0]._session.timeout
    assert timeout == aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=300)
