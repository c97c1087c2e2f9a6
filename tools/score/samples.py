"""Scores the samples of a series of sources as one stream, so that no batch waits on a source."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from foveal.shards.containers import read_samples
from foveal.tools.score.inputs import InputFile
from foveal.tools.score_files.row import Score
from foveal.tools.scorer.scorer import Scorer


def score_sources(
    scorer: Scorer, sources: Iterable[InputFile], signatures: bool, features: bool = False
) -> Iterator[tuple[InputFile, Score | None]]:
    """Yield each score that a source still lacks, and None after a container's last."""
    # The source, key and error of each sample inside the scorer. No key ends a container.
    waiting: deque[tuple[InputFile, str | None, str | None]] = deque()

    def photos() -> Iterator[str | bytes]:
        for source in sources:
            if not source.is_container:
                waiting.append((source, None, None))
                yield source.path
                continue
            for sample in islice(read_samples(source.path, source.image_column), source.done, None):
                waiting.append((source, sample.key, sample.error))
                yield sample.image or b""  # A bad sample keeps its place in the order.
            waiting.append((source, None, None))

    def ended() -> Iterator[tuple[InputFile, None]]:
        while waiting and waiting[0][0].is_container and waiting[0][1] is None:
            yield waiting.popleft()[0], None

    for score in scorer.stream(photos(), signatures=signatures, features=features):
        yield from ended()
        source, key, error = waiting.popleft()
        if source.is_container:
            error, column = error or score.error, source.image_column
            score = replace(score, path=source.path, key=key, error=error, image_column=column)
        yield source, score
    yield from ended()
