"""What a prompt's images mean for its spans."""

from bisect import bisect_right

from warmturn.core.images import whole_run_at
from warmturn.core.step import ImageRun
from warmturn.scheduler.sequence import Sequence


def images_between(sequence: Sequence, start: int, end: int) -> range:
    """Return the indices of the images that lie at least partly between two positions."""
    images = sequence.prompt.images
    first = bisect_right(images, start, key=lambda placed: placed.end)
    return range(first, bisect_right(images, end - 1, key=lambda placed: placed.start))


def span_end(sequence: Sequence, start: int, end: int) -> int:
    """Return where a span that was to reach `end` can end. That is `start` if it must wait.

    It stops before an image whose features are not ready, and before a run that it cannot hold
    whole. If it begins with such a run, it grows to hold it.
    """
    images = sequence.prompt.images
    for index in images_between(sequence, start, end):
        if index not in sequence.features:
            return max(start, images[index].start)
    if run := whole_run_at(images, end):
        return run.start if run.start > start else run.stop
    return end


def awaited_images(sequence: Sequence) -> list[int]:
    """Return the indices of the images ahead of a sequence whose features are not ready."""
    ahead = images_between(sequence, sequence.planned, sequence.length)
    return [index for index in ahead if index not in sequence.features]


def image_runs(sequence: Sequence, start: int, end: int) -> tuple[ImageRun, ...]:
    """Return the features that a span reads."""
    runs = []
    for index in images_between(sequence, start, end):
        placed = sequence.prompt.images[index]
        earlier = 0  # the features in the image's earlier runs
        for run in placed.runs:
            inside = range(max(start, run.start), min(end, run.stop))
            if inside:
                first = earlier + inside.start - run.start
                rows = sequence.features[index][first : first + len(inside)]
                runs.append(
                    ImageRun(inside.start, rows, first, placed.grid, placed.is_bidirectional)
                )
            earlier += len(run)
    return tuple(runs)


def rotary_shift(sequence: Sequence, position: int) -> int:
    """Return `Span.rotary_shift` for a span that starts here. No cached state is needed for it."""
    prompt = sequence.prompt
    passed = bisect_right(prompt.images, position, key=lambda placed: placed.end)
    return prompt.rotary_shifts[passed]
