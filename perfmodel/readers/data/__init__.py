"""A job's data set: where it is, how long its samples are, and how much of it is trained on."""
