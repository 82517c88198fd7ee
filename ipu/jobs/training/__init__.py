"""`ipu train`: the config file, the data, the checkpoints and the loop."""
