"""Faulty algorithms. A source with 17 attempts triggers each fault."""

import time

from cisa.algorithms.contract import Algorithm, Feature, Opinions


class Raises(Algorithm):
    """Raises in `judge`."""

    name = "raises"
    classes = ("fine",)
    features = ("attempts",)

    def judge(self, sources):
        if sources["attempts"].max() == 17:
            raise RuntimeError("out of order")
        return Opinions(0)


class Spins(Raises):
    name = "spins"

    def judge(self, sources):
        while sources["attempts"].max() % 17 == 0:
            pass
        return Opinions(0)


def _compute_blocking_feature(contacts):
    if len(contacts.rows) == 17:
        time.sleep(600)
    return 0


class SleepsInFeature(Raises):
    name = "sleeps"
    features = (Feature("blocking", _compute_blocking_feature),)

    def judge(self, sources):
        return Opinions(0)
