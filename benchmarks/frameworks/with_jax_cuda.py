"""JAX on the GPU, with a whole epoch under scan."""

import jax

from benchmarks.frameworks import with_jax
from benchmarks.jobs import Job, Run


def prepare(job: Job, contestant: str) -> Run:
    precision = {"float32": "highest", "tf32": "tensorfloat32"}[job.precision]
    jax.config.update("jax_default_matmul_precision", precision)
    return with_jax.prepare(job, contestant)
