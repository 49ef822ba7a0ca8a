"""Claims on kernels, in a shared folder and at a server. Nothing is compiled: entries hold made-up bytes."""

import contextlib
import errno
import fcntl
import json
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from pathlib import Path

import pytest
import zmq
from processes import run

from sparkdl_criteria.backend import cache
from sparkdl_criteria.spark.transport import kernel_sharing, kernel_store, sockets
from sparkdl_criteria.spark.transport.addresses import Address
from sparkdl_criteria.spark.transport.kernel_store import KernelClient, KernelServer
from sparkdl_criteria.spark.transport.link import Link

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

FORK = multiprocessing.get_context("fork")
#: It takes several frames.
CODE = cache.MachineCode(bytes(range(256)) * 3000, b"bitcode", b"entry", b"environment")
NAME = cache._file_name("key")


def use_folder(folder):
    os.environ["NUMBA_CACHE_DIR"] = str(folder)
    cache._folders.cache_clear()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    cache._folders.cache_clear()
    yield tmp_path / "sparkdl_criteria"
    cache.set_remote(None)
    cache._folders.cache_clear()


@pytest.fixture
def client():
    with contextlib.closing(KernelServer(keys := sockets.Keys.new(), "127.0.0.1")) as server:
        yield KernelClient(keys, Address("127.0.0.1", server.port))


@pytest.fixture
def link(client):
    with zmq.Context() as context, contextlib.closing(Link(context, *client, 60)) as link:
        yield link


def obtain(while_compiling=lambda: None):
    with cache.claim("key") as code:
        if code is not None:
            return "loaded" if code == CODE else "wrong"
        while_compiling()
        cache.write("key", CODE)
        return "compiled"


class Workers:
    """Processes that obtain one entry. With a client, each has a folder of its own."""

    def __init__(self, folder, client):
        self.folder, self.client, self.processes, self.results = folder, client, [], FORK.Queue()

    def start(self, *while_compiling):
        def work():
            if self.client:
                use_folder(self.folder / str(os.getpid()))
                cache.set_remote(self.client)
            self.results.put(obtain(*while_compiling))

        self.processes.append(FORK.Process(target=work))
        self.processes[-1].start()
        return self.processes[-1]

    def start_holder(self, first=lambda: None):
        holds = FORK.Semaphore(0)
        holder = self.start(lambda: (first(), holds.release(), time.sleep(600)))
        assert holds.acquire(timeout=60)
        return holder

    def outcomes(self, count):
        return sorted(self.results.get(timeout=60) for _ in range(count))


@pytest.fixture(params=["folder", "server"])
def workers(request, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "WAIT_SECONDS", 600)
    workers = Workers(tmp_path, request.getfixturevalue("client") if request.param == "server" else None)
    yield workers
    for process in workers.processes:
        process.kill()
        process.join()


def test_one_of_several_compiles(workers, folder):
    for _ in range(4):
        workers.start(lambda: time.sleep(0.3))
    assert workers.outcomes(4) == ["compiled", "loaded", "loaded", "loaded"]
    # Uploads never reach the disk of the server's process.
    assert [path.name for path in folder.glob("*.kernel")] == ([] if workers.client else [NAME])
    assert len(list(workers.folder.glob("*/sparkdl_criteria/*.kernel"))) == (4 if workers.client else 0)


def test_one_takes_over_from_a_holder_that_dies(workers):
    holder = workers.start_holder()
    for _ in range(2):
        workers.start(lambda: time.sleep(0.1))
    holder.kill()
    assert workers.outcomes(2) == ["compiled", "loaded"]


def test_a_frozen_holder_is_not_awaited_for_ever(workers, monkeypatch):
    monkeypatch.setattr(cache, "WAIT_SECONDS", 0.3)
    os.kill(workers.start_holder().pid, signal.SIGSTOP)
    workers.start()
    assert workers.outcomes(1) == ["compiled"]


def test_a_failure_to_compile_ends_the_claim(workers):
    cache.set_remote(workers.client)
    with pytest.raises(ZeroDivisionError):
        obtain(lambda: 1 / 0)
    workers.start()
    assert workers.outcomes(1) == ["compiled"]


@pytest.mark.parametrize("workers", ["folder"], indirect=True)
def test_a_child_does_not_inherit_the_lock(workers):
    child = FORK.Value("i")

    def fork():
        if not (pid := os.fork()):
            time.sleep(600)
            os._exit(0)
        child.value = pid

    workers.start_holder(fork).kill()
    try:
        workers.start()
        assert workers.outcomes(1) == ["compiled"]
    finally:
        os.kill(child.value, signal.SIGKILL)


