"""Criteria as a user would write them."""

import math

import numpy as np

import sparkdl_criteria as sdc


class Quartic(sdc.Criterion):
    """The mean over samples of each one's summed fourth powers. It keeps a buffer, as BigDL's criteria do."""

    size_average = True

    def forward(self, input, target):
        self.error = input - target
        return float((self.error**4).sum() / len(input))

    def backward(self, input, target):
        self.error = input - target
        return 4 * self.error**3 / len(input)


class Absolute(sdc.Criterion):
    size_average, elementwise = True, True

    def forward(self, input, target):
        return float(np.abs(input - target).mean())

    def backward(self, input, target):
        return np.sign(input - target) / input.size


class Undeclared(Quartic):
    size_average = None


class Broken(Quartic):
    def forward(self, input, target):
        raise KeyError("no such\nthing")


class Huber(sdc.PointwiseCriterion):
    def __init__(self, delta=1.0, size_average=True):
        super().__init__(size_average)
        self.delta = delta

    @staticmethod
    def formula(x, y, delta):
        error = x - y
        if abs(error) <= delta:
            return error * error / 2, error
        return delta * (abs(error) - delta / 2), math.copysign(delta, error)
