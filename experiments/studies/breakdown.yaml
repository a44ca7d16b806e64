# An epoch's time, from PyG's loader on, as each optimisation is added.
# The first point needs pyg-lib; docs/performance.md makes that environment.
format_version: 1
options: {dataset: small, fanouts: [15, 10, 5], hidden: 256, batch_size: 1024, epochs: 2}
grid:
  stage:
    PyG's loader and layers: {command: pyg_training.py, loader: pyg, python: envs/pyg/bin/python}
    + our sampler: {command: pyg_training.py, loader: drop-in}
    + our blocks and layers: {fuse: off, prefetch: 0, device_prefetch: false}
    + prefetching: {fuse: off}
    + fused first hop: {fuse: on}
repeats: 3
columns: [seconds, stage_seconds.wait, stage_seconds.forward, stage_seconds.backward]
