"""The data model: utterances, bags, groups, labels, visits and turns."""
