# Accuracy against the fanout of inference, beside exact inference.
format_version: 1
options:
  dataset: small
  command: inference_fanouts.py
  fanouts: [15, 10, 5]
  hidden: 128
  batch_size: 1024
  epochs: 8
  progress: false
  inference: [2, 5, 10, 20, exact]
repeats: 3
rows: [inference]
columns: [test.accuracy]
