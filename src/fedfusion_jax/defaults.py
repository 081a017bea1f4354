"""Defaults that the library and the command line share. Reading them imports nothing."""

LOCAL_EPOCHS = 2
BATCH_SIZE = 50
EVAL_EVERY = 1
LABEL_COLUMN = "label"
NORM = "batch"
HUB = "hf://"