def test_a_disk_without_locks(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", refuse)
    assert [obtain(), obtain()] == ["compiled", "loaded"]
    assert [path.name for path in folder.iterdir()] == [NAME]


def test_a_read_only_folder_is_read_and_new_entries_go_to_the_next():
    def work():
        if not os.getuid():  # Permissions do not bind root.
            os.setuid(65534)
        with tempfile.TemporaryDirectory(dir="/tmp") as root:
            os.environ["XDG_CACHE_HOME"] = f"{root}/home"
            use_folder(f"{root}/image")
            obtain()
            cache.writable_folder().chmod(0o555)
            cache._folders.cache_clear()
            with cache.claim("other"):
                cache.write("other", CODE)
            seen = obtain(), cache.state()[1], [path.name for path in Path(root).glob("home/*/*")]
        results.put(seen)

    results = FORK.Queue()
    (process := FORK.Process(target=work)).start()
    assert results.get(timeout=60) == ("loaded", 2, [cache._file_name("other")])
    process.join()


def test_the_server_offers_its_own_cache_before_any_upload(client, link):
    assert link.request("upload", NAME, frames=[CODE._replace(object_code=b"other").encode()]).kind == "stored"
    cache.write("key", CODE)
    with client.claim(NAME) as answer:
        assert answer == CODE


def test_a_local_entry_needs_no_server():
    cache.write("key", CODE)
    cache.set_remote(object())
    assert obtain() == "loaded"


def test_other_keys_get_nothing(client):
    cache.write("key", CODE)
    with client._replace(keys=sockets.Keys.new()).claim(NAME) as answer:
        assert answer is None


def test_a_silent_server_is_tried_once(monkeypatch):
    monkeypatch.setattr(kernel_store, "REPLY_SECONDS", 0.2)
    links = []
    monkeypatch.setattr(kernel_store, "Link", lambda *arguments: links.append(1) or Link(*arguments))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        cache.set_remote(KernelClient(sockets.Keys.new(), Address(*silent.getsockname())))
        for key in "abc":
            with cache.claim(key) as code:
                assert code is None
    assert len(links) == 1


def test_bad_requests_are_refused_and_the_server_goes_on(link, folder, monkeypatch):
    small = CODE._replace(object_code=b"small").encode()
    cache.write("key", CODE)
    (folder.parent / NAME).write_bytes(small)
    for name in (f"../{NAME}", str(folder.parent / NAME), f"{NAME}\n", "", None, [NAME]):
        assert [link.request(kind, name, frames=[small]).kind for kind in ("claim", "upload")] == ["refused"] * 2
    for head in (b"\xff", b"[" * 100_000, b"{}", b'["claim"]'):
        link._socket.send(head)
        assert json.loads(link._socket.recv())[0] == "refused"
    other = cache._file_name("other")
    assert link.request("upload", other, frames=[small[:-1] + b"?"]).kind == "refused"
    monkeypatch.setattr(kernel_store, "MAX_KERNEL_BYTES", len(small) - 1)
    assert link.request("upload", other, frames=[small]).kind == "refused"
    assert link.request("claim", other).kind == "compile"


def test_the_oldest_uploads_make_room(link, monkeypatch):
    small, names = CODE._replace(object_code=b"small").encode(), list(map(cache._file_name, "abc"))
    monkeypatch.setattr(kernel_store, "MAX_STORED_BYTES", 2 * len(small))
    for name in names:
        link.request("upload", name, frames=[small])
    assert [link.request("claim", name).kind for name in names] == ["compile", "code", "code"]


def test_local_mode_has_no_server_and_the_setting_is_checked(spark):
    assert kernel_sharing.setup_for(spark).args == (None,)
    (other := spark.newSession()).conf.set(kernel_sharing.SHARING_SETTING, "no")
    with pytest.raises(ValueError, match="shareKernels is 'no', expected true or false"):
        kernel_sharing.setup_for(other)


@pytest.mark.slow
def test_a_server_outlives_a_forked_child_and_lets_its_process_end(tmp_path):
    program = f"""
import os, sys
from sparkdl_criteria.spark.transport import addresses, kernel_store, sockets
server = kernel_store.KernelServer(keys := sockets.Keys.new(), "127.0.0.1")
if not os.fork():
    sys.exit()
print(os.wait()[1])
with kernel_store.KernelClient(keys, addresses.Address("127.0.0.1", server.port)).claim({NAME!r}) as answer:
    print(callable(answer))
"""
    assert run(tmp_path, program).split() == ["0", "True"]
