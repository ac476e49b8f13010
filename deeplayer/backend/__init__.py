"""Arrays, parameters, threads and random streams: what every kernel and layer stands on."""
