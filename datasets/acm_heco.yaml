# Copy this beside the ACM files of HeCo (Wang et al., 2021).
nodes:
  paper: {features: p_feat.npz, binarize: true}
  author: {}
  subject: {}
edges:
  written_by: {file: pa.txt, source: paper, target: author}
  about: {file: ps.txt, source: paper, target: subject}
examples:
  nodes: paper
  labels: labels.npy
  splits: {train: train_60.npy, valid: val_60.npy, test: test_60.npy}
