# The share of the feature rows that stays on the device. Fusing would read most rows on the host.
format_version: 1
options: {dataset: small, fanouts: [15, 10, 5], hidden: 256, batch_size: 1024, epochs: 2, fuse: off}
grid:
  device_fraction: [0, 0.1, 0.5, 1]
repeats: 3
columns: [seconds, stage_seconds.wait, stage_seconds.gather]
