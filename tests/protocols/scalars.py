"""Layers on floats, whose every value can be worked out by hand."""

import deeplayer_protocols as dl


class Scale(dl.Layer[float, float, float, None]):
    def __init__(self, factor):
        self.factor = factor

    def inspectable_apply(self, x):
        return self.factor * x, None

    def adjustment(self, x, aux, gradient):
        return gradient * x, gradient * self.factor

    def move(self, adjustment):
        self.factor += adjustment


class Output(dl.Loss[float]):
    """The loss that is the output itself."""

    def inspectable_apply(self, x):
        return x, 1.0


def backward(layer, x, gradient=1.0):
    return layer.adjustment(x, layer.aux_data(x), gradient)
