# For a graph without features: learn a row for each node.
pipeline:
  embed: {type: embedding, width: 64}
  gnn: {type: sage, reads: embedding, adds: hidden}
  head: {type: linear, reads: hidden}
fanouts: 25,10
epochs: 30
