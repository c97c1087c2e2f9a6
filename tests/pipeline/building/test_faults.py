"""Each fault is caused for real, in a build that a user would have typed."""

import json
import os
import resource
import shutil
import signal
import socket
import ssl
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from foveal.runtime.cluster.resources import MAX_WORKERS
from foveal.shards import open_shards
from foveal.shards.status import status_of
from tests.samples import (
    contents,
    kill,
    rated_folder,
    run,
    started,
    times,
    touched,
    wait_until,
    with_startup_code,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """The command, less its --out."""
    source = rated_folder(tmp_path_factory.mktemp("faults") / "photos", 96, (400, 300))
    views = "resized,crop0,finegrained"
    return (
        "pipeline",
        "build-shards",
        "--dataset=folder",
        f"--root={source.root}",
        f"--views={views}",
        "--device=cpu",
        "--workers-per-gpu=1",  # So few photos would otherwise need no cluster.
    )


@pytest.fixture(scope="module")
def clean(build, tmp_path_factory):
    out = tmp_path_factory.mktemp("clean")
    run(*build[:-1], "--out", out)
    return out


def workers(process):
    processes = []
    for child in process.children():
        with suppress(psutil.NoSuchProcess):
            processes += [child] * ("spawn_main" in " ".join(child.cmdline()))
    return processes


def is_writing(out):
    return any(out.glob("*/.*partial"))


def all_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))


def test_a_build_killed_again_and_again_ends_as_a_clean_one(build, clean, tmp_path):
    moments = [
        lambda: (tmp_path / "manifest.json").exists(),
        lambda: is_writing(tmp_path),
        lambda: len(list(tmp_path.glob("*/*.receipt"))) > 9,
    ]
    for moment, words in zip(moments, [build, build[:-1], build], strict=True):
        with started(*words, "--out", tmp_path) as process:
            wait_until(moment, process)
            kill(process)
    run(*build, "--out", tmp_path)
    assert contents(tmp_path) == contents(clean)


def test_workers_do_not_outlive_a_killed_build(build, tmp_path):
    with started(*build, "--out", tmp_path) as process:
        wait_until(lambda: is_writing(tmp_path), process)
        children = process.children(recursive=True)
        workers(process)[0].suspend()  # It cannot notice for itself.
        process.kill()
        wait_until(lambda: all_gone(children))
    assert children


