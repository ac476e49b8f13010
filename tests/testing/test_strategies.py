import numpy as np
from hypothesis import given

import deeplayer as dl
from deeplayer import testing


@given(testing.arrays(dtype=np.float64))
def test_arrays_are_finite_and_of_the_dtype(x):
    assert x.dtype == np.float64
    assert np.isfinite(x).all()


@given(testing.windows())
def test_a_window_fits_its_image_as_often_as_it_says(window):
    for axis in (0, 1):
        padded = window.size[axis] + sum(window.padding[axis])
        last_tap = (window.kernel[axis] - 1) * window.dilation[axis]
        starts = [s for s in range(0, padded, window.stride[axis]) if s + last_tap < padded]
        assert window.output_size[axis] == len(starts) > 0


@given(testing.windows(pooling=True))
def test_pooling_accepts_every_pooling_window(window):
    assert window.dilation == (1, 1)
    dl.MaxPool2d(window.kernel, window.stride, window.padding)


@given(testing.pipelines((3, 5), np.float64, min_stages=2, max_stages=3, keep_shape=True))
def test_pipelines_have_what_was_asked_for(case):
    result = case.layer(case.example)
    assert (result.shape, result.dtype) == ((3, 5), np.float64)
    assert 2 <= len(case.layer) <= 3
