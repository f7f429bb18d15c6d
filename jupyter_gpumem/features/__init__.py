"""One folder for each feature, with its commands, its results and its words."""
