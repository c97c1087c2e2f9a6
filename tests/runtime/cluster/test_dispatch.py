"""The retry that builds, scoring and features share. `test_faults.py` kills real workers."""

from functools import partial
from types import SimpleNamespace

import pytest
from distributed import Client, KilledWorker

from foveal.runtime.cluster.dispatch import Workers
from foveal.runtime.cluster.resources import Task
from foveal.runtime.errors import FovealError


@pytest.fixture(scope="module")
def client():
    options = {"processes": False, "dashboard_address": "127.0.0.1:0"}
    with Client(**options, protocol="inproc://", set_as_default=False) as client:
        yield client


def square(number, crashes):
    if crashes:
        raise KilledWorker("task", SimpleNamespace(address="a worker"), 1)
    return number**2


def run(client, crashes, **options):
    """Squares 0 to 99. `crashes` lists a number once for each time that its workers die."""

    def task_for(number):
        if is_crash := number in crashes:
            crashes.remove(number)
        return Task(partial(square, number, is_crash))

    workers = Workers(client, "here", lambda task: task.work)
    return workers.run(iter(range(100)), task_for, "number {}".format, **options)


def test_each_item_comes_once_with_its_result_though_its_workers_died(client):
    assert sorted(run(client, [3, 90])) == [(number, number**2) for number in range(100)]


def test_an_item_can_be_changed_for_its_retry(client):
    assert list(run(client, [3, 3], before_retry=lambda number: -number))[-1] == (-3, 9)


def test_a_second_crash_is_named_after_the_other_items_are_done(client):
    done = []
    with pytest.raises(FovealError, match="keep dying on number 3"):
        for number, _ in run(client, [3, 3]):
            done.append(number)
    assert len(done) == 99