def test_a_build_outlives_a_worker_stays_on_loopback_and_refuses_a_second(build, clean, tmp_path):
    with started(*build, "--out", tmp_path) as process:
        wait_until(lambda: is_writing(tmp_path), process)
        process.suspend()  # So that it cannot finish meanwhile.
        sockets = [s for p in [process, *workers(process)] for s in p.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        workers(process)[0].kill()
        assert "Another Foveal command" in run(*build, "--out", tmp_path, ok=False).stderr
        process.resume()
        errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0 and "Traceback" not in errors, errors
    assert contents(tmp_path) == contents(clean)


def test_every_port_refuses_a_client_without_the_key(build, tmp_path):
    keyless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    keyless.check_hostname, keyless.verify_mode = False, ssl.CERT_NONE

    def answer(port, wrap):
        plain = socket.create_connection(port, timeout=60)
        with suppress(ssl.SSLError, ConnectionError), wrap(plain) as connection:
            connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            return connection.recv(100)
        return b""

    with started(*build, "--out", tmp_path) as process:
        wait_until(lambda: is_writing(tmp_path), process)
        members = [process, *workers(process)]
        sockets = [s for member in members for s in member.net_connections()]
        ports = [s.laddr for s in sockets if s.status == psutil.CONN_LISTEN]
        assert len(ports) == 2 * len(members) - 1  # The scheduler, and each worker and its nanny.
        for port in ports:
            assert answer(port, lambda plain: plain) == answer(port, keyless.wrap_socket) == b""
        for member in members:
            assert "PRIVATE KEY" not in str([member.cmdline(), member.environ()])
        errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0 and len(errors.splitlines()) < 7, errors


IMPATIENT = """
from foveal.runtime.cluster import watchdog
watchdog.FROZEN_SECONDS = 3
"""


def test_a_frozen_worker_is_named_and_replaced(build, clean, tmp_path):
    out = tmp_path / "out"
    with started(*build, "--out", out, env=with_startup_code(tmp_path, IMPATIENT)) as process:
        wait_until(lambda: is_writing(out), process)
        frozen = workers(process)[0]
        frozen.suspend()
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 0 and f"{frozen.pid} has been frozen" in errors, errors
    assert all_gone([frozen]) and contents(out) == contents(clean)


def test_a_worker_frozen_as_it_starts_stops_the_build(build, tmp_path):
    env = with_startup_code(tmp_path, IMPATIENT)
    with started(*build, "--out", tmp_path / "out", env=env) as process:
        wait_until(lambda: workers(process), process)
        children = workers(process)
        children[0].suspend()
        errors = process.communicate(timeout=120)[1]
    assert f"{children[0].pid} has been frozen" in errors and "Traceback" not in errors, errors
    assert "could not start" in errors.splitlines()[-1] and all_gone(children)


# The photo keeps Python's lock, and so stops the worker's heartbeats, while it uses the CPU.
SLOW_DECODER = """
import sys, time
from PIL.JpegImagePlugin import JpegImageFile
load = JpegImageFile.load
def slow_load(self):
    if self.tile and str(getattr(self.fp, "name", "")).endswith("/1.jpg"):
        interval, end = sys.getswitchinterval(), time.monotonic() + 6
        sys.setswitchinterval(60)
        while time.monotonic() < end:
            pass
        sys.setswitchinterval(interval)
    return load(self)
JpegImageFile.load = slow_load
"""


def test_a_slow_worker_and_a_suspended_build_go_on(build, clean, tmp_path):
    out, env = tmp_path / "out", with_startup_code(tmp_path, IMPATIENT + SLOW_DECODER)
    env["DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL"] = "1s"
    with started(*build, "--out", out, env=env) as process:
        wait_until(lambda: is_writing(out), process)
        pids = {worker.pid for worker in workers(process)}
        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(6)
        os.killpg(process.pid, signal.SIGCONT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                pids.update(worker.pid for worker in workers(process))
            time.sleep(0.1)
        errors = process.communicate()[1]
    assert process.returncode == 0 and "Warning" not in errors, errors
    assert len(pids) <= MAX_WORKERS and contents(out) == contents(clean)


CRASHING_DECODER = """
import ctypes, os, resource
from PIL.JpegImagePlugin import JpegImageFile
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def load_read(self, size):
    if os.path.basename(str(getattr(self.fp, "name", ""))) in {files}:
        {crash}
    return self.fp.read(size)
JpegImageFile.load_read = load_read
"""


@pytest.mark.parametrize("options", [[], ["--workers-per-gpu=1"]], ids=["no cluster", "cluster"])
def test_a_photo_that_kills_workers_is_named_and_skipped(tmp_path, options):
    source = rated_folder(tmp_path / "photos", 3, (64, 48))
    decoder = CRASHING_DECODER.format(files=["1.jpg"], crash="os.kill(os.getpid(), 9)")
    words = "--dataset=folder", "--root", source.root, "--out", tmp_path / "out", "--views=resized"
    env = with_startup_code(tmp_path, decoder)
    done = run("pipeline", "build-shards", *words, "--device=cpu", *options, env=env)
    assert ("Workers keep dying" in done.stderr) == bool(options)
    assert "2 stored, 1 skipped" in done.stdout
    assert "kills the worker that decodes it: 1 (1.jpg)" in done.stdout


ONE_WORKER = """
from foveal.runtime.cluster import resources
resources.MAX_WORKERS = 1
"""


def test_segfaults_in_several_shards_cost_only_their_photos(build, clean, tmp_path):
    """With one worker, good shards wait behind the crashing ones, and Dask blames them too."""
    first, _, third, *_ = (shard.plan.ids for shard in open_shards(clean).shards)
    crashing = {*first[:2], third[0]}
    files = [f"{photo.removesuffix('.jpg')}.jpg" for photo in crashing]
    decoder = CRASHING_DECODER.format(files=files, crash="ctypes.string_at(0)")
    env = with_startup_code(tmp_path, ONE_WORKER + decoder)
    env["DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT"] = "10ms"  # So that it falls in a restart.
    run(*build, "--out", tmp_path / "out", env=env)
    store = open_shards(tmp_path / "out")
    assert {skip.id for skip in status_of(store).skipped} == crashing
    assert len(list(store.samples(["resized"]))) == 96 - 3


ROOM_FOR_ONE = """
from foveal.runtime.cluster import resources
resources.MAX_WORKERS = 3
resources.plan_workers = lambda *_: [resources.WorkerResources("cpu", 1)]
"""


def test_workers_that_a_device_has_no_room_for_leave_before_the_work(build, clean, tmp_path):
    out, env = tmp_path / "out", with_startup_code(tmp_path, ROOM_FOR_ONE)
    with started(*build, "--out", out, env=env) as process:
        wait_until(lambda: any(out.glob("*/*.receipt")), process)
        assert len(workers(process)) == 1
        assert not any("libtorch" in part.path for part in process.memory_maps())
        errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0 and "Traceback" not in errors, errors
    assert contents(out) == contents(clean)


AS_MANY_AS_ASKED = """
resources.plan_workers = lambda _, asked: [resources.WorkerResources("cpu", 1)] * asked
"""


def test_workers_per_gpu_starts_more_workers_than_would_fit(build, tmp_path):
    env = with_startup_code(tmp_path, ONE_WORKER + AS_MANY_AS_ASKED)
    with started(*build, "--out", tmp_path / "out", "--workers-per-gpu=2", env=env) as process:
        wait_until(lambda: len(workers(process)) == 2, process)
        errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0 and "Traceback" not in errors, errors


@pytest.mark.parametrize("moment", ["starting", "writing"])
def test_ctrl_c_stops_everything_quietly(build, clean, tmp_path, moment):
    with started(*build, "--out", tmp_path) as process:
        wait_until(
            lambda: workers(process) if moment == "starting" else is_writing(tmp_path), process
        )
        children = process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=300)[1]
        wait_until(lambda: all_gone(children))
    assert process.returncode == 130
    assert errors.splitlines()[-1].startswith("Stopped.") and "Traceback" not in errors, errors
    assert not is_writing(tmp_path)
    assert moment == "starting" or status_of(open_shards(tmp_path)).pending
    run(*build, "--out", tmp_path)
    assert contents(tmp_path) == contents(clean)


def test_a_bad_tar_is_found_and_the_next_build_repairs_it_alone(build, clean, tmp_path):
    out = shutil.copytree(clean, tmp_path / "out")
    (out / "ingest/00000.tar").unlink()
    os.truncate(out / "resize/00001.tar", 5000)
    with (out / "random-crops/00002.tar").open("r+b") as file:
        file.seek(9000)
        file.write(b"rot")
    report = json.loads(run("pipeline", "verify", "--shards", out, "--json", ok=False).stdout)
    assert list(report["bad"].values()) == ["missing", "cut short", "altered"]
    before = times(out)
    run(*build, "--out", out)
    assert {str(out / name) for name in touched(before, out)} == set(report["bad"])
    assert contents(out) == contents(clean)
    run("pipeline", "verify", "--shards", out)


def test_a_write_that_finds_no_room_keeps_what_was_finished(build, clean, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))

    out = shutil.copytree(clean, tmp_path / "out")
    reseed = "--set=random-crops.seed=1"
    done = run(*build, "--out", out, reseed, ok=False, preexec_fn=limit_file_size)
    assert "No space left" in done.stderr.splitlines()[-1]
    assert contents(out, "*.tar") == contents(clean, "*.tar") and not is_writing(out)
    assert "stale in 6 shards" in run("pipeline", "status", "--shards", out).stdout


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_stops_the_build_early_or_when_it_fills(build, clean, small_disk):
    out, filler = small_disk / "out", small_disk / "filler"
    filler.write_bytes(bytes(60 * 2**20))
    assert "This needs about" in run(*build, "--out", out, ok=False).stderr
    filler.unlink()
    with started(*build, "--out", out) as process:
        wait_until(lambda: any(out.glob("*/*.receipt")), process)
        with suppress(OSError):
            filler.write_bytes(bytes(64 * 2**20))
        errors = process.communicate(timeout=300)[1]
    assert process.returncode == 1 and "No space left" in errors.splitlines()[-1], errors
    assert "Traceback" not in errors
    filler.unlink()
    run(*build, "--out", out)
    assert contents(out) == contents(clean)
