# Traffic against cache size, for every strategy. One simulation serves them all.
format_version: 1
options:
  dataset: small
  command: simulate
  parts: 8
  fanouts: [15, 10, 5]
  batch_size: 1024
  epochs: 3
  fuse: off
  cache: [none, degree, halo, paths, random-walk, simulation, vip, oracle, lookahead]
  cache_size: [0.05, 0.1, 0.2, 0.5, 1]
repeats: 3
columns: [remote_bytes]
