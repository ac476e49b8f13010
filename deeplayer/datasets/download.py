"""Where the published archives are, and fetching them once."""

from pathlib import Path
from typing import NamedTuple

from deeplayer.datasets.errors import DatasetError, import_extra

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


class Source(NamedTuple):
    """A base URL that holds `FILES`, gzipped, and the MD5 sum of each archive."""

    url: str
    checksums: tuple[str, ...]


SOURCES = {
    "mnist": Source(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion_mnist": Source(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
}


def download(name: str) -> Path:
    """The cache directory of a data set, after fetching each archive that is missing or damaged."""
    pooch = import_extra("pooch", f"Downloading {name}")
    source = SOURCES[name]
    cache = pooch.create(
        path=pooch.os_cache("deeplayer"),
        env="DEEPLAYER_DATA_DIR",
        base_url=source.url,
        registry={
            f"{name}/{file}.gz": f"md5:{checksum}"
            for file, checksum in zip(FILES, source.checksums, strict=True)
        },
        urls={f"{name}/{file}.gz": f"{source.url}{file}.gz" for file in FILES},
    )
    for archive in cache.registry:
        try:
            cache.fetch(archive)
        except (OSError, ValueError) as error:  # no answer, or the wrong checksum
            raise DatasetError(
                f"could not download {cache.get_url(archive)}: {error}\n"
                f"If you have the four files, call {name}(folder)."
            ) from error
    return Path(cache.abspath, name)
