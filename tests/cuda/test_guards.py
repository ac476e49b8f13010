"""Guards on the GPU: draws and attributes are live there too."""

import numpy as np

import deeplayer as dl


class Noisy(dl.Derived):
    def __init__(self):
        self.dense, self.mask = dl.Dense(3, 3), np.ones(3, np.float32)

    def forward(self, x):
        noise = dl.generator().standard_normal(x.shape, np.float32)
        return self.dense(x * (self.mask * 2) + noise)


def test_draws_and_array_attributes_give_the_results_of_the_cpu():
    def train(device):
        dl.seed(0)
        model = dl.to(dl.Dropout(0.25) >> Noisy(), device=device)
        x, optimizer, losses = np.ones((12, 3), np.float32), dl.SGD(model), []
        for value in (1, 3):
            model[1].mask[0] = value
            options = {"epochs": 2, "batch_size": 2, "progress": False}
            losses += dl.fit(model, x, x, loss=dl.MSE, optimizer=optimizer, **options).loss
        return losses

    np.testing.assert_allclose(train("cuda"), train("cpu"), rtol=1e-4)
