"""Running a trained model: evaluation, layer-wise inference and prediction."""
