"""Running cuts of a graph, and the audit of what no run can show."""
