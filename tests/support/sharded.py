"""A model that is loaded on several threaded ranks."""

from threaded_ranks import shared, together

from warmturn.runner.loading import load
from warmturn.settings import Settings


def gap(a, b):
    assert a.shape == b.shape
    return (a - b).abs().max().item()


def load_alone(path, **settings):
    return load(path, Settings(**{"device": "cpu", "disk_cache": 0} | settings))


class Sharded:
    """Owns each rank's model, and checks that the ranks agree."""

    def __init__(self, path, size, **settings):
        defaults = {"device": "cpu", "disk_cache": 0, "tensor_parallel_size": size}
        chosen = Settings(**defaults | settings)
        self.models = self._together(lambda ranks: load(path, chosen, ranks), shared(size))
        (self.spec,) = {model.spec for model in self.models}
        (self.fingerprint,) = {model.fingerprint for model in self.models}

    def on_all(self, work):
        """Return what `work` returns for each rank's model."""
        return self._together(work, self.models)

    def logits(self, drive, tokens):
        """Return the logits of prefill chunks and decodes, which are equal on all ranks."""
        first, *others = self.on_all(lambda model: drive(model).logits(tokens))
        assert all(first.equal(other) for other in others)
        return first

    @staticmethod
    def _together(work, items):
        try:
            return together(work, items)
        except BaseException:
            shared.cache_clear()  # some rank may have left a collective half done
            raise
