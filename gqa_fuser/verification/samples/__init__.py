"""The inputs on which a graph is calibrated and its loss is measured: as like those of real use as can be had."""
