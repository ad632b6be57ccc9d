"""The definition of an experiment: its settings, configuration, labels, bags and fits."""
