# Scaling with ranks at a fixed global batch: measured to 4, simulated to 64.
format_version: 1
options: {dataset: small, fanouts: [15, 10, 5], hidden: 256, batch_size: 1024, cache: vip, cache_size: 0.2}
grid:
  ranks:
    1 measured: {epochs: 2, threads: 1}
    2 measured: {epochs: 2, threads: 1, parts: 2, nproc: 2}
    4 measured: {epochs: 2, threads: 1, parts: 4, nproc: 4}
    2 simulated: {command: simulate, epochs: 1, parts: 2}
    4 simulated: {command: simulate, epochs: 1, parts: 4}
    8 simulated: {command: simulate, epochs: 1, parts: 8}
    16 simulated: {command: simulate, epochs: 1, parts: 16}
    32 simulated: {command: simulate, epochs: 1, parts: 32}
    64 simulated: {command: simulate, epochs: 1, parts: 64}
repeats: 3
columns: [seconds, remote_bytes, busiest_rank_bytes]
