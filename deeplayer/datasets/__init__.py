"""Readers for common file formats, and three small sets of labelled images."""

from deeplayer.datasets.errors import DatasetError
from deeplayer.datasets.idx import read_idx
from deeplayer.datasets.images import ImageSet, digits, fashion_mnist, mnist
from deeplayer.datasets.text import LabelledText, read_labelled_text
from deeplayer.datasets.vectors import WordVectors, read_vectors

__all__ = [
    "DatasetError",
    "ImageSet",
    "LabelledText",
    "WordVectors",
    "digits",
    "fashion_mnist",
    "mnist",
    "read_idx",
    "read_labelled_text",
    "read_vectors",
]
