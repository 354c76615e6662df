"""Differential fuzzing. One seed gives a decoder, a form and feeds, and a judge of its own compares the two models.

`case` draws what to build, `model` and `later` build it, `feeds` draws its inputs, `player` runs it, `breaks` says
which restrictions a step breaks, and `trial` gives the verdicts. Only `trial` calls gqa-fuser, by its public API.
"""
