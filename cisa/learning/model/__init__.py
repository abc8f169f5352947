"""The model file, the cost model and inference."""
