"""The commands on a folder with several graphs. One graph is in memory at a time."""
