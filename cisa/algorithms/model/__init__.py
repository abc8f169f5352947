"""The algorithm that classifies connections with a trained model and reports their sources or targets."""
