"""The Python API: the pipeline of the commands, with polars DataFrames as input and output."""
