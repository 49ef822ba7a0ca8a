"""Checkpoints with rights to one prefix of a bucket, and uploads that fail, on an S3 server on loopback."""

import gc
import threading
import uuid
from urllib.parse import parse_qs

import numpy as np
import pytest
from moto.server import create_backend_app
from pyarrow import fs
from replica import Halt, Listener, bits, new_plan, train
from werkzeug.serving import make_server

from sparkdl_criteria.training.folder import Folder

PREFIX = "team/run/"


class Store:
    """moto behind the usual policy: objects under `PREFIX`, and lists of them. Like S3, it hides missing keys."""

    def __init__(self):
        self.moto, self.bucket = create_backend_app("s3"), uuid.uuid4().hex
        self.restricted, self.refused, self.also_refuses = False, [], lambda method, key, query: False
        self.server = make_server("127.0.0.1", 0, self, threaded=True)
        self.options = f"endpoint_override=127.0.0.1:{self.server.server_port}&scheme=http&region=us-east-1"
        self.uri = f"s3://me:hunter2@{self.bucket}/{PREFIX}?{self.options}"

    def __call__(self, request, respond):
        method, query = request["REQUEST_METHOD"], parse_qs(request["QUERY_STRING"], keep_blank_values=True)
        key = request["PATH_INFO"].removeprefix(f"/{self.bucket}").removeprefix("/")
        allowed = (key or query.get("prefix", [""])[0]).startswith(PREFIX)
        if self.restricted and (not allowed or self.also_refuses(method, key, query)):
            self.refused.append((method, key))
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        hides = self.restricted and key
        return self.moto(
            request, lambda status, *rest: respond("403 Forbidden" if hides and status[:3] == "404" else status, *rest)
        )


@pytest.fixture
def store():
    store = Store()
    (thread := threading.Thread(target=store.server.serve_forever, args=(0.01,))).start()
    fs.FileSystem.from_uri(f"{store.uri}&allow_bucket_creation=true")[0].create_dir(store.bucket)
    store.restricted = True
    yield store
    store.server.shutdown()
    thread.join()


def test_a_run_starts_saves_and_goes_on_without_a_request_outside_its_prefix(store):
    with pytest.raises(Halt):
        train(new_plan(store.uri, epochs=1), listener=Listener(4))
    outcome, _ = train(plan := new_plan(store.uri, epochs=1)), train(unbroken := new_plan(epochs=1))
    assert (outcome.resumed_steps, bits(plan.model), store.refused) == (3, bits(unbroken.model), [])
    assert sorted(Folder(store.uri).names()) == ["step-000000004.safetensors", "step-000000005.safetensors"]
    filesystem, path = fs.FileSystem.from_uri(store.uri)
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        filesystem.create_dir(path)


def test_a_missing_file_and_a_refused_marker_are_no_errors(store):
    folder, store.also_refuses = Folder(store.uri), lambda method, key, query: key == PREFIX
    folder.require_writable("probe")
    assert (folder.names(), store.refused) == ([], [("PUT", PREFIX)])
    folder.delete("probe")
    with pytest.raises(FileNotFoundError), folder.open("probe"):
        pass


@pytest.mark.parametrize(("methods", "action"), [(("PUT", "POST"), "write into"), (("DELETE",), r"delete \S+ in")])
def test_a_missing_right_is_named(store, methods, action):
    store.also_refuses = lambda method, key, query: method in methods
    with pytest.raises(OSError, match=rf"^fit: cannot {action} checkpoint_dir s3://\w+/{PREFIX} .*ACCESS_DENIED"):
        train(new_plan(store.uri))


def test_a_bucket_is_made_only_if_that_is_allowed(store):
    store.restricted, uri = False, store.uri.replace(store.bucket, f"{store.bucket}-new")
    with pytest.raises(OSError, match="^fit: cannot write into checkpoint_dir .*NO_SUCH_BUCKET"):
        train(new_plan(uri))
    Folder(f"{uri}&allow_bucket_creation=true").require_writable("probe")
    Folder(uri).require_writable("probe")


def interrupted(pieces):
    yield from pieces
    raise KeyboardInterrupt


def test_a_failed_upload_publishes_nothing(store):
    folder, pieces = Folder(store.uri), [np.random.default_rng(k).bytes(4 << 20) for k in range(3)]
    with pytest.raises(KeyboardInterrupt):
        folder.write("a", interrupted(pieces))
    store.also_refuses = lambda method, key, query: query.get("partNumber") == ["2"]
    with pytest.raises(OSError, match="^fit: cannot write into .*ACCESS_DENIED"):
        folder.write("b", pieces)
    gc.collect()
    store.also_refuses = lambda method, key, query: False
    folder.write("c", pieces)
    with folder.open("c") as file:
        assert (folder.names(), file.read() == b"".join(pieces)) == (["c"], True)


def test_a_file_system_that_shows_unfinished_files_gets_a_temporary_name():
    """pyarrow's own file system in memory has folders and renames, like HDFS."""

    def pieces():
        yield b"new"
        assert len(folder.names()) == 2
        with folder.open("a") as file:
            assert file.read() == b"old"

    (folder := Folder("mock:///run")).require_writable("probe")
    folder.write("a", [b"old"])
    with pytest.raises(KeyboardInterrupt):
        folder.write("a", interrupted(pieces()))
    folder.write("a", pieces())
    with folder.open("a") as file:
        assert (folder.names(), file.read()) == (["a"], b"new")
