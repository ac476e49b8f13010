"""One module a framework, each with `prepare(job, contestant) -> Run`."""
