"""Trains, saves and loads a small model, with whichever deeplayer the interpreter imports."""

import sys

import numpy as np

import deeplayer as dl

dl.seed(0)
x = np.random.default_rng(0).normal(size=(2000, 1, 6, 6))
y = x[:, 0, :3].sum((1, 2)) > x[:, 0, 3:].sum((1, 2))
model = dl.Conv2d(1, 8, 3) >> dl.ReLU() >> dl.Flatten() >> dl.Dense(128, 2)
adam = dl.Adam(model, lr=0.01)
dl.fit(model, x, y, loss=dl.CrossEntropy, optimizer=adam, epochs=5, batch_size=100, progress=False)
dl.save("model.safetensors", model)
dl.load("model.safetensors", model)
accuracy = dl.evaluate(model, x, y, loss=dl.CrossEntropy).accuracy
assert accuracy > 0.95, accuracy
print(f"Python {sys.version.split()[0]}: {dl.__file__} trained to {accuracy:.1%}")
