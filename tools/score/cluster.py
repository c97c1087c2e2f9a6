"""Spreads `foveal score` over Dask workers: a task for each container, or block of photo files.

A task returns its rows and writes nothing, so it can run twice, or be killed, without harm.
"""

import pickle
import threading
import uuid
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import torch

from foveal.runtime.cluster.compute import Compute
from foveal.runtime.cluster.resources import Task, WorkerResources
from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import say
from foveal.tools.score.arguments import load_model
from foveal.tools.score.inputs import InputFile
from foveal.tools.score.journal import Rows, to_rows
from foveal.tools.score.samples import score_sources
from foveal.tools.scorer.scorer import Scorer

# Blocks grow from the first size to the second, so that a small job reaches every worker too.
SMALLEST_BLOCK, LARGEST_BLOCK = 16, 512
MOST_LOCAL_WORKERS = 256

Block = list[InputFile]

_thread = threading.local()  # Each of a worker's threads keeps a scorer between tasks.
_loading = threading.Lock()


@dataclass(frozen=True)
class Request:
    """What every task of one command shares."""

    run: Path | None  # Absolute. With none, the model is `builtin`.
    builtin: str | None
    model_id: str  # As the command read the model.
    precision: str
    signatures: bool
    features: bool = False
    cache: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


def score_on_cluster(
    request: Request, sources: Iterable[InputFile], compute: Compute
) -> Generator[Rows]:
    """Yield each task's rows as it ends."""
    blocks = _blocks(sources)
    if not (first := list(islice(blocks, 1 if compute.scheduler else MOST_LOCAL_WORKERS))):
        return
    with compute.workers(len(first)) as workers:
        if not compute.scheduler:
            say(f"Scoring on {workers.where}.")
        for block, result in workers.run(
            chain(first, blocks), partial(_task_for, request), describe=lambda block: block[0].path
        ):
            yield ((block[place], row) for place, row in pickle.loads(result))


def _blocks(sources: Iterable[InputFile]) -> Iterator[Block]:
    files: Block = []
    size = SMALLEST_BLOCK
    for source in sources:
        if source.is_container:
            yield [source]
            continue
        files.append(source)
        if len(files) == size:
            yield files
            files, size = [], min(LARGEST_BLOCK, size + size // SMALLEST_BLOCK)
    if files:
        yield files


def _task_for(request: Request, block: Block) -> Task:
    # A worker has another working folder.
    sources = [replace(s, path=_absolute(s.path), number=n) for n, s in enumerate(block)]
    paths = [Path(source.path) for source in sources if "://" not in source.path]
    work = partial(_score_block, request, sources)
    return Task(work, [request.run, *paths] if request.run else paths)


def _absolute(path: str) -> str:
    return path if "://" in path else str(Path(path).absolute())


def _score_block(request: Request, sources: Block, resources: WorkerResources) -> bytes:
    """A block's rows, each after its source's place. They are pickled, or Dask would visit each."""
    resources.claim()
    if getattr(_thread, "request", None) != request:
        _thread.request = _thread.scorer = None  # Free the last command's model first.
        with _loading:
            checkpoint = load_model(request.run, request.builtin)
            device = torch.device(resources.device)
            scorer = Scorer(checkpoint, device, request.precision, resources.threads, request.cache)
            if scorer.model_id != request.model_id:
                raise FovealError(
                    f"A worker reads other weights or code for {request.run or request.builtin} "
                    "than this command did. Give every worker the same model, and not one that is "
                    "training."
                )
            _thread.request, _thread.scorer = request, scorer
    scores = score_sources(_thread.scorer, sources, request.signatures, request.features)
    return pickle.dumps([(source.number, row) for source, row in to_rows(scores)])
