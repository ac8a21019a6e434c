"""Stores and loads blobs as the adapter does, with no PyTorch."""

import random

from shapewise import CodeId, Session
from shapewise._native import CodeCache, NoCode


class Host:
    """One process's session. Each blob has a purpose of its own, and belongs to one function."""

    def __init__(self, folder, redis=None, job="job"):
        self.session = Session(job, dir=folder, redis=redis)

    def cache(self, purpose, function="f"):
        return CodeCache(self.session, CodeId(function), purpose, "host")

    def save(self, purpose, content, function="f"):
        self.cache(purpose, function).save("slot", 0, content)
        self.session.finish()
        return self

    def load(self, purpose, function="f"):
        """The content, or why there is none."""
        cache = self.cache(purpose, function)
        try:
            name = cache.find()[0]
            content = cache.load(name)
        except NoCode as miss:
            return miss.args[0]
        cache.keep(name, 0)
        self.session.finish()
        return content

    def warnings(self):
        return self.session.take_warnings()


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)
