"""`--graph-capture`: leave no size that is computed at run time."""
