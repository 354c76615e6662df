"""The commands on a package: the graphs of a model and the files beside them. One graph is analysed at a time."""
