"""Parse assignment files of every format into ids, a ranking or scores."""
